"""Deletion-Insertion Diffusion. docs/method.md has the formulas."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from did_megatron.model.network import Network
from did_megatron.model.roles import CLOSED, FREE
from did_megatron.objectives import insertion
from did_megatron.objectives.drafts import Drafts, refresh_outputs
from did_megatron.objectives.interface import Corrupted, DrawTokens, Loss, MicroBatch, Step, per_sequence
from did_megatron.objectives.noise import SCHEDULES
from did_megatron.objectives.pinning import Marked
from did_megatron.ops.head import SparseTargets
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.n_ratio import n_ratio
from did_megatron.ops.packing import Packing
from did_megatron.recipes.schema import ObjectiveSettings

MAX_LOG_RATE = 20.0  # far more tokens than any gap can take, and still safe to square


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

    figure = "bound"

    def __init__(self, settings: ObjectiveSettings, fixed_length: bool) -> None:
        self._schedule = SCHEDULES[settings.schedule]
        self._weighted = settings.weighting == "bound"
        self._fixed_length = fixed_length

    def corrupt(self, clean: Marked, t: np.ndarray, rng: np.random.Generator) -> Corrupted:
        survives = rng.random(len(clean.tokens)) >= np.repeat(self._schedule.deleted(t), clean.lengths)
        return Corrupted(clean, clean.keep(survives | (clean.roles != FREE)), t)

    def n_ratios(self, corrupted: Corrupted, kernels: Kernels, device: torch.device) -> tuple[Tensor, ...]:
        clean, kept = corrupted.clean, corrupted.noisy
        op_device = device if kernels.n_ratio == "cuda" else torch.device("cpu")
        entries = n_ratio(
            torch.from_numpy(clean.tokens).to(op_device),
            torch.from_numpy(clean.segment_offsets),
            torch.from_numpy(kept.tokens).to(op_device),
            torch.from_numpy(kept.segment_offsets),
        )
        return tuple(tensor.to(device) for tensor in entries)

    def micro_batch(self, network: Network, corrupted: Corrupted, filler: int, device: torch.device) -> MicroBatch:
        clean, kept = corrupted.clean, corrupted.noisy
        gap, token, ratio = self.n_ratios(corrupted, network.kernels, device)
        weight = self._schedule.weight(corrupted.t)
        targets = _Targets(
            SparseTargets.of(gap, token, network.vocabulary),
            gap,
            ratio,
            missing=per_sequence(clean.lengths - kept.lengths, device),
            bound_weight=per_sequence(weight, device),
            loss_weight=per_sequence(weight if self._weighted else np.ones_like(weight), device),
        )
        deleted = self._schedule.deleted(corrupted.t)
        return MicroBatch.of(kept, filler, deleted, device, len(targets.sparse.rows), targets)

    def loss(self, network: Network, batch: MicroBatch) -> Loss:
        packing, targets = batch.packing, batch.targets
        outputs = network(batch.tokens, batch.roles, packing, batch.noise)
        log_rate = self._log_rates(outputs.rate_logit, batch.roles, packing, batch.noise, targets.missing)
        ratio, sequence = targets.ratio.to(log_rate.dtype), packing.sequence[targets.gap]

        # With s = rate * p, the sum of s - R log s + R (log R - 1) is this, less the sum of R log p.
        per_entry = torch.xlogy(ratio, ratio) - ratio - ratio * log_rate.index_select(0, targets.gap)
        rate_terms = packing.sum(log_rate.exp()).index_add(0, sequence, per_entry)
        mass = targets.loss_weight[sequence] * ratio
        token_terms, log_p = self._token_terms(network, outputs.hidden, targets.sparse, mass)
        bounds = targets.bound_weight * rate_terms.detach().index_add(0, sequence, -ratio * log_p)
        return Loss((targets.loss_weight * rate_terms).sum() + token_terms, bounds[:-1])

    def _token_terms(
        self, network: Network, hidden: Tensor, targets: SparseTargets, mass: Tensor
    ) -> tuple[Tensor, Tensor]:
        return network.token_head(hidden, targets, mass)

    def _log_rates(self, logit: Tensor, roles: Tensor, packing: Packing, deleted: Tensor, missing: Tensor) -> Tensor:
        """The log of how many tokens each gap is thought to have lost."""
        logit = logit.masked_fill(roles == CLOSED, -torch.inf)
        if self._fixed_length:
            return packing.log_softmax(logit) + missing.log()[packing.sequence]
        # w(t) has a pole at 0, so the bound is finite only if the rates vanish there. This factor sees to that.
        return logit + deleted.log()[packing.sequence]

    def start_drafts(self, network: Network, given: Marked, limits: np.ndarray) -> Drafts:
        return Drafts.of(network, given, limits)

    def sample_step(
        self, network: Network, drafts: Drafts, step: Step, draw: DrawTokens, generator: torch.Generator
    ) -> float:
        deleted, reached = float(self._schedule.deleted(step.t)), step.next_t
        packing, rates = self._draft_rates(network, drafts, torch.full(drafts.lengths.shape, deleted))
        share = 1 - float(self._schedule.deleted(step.next_t)) / deleted  # of what is missing, to insert now
        if step.may_shrink and (safe := insertion.unsaturated_share(rates)) < share:
            share, reached = safe, float(self._schedule.time(deleted * (1 - safe)))
        drafts.steps += 1
        self._grow(network, drafts, packing, rates * share, draw, generator)
        return reached

    def _grow(
        self,
        network: Network,
        drafts: Drafts,
        packing: Packing,
        chance: Tensor,
        draw: DrawTokens,
        generator: torch.Generator,
    ) -> None:
        gaps = insertion.fire_gaps(chance, packing, drafts.room.to(chance.device), generator)
        if len(gaps):
            insertion.insert(drafts, packing, gaps, draw(drafts.outputs.hidden[gaps]))

    def needs_more_steps(self, drafts: Drafts) -> bool:
        return self._fixed_length and bool(drafts.room.any())

    def likeliest_step(self, network: Network, drafts: Drafts) -> None:
        inserted = torch.tensor([roles.count(FREE) for roles in drafts.each(drafts.roles)])
        packing, rates = self._draft_rates(network, drafts, drafts.room / (drafts.room + inserted).clamp(min=1))
        insertion.insert(drafts, packing, *insertion.likeliest(network, drafts, packing, rates))

    def _draft_rates(self, network: Network, drafts: Drafts, deleted: Tensor) -> tuple[Packing, Tensor]:
        """In float64. A draft with no room has none."""
        device, room = drafts.tokens.device, drafts.room
        packing = Packing.of(drafts.lengths, device)
        # A fixed-length model does not see t, so its outputs hold until the sequence changes.
        rerun = (room > 0) & (drafts.stale if self._fixed_length else True)
        refresh_outputs(network, drafts, packing, rerun, deleted)
        logit, room = drafts.outputs.rate_logit, room.to(device)
        log_rate = self._log_rates(logit, drafts.roles, packing, deleted.to(device), room.to(logit.dtype))
        return packing, torch.where(room[packing.sequence] > 0, log_rate.double().clamp(max=MAX_LOG_RATE).exp(), 0)
