"""Deletion-Insertion Diffusion. docs/method.md has the formulas."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data_pipeline.sequences import Sequences, offsets_of
from did_megatron.model.network import Network
from did_megatron.objectives import insertion
from did_megatron.objectives.interface import Corrupted, Drafts, DrawTokens, Loss, MicroBatch
from did_megatron.objectives.noise import SCHEDULES, stratified_times
from did_megatron.ops.head import SparseTargets
from did_megatron.ops.n_ratio import n_ratio
from did_megatron.ops.packing import Packing
from did_megatron.recipes.schema import ObjectiveSettings


@dataclass(frozen=True)
class _Targets:
    sparse: SparseTargets
    gap: Tensor  # per entry
    ratio: Tensor
    missing: Tensor  # per sequence
    bound_weight: Tensor
    loss_weight: Tensor


class DeletionInsertion:
    """The DISE loss at variable length, and the DICE loss at fixed length. They differ only in `_log_rates`."""

    def __init__(self, settings: ObjectiveSettings, fixed_length: bool, seq_len: int) -> None:
        self._schedule = SCHEDULES[settings.schedule]
        self._weighted = settings.weighting == "bound"
        self._fixed_length, self._seq_len = fixed_length, seq_len

    def corrupt(self, clean: Sequences, rng: np.random.Generator, min_t: float) -> Corrupted:
        t = stratified_times(len(clean), rng, min_t)
        survives = rng.random(len(clean.tokens)) >= np.repeat(self._schedule.deleted(t), clean.lengths)
        survives[clean.offsets[:-1]] = True
        return Corrupted(clean, Sequences(clean.tokens[survives], offsets_of(survives)[clean.offsets]), t)

    def micro_batch(self, network: Network, corrupted: Corrupted, filler: int, device: torch.device) -> MicroBatch:
        clean, kept = corrupted.clean, corrupted.noisy
        tokens = torch.from_numpy(np.pad(kept.tokens, (0, filler)))
        op_device = device if network.kernels.n_ratio == "cuda" else torch.device("cpu")
        tokens = tokens.to(op_device)
        entries = n_ratio(
            torch.from_numpy(clean.tokens).to(op_device),
            torch.from_numpy(clean.offsets),
            tokens[: len(kept.tokens)],
            torch.from_numpy(kept.offsets),
        )
        gap, token, ratio = (tensor.to(device) for tensor in entries)

        def per_sequence(values: np.ndarray) -> Tensor:
            return torch.from_numpy(np.append(values, 0).astype(np.float32)).to(device)  # the filler's is 0

        weight = self._schedule.weight(corrupted.t)
        targets = _Targets(
            SparseTargets.of(gap, token, network.vocabulary),
            gap,
            ratio,
            missing=per_sequence(clean.lengths - kept.lengths),
            bound_weight=per_sequence(weight),
            loss_weight=per_sequence(weight if self._weighted else np.ones_like(weight)),
        )
        packing = Packing.of(torch.from_numpy(np.append(kept.lengths, filler)), device)
        deleted = per_sequence(self._schedule.deleted(corrupted.t))
        return MicroBatch(tokens.to(device), packing, deleted, len(targets.sparse.rows), targets)

    def loss(self, network: Network, batch: MicroBatch) -> Loss:
        packing, targets = batch.packing, batch.targets
        hidden, rate_logit = network(batch.tokens, packing, batch.noise)
        log_rate = self._log_rates(rate_logit, packing, batch.noise, targets.missing)
        ratio, sequence = targets.ratio.to(log_rate.dtype), packing.sequence[targets.gap]

        # With s = rate * p, the sum of s - R log s + R (log R - 1) is this, less the sum of R log p.
        per_entry = torch.xlogy(ratio, ratio) - ratio - ratio * log_rate.index_select(0, targets.gap)
        rate_terms = packing.sum(log_rate.exp()).index_add(0, sequence, per_entry)
        token_terms, log_p = network.token_head(hidden, targets.sparse, targets.loss_weight[sequence] * ratio)
        bounds = targets.bound_weight * rate_terms.detach().index_add(0, sequence, -ratio * log_p)
        return Loss((targets.loss_weight * rate_terms).sum() + token_terms, bounds[:-1])

    def _log_rates(self, logit: Tensor, packing: Packing, deleted: Tensor, missing: Tensor) -> Tensor:
        """The log of how many tokens each gap is thought to have lost."""
        if self._fixed_length:
            return packing.log_softmax(logit) + missing.log()[packing.sequence]
        # w(t) has a pole at 0, so the bound is finite only if the rates vanish there. This factor sees to that.
        return logit + deleted.log()[packing.sequence]

    def start_drafts(self, network: Network, prompts: Sequences) -> Drafts:
        return insertion.start_drafts(network, prompts)

    def sample_step(
        self, network: Network, drafts: Drafts, t: float, next_t: float, draw: DrawTokens, generator: torch.Generator
    ) -> None:
        device, room = drafts.tokens.device, self._seq_len - drafts.lengths
        packing, deleted = Packing.of(drafts.lengths, device), float(self._schedule.deleted(t))
        # A fixed-length model does not see t, so its outputs hold until the sequence changes.
        rerun = (room > 0) & (drafts.stale if self._fixed_length else True)
        insertion.refresh_outputs(network, drafts, packing, rerun, deleted)

        room = room.to(device)
        logit = drafts.outputs.rate_logit.masked_fill(~drafts.is_open, -torch.inf)
        log_rate = self._log_rates(logit, packing, logit.new_full(room.shape, deleted), room.to(logit.dtype))
        chance = log_rate.double().exp() * (1 - float(self._schedule.deleted(next_t)) / deleted)
        gaps = insertion.fire_gaps(chance, packing, room, generator)
        if len(gaps):
            insertion.insert(drafts, packing, gaps, draw(drafts.outputs.hidden[gaps]))

    def needs_more_steps(self, drafts: Drafts) -> bool:
        return self._fixed_length and bool((drafts.lengths < self._seq_len).any())
