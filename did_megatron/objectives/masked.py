"""Masked diffusion, as in RADD and SMDM. docs/method.md has the formulas."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from did_megatron.data_pipeline.sequences import offsets_of
from did_megatron.errors import InputError
from did_megatron.model.network import Network
from did_megatron.model.roles import FREE, OPEN
from did_megatron.objectives.drafts import Drafts, best_of_each, likeliest_tokens, refresh_outputs
from did_megatron.objectives.interface import Corrupted, DrawTokens, Loss, MicroBatch, Step
from did_megatron.objectives.noise import SCHEDULES
from did_megatron.objectives.pinning import Marked
from did_megatron.ops.head import SparseTargets
from did_megatron.ops.packing import Packing
from did_megatron.recipes.schema import ObjectiveSettings


@dataclass(frozen=True)
class _Targets:
    sparse: SparseTargets  # an entry for each masked place
    bound_weight: Tensor  # per entry
    loss_weight: Tensor


@dataclass(kw_only=True)
class _MaskedDrafts(Drafts):
    """The text so far, as the other objectives show it, and the canvas that it is read from."""

    canvas: Drafts  # with masks and padding
    packing: Packing  # of the canvas


@dataclass(frozen=True)
class Masked:
    settings: ObjectiveSettings
    mask: int
    pad: int
    padded_length: int | None  # None at fixed length, where the separator is text like any other

    figure = "bound"

    def corrupt(self, clean: Marked, t: np.ndarray, rng: np.random.Generator) -> Corrupted:
        whole = self._padded(clean)
        hit = rng.random(len(whole.tokens)) < np.repeat(SCHEDULES[self.settings.schedule].deleted(t), whole.lengths)
        tokens = np.where(hit & (whole.roles == FREE), self.mask, whole.tokens)
        return Corrupted(clean, Marked(tokens, whole.offsets, whole.roles), t)

    def micro_batch(self, network: Network, corrupted: Corrupted, filler: int, device: torch.device) -> MicroBatch:
        noisy = corrupted.noisy
        places = np.flatnonzero(noisy.tokens == self.mask)
        weights = np.repeat(SCHEDULES[self.settings.schedule].weight(corrupted.t), noisy.lengths)[places]
        arrays = places, self._padded(corrupted.clean).tokens[places], weights.astype(np.float32)
        row, token, weight = (torch.from_numpy(array).to(device) for array in arrays)
        loss_weight = weight if self.settings.weighting == "bound" else torch.ones_like(weight)
        targets = _Targets(SparseTargets.of(row, token, network.vocabulary), weight, loss_weight)
        return MicroBatch.of(noisy, filler, np.zeros(len(noisy)), device, len(places), targets)

    def loss(self, network: Network, batch: MicroBatch) -> Loss:
        packing, targets = batch.packing, batch.targets
        hidden = network(batch.tokens, batch.roles, packing, batch.noise).hidden
        total, log_p = network.token_head(hidden, targets.sparse, targets.loss_weight)
        sequence = packing.sequence[targets.sparse.rows]
        bounds = log_p.new_zeros(len(packing.lengths)).index_add_(0, sequence, -targets.bound_weight * log_p)
        return Loss(total, bounds[:-1])

    def start_drafts(self, network: Network, given: Marked, limits: np.ndarray) -> Drafts:
        if (np.delete(given.roles, given.offsets[1:] - 1) == OPEN).any():
            raise InputError(
                "a masked model cannot choose how long a blank is, so its only blank must be at the end, as in a prompt"
            )
        whole = self._padded(_extended(given, limits, self.mask))
        canvas = Drafts.of(network, whole, whole.lengths)
        packing = Packing.of(canvas.lengths, canvas.tokens.device)
        return _MaskedDrafts(**vars(Drafts.of(network, given, limits)), canvas=canvas, packing=packing)

    def sample_step(
        self, network: Network, drafts: Drafts, step: Step, draw: DrawTokens, generator: torch.Generator
    ) -> float:
        assert isinstance(drafts, _MaskedDrafts)
        deleted, tokens = SCHEDULES[self.settings.schedule].deleted, drafts.canvas.tokens
        share = 1 - float(deleted(step.next_t)) / float(deleted(step.t))
        luck = torch.rand(len(tokens), dtype=torch.float64, device=tokens.device, generator=generator)
        places = ((tokens == self.mask) & (luck < share)).nonzero().squeeze(1)
        drafts.steps += 1
        if len(places):
            self._reveal(drafts, places, draw(self._hidden(network, drafts, places)))
        return step.next_t

    def needs_more_steps(self, drafts: Drafts) -> bool:
        return False

    def likeliest_step(self, network: Network, drafts: Drafts) -> None:
        assert isinstance(drafts, _MaskedDrafts)
        tokens, sequence = drafts.canvas.tokens, drafts.packing.sequence
        places = ((tokens == self.mask) & (drafts.room > 0).to(tokens.device)[sequence]).nonzero().squeeze(1)
        if len(places):
            log_p, best = likeliest_tokens(network, self._hidden(network, drafts, places))
            winners = best_of_each(log_p, sequence[places])
            self._reveal(drafts, places[winners], best[winners])

    def _padded(self, sequences: Marked) -> Marked:
        if self.padded_length is None:
            return sequences
        return _extended(sequences, np.full(len(sequences), self.padded_length), self.pad)

    def _hidden(self, network: Network, drafts: _MaskedDrafts, places: Tensor) -> Tensor:
        """The network does not see t, so it reruns only on sequences that have changed and are needed now."""
        canvas, count = drafts.canvas, len(drafts.lengths)
        needed = torch.bincount(drafts.packing.sequence[places], minlength=count).cpu() > 0
        refresh_outputs(network, canvas, drafts.packing, needed & canvas.stale, torch.zeros(count))
        drafts.network_calls = canvas.network_calls
        return canvas.outputs.hidden[places]

    def _reveal(self, drafts: _MaskedDrafts, places: Tensor, tokens: Tensor) -> None:
        canvas, sequence, count = drafts.canvas, drafts.packing.sequence, len(drafts.lengths)
        canvas.tokens[places], canvas.born[places] = tokens, drafts.steps
        canvas.stale[sequence[places].cpu()] = True
        shown = canvas.tokens != self.mask
        if self.padded_length is not None:  # padding is dropped wherever it fell, as in the paper
            shown &= (canvas.tokens != self.pad) | (canvas.roles != FREE)
        drafts.tokens, drafts.roles, drafts.born = canvas.tokens[shown], canvas.roles[shown], canvas.born[shown]
        drafts.lengths = torch.bincount(sequence[shown], minlength=count).cpu()


def _extended(sequences: Marked, lengths: np.ndarray, token: int) -> Marked:
    """With free copies of `token` at the end of each, up to its length."""
    offsets = offsets_of(lengths)
    places = np.arange(len(sequences.tokens)) + np.repeat(offsets[:-1] - sequences.offsets[:-1], sequences.lengths)
    tokens, roles = np.full(offsets[-1], token, np.int64), np.full(offsets[-1], FREE, np.int8)
    tokens[places], roles[places] = sequences.tokens, sequences.roles
    return Marked(tokens, offsets, roles)
