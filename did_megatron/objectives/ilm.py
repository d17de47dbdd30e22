"""The insertion language model, which inserts one token a step. docs/method.md has the formulas."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.model.network import Network
from did_megatron.model.roles import CLOSED, FREE
from did_megatron.objectives import insertion
from did_megatron.objectives.drafts import Drafts, best_of_each, refresh_outputs
from did_megatron.objectives.interface import Corrupted, DrawTokens, Loss, MicroBatch, Step, per_sequence
from did_megatron.objectives.pinning import Marked
from did_megatron.ops.head import SparseTargets
from did_megatron.ops.packing import Packing


@dataclass(frozen=True)
class _Dropped(Corrupted):
    kept: np.ndarray  # per clean token

    def select(self, indices: list[int]) -> "_Dropped":
        return _Dropped(**vars(super().select(indices)), kept=self.kept[self.clean.places_of(indices)])


@dataclass(frozen=True)
class _Targets:
    sparse: SparseTargets
    gap: Tensor  # per entry
    share: Tensor  # of its sequence's dropped tokens
    is_whole: Tensor  # per sequence
    weight: Tensor


@dataclass(frozen=True)
class InsertionLM:
    fixed_length: bool

    figure = "loss"

    def corrupt(self, clean: Marked, t: np.ndarray, rng: np.random.Generator) -> Corrupted:
        """An even t drops any number of the free tokens, from none to all, with the same chance."""
        free, sequence = clean.free_counts, np.repeat(np.arange(len(clean)), clean.lengths)
        dropped = np.minimum((t * (free + 1)).astype(np.int64), free)
        shuffled = np.lexsort((rng.random(len(sequence)) + (clean.roles != FREE), sequence))
        kept = np.empty(len(sequence), bool)
        kept[shuffled] = np.arange(len(sequence)) >= (clean.offsets[:-1] + dropped)[sequence]
        return _Dropped(clean, clean.keep(kept), t, kept)

    def micro_batch(self, network: Network, corrupted: Corrupted, filler: int, device: torch.device) -> MicroBatch:
        assert isinstance(corrupted, _Dropped)
        clean, noisy, kept, size = corrupted.clean, corrupted.noisy, corrupted.kept, network.vocabulary.size
        pairs, counts = np.unique(((kept.cumsum() - 1) * size + clean.tokens)[~kept], return_counts=True)
        missing = clean.lengths - noisy.lengths
        shares = counts / np.repeat(missing, noisy.lengths)[pairs // size]
        arrays = pairs // size, pairs % size, shares.astype(np.float32)
        gap, token, share = (torch.from_numpy(array).to(device) for array in arrays)
        # A text of n tokens meets each of its n + 1 stages that much more rarely. Unweighted, samples would be short.
        is_whole, weight = (per_sequence(values, device) for values in (missing == 0, clean.free_counts + 1))
        targets = _Targets(SparseTargets.of(gap, token, network.vocabulary), gap, share, is_whole, weight)
        return MicroBatch.of(noisy, filler, np.zeros(len(noisy)), device, len(targets.sparse.rows), targets)

    def loss(self, network: Network, batch: MicroBatch) -> Loss:
        packing, targets = batch.packing, batch.targets
        outputs = network(batch.tokens, batch.roles, packing, batch.noise)
        sequence, stop = packing.sequence[targets.gap], outputs.stop_logit.index_select(0, packing.offsets[:-1])
        mass = targets.weight[sequence] * targets.share.to(stop.dtype)
        log_gap = _log_gap_chances(outputs.rate_logit, batch.roles, packing).index_select(0, targets.gap)
        stopping = F.binary_cross_entropy_with_logits(stop, targets.is_whole.to(stop.dtype), reduction="none")
        gap_terms = (targets.weight * stopping).index_add(0, sequence, -mass * log_gap)
        token_terms, log_p = network.token_head(outputs.hidden, targets.sparse, mass)
        return Loss(gap_terms.sum() + token_terms, gap_terms.detach().index_add(0, sequence, -mass * log_p)[:-1])

    def start_drafts(self, network: Network, given: Marked, limits: np.ndarray) -> Drafts:
        return Drafts.of(network, given, limits)

    def sample_step(
        self, network: Network, drafts: Drafts, step: Step, draw: DrawTokens, generator: torch.Generator
    ) -> float:
        packing, log_gap = self._refresh(network, drafts)
        if not self.fixed_length:
            chance = drafts.outputs.stop_logit[packing.offsets[:-1]].double().sigmoid()
            stops = torch.bernoulli(chance, generator=generator).bool().cpu()
            drafts.limits = torch.where(stops, drafts.lengths, drafts.limits)
        gaps = ((drafts.room > 0).to(log_gap.device)[packing.sequence] & log_gap.isfinite()).nonzero().squeeze(1)
        if not len(gaps):
            return 0.0
        # Of independent exponential clocks with these rates, the first to ring is a draw from them.
        clocks = torch.empty_like(log_gap[gaps]).exponential_(generator=generator)
        gaps = gaps[best_of_each(log_gap[gaps] - clocks.log(), packing.sequence[gaps])]
        drafts.steps += 1
        insertion.insert(drafts, packing, gaps, draw(drafts.outputs.hidden[gaps]))
        return step.next_t

    def needs_more_steps(self, drafts: Drafts) -> bool:
        return False

    def likeliest_step(self, network: Network, drafts: Drafts) -> None:
        packing, log_gap = self._refresh(network, drafts)
        chances = torch.where((drafts.room > 0).to(log_gap.device)[packing.sequence], log_gap.exp(), 0)
        insertion.insert(drafts, packing, *insertion.likeliest(network, drafts, packing, chances))

    def _refresh(self, network: Network, drafts: Drafts) -> tuple[Packing, Tensor]:
        packing = Packing.of(drafts.lengths, drafts.tokens.device)
        refresh_outputs(network, drafts, packing, drafts.room > 0, torch.zeros(len(drafts.lengths)))
        return packing, _log_gap_chances(drafts.outputs.rate_logit.double(), drafts.roles, packing)


def _log_gap_chances(logit: Tensor, roles: Tensor, packing: Packing) -> Tensor:
    return packing.log_softmax(logit.masked_fill(roles == CLOSED, -torch.inf))
