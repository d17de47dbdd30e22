"""Deletion-Insertion Diffusion. docs/method.md has the formulas."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from did_megatron.model.architecture import BackboneSpec
from did_megatron.model.roles import CLOSED, FREE
from did_megatron.model.transformer import Outputs, Transformer
from did_megatron.objectives.base import ModelCard, draws_by_token
from did_megatron.objectives.batches import Loss, MicroBatch, NoisyBatch, Targets
from did_megatron.objectives.insertion import PAPER, InsertionObjective
from did_megatron.objectives.noise import SCHEDULES, DiffusionSettings, loss_weight
from did_megatron.objectives.pinning import PinnedSequences
from did_megatron.objectives.sampler_state import Rows, SamplerState
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.n_ratio import n_ratio
from did_megatron.ops.packing import Packing
from did_megatron.recipes.schema import Recipe

MAX_LOG_RATE = 20.0  # far more tokens than any gap can take, and still safe to square
# An adaptive step lets the average new token come from a gap that had this chance to fire.
TYPICAL_CHANCE = 0.5


class DeletionInsertion(InsertionObjective):
    """The DISE loss at variable length, and the DICE loss at fixed length. They differ only in `log_rates`."""

    Settings = DiffusionSettings
    weight_keys = ("prior_length", "right_token")
    card = ModelCard(
        "A Deletion-Insertion Diffusion language model",
        f"It writes by inserting tokens, in many places at once. The method is from\n{PAPER}.",
        ("diffusion-language-model", "deletion-insertion-diffusion"),
    )

    def backbone(self) -> BackboneSpec:
        # At fixed length the true score does not depend on t. The extra logit is each gap's rate.
        return BackboneSpec(
            time_input=not self.fixed_length, extra_logits=1, right_token=bool(self.settings.right_token)
        )

    @classmethod
    def settings_after_conversion(cls, recipe: Recipe, source_predicts_next: bool) -> dict[str, Any]:
        return {
            "prior_length": recipe.data.seq_len // 2 if recipe.data.mode == "variable" else None,
            "right_token": True,
        }

    def noise_level(self, t: np.ndarray) -> np.ndarray:
        return SCHEDULES[self.settings.schedule].noise(t)

    @draws_by_token
    def corrupt(self, clean: PinnedSequences, t: np.ndarray, rng: np.random.Generator) -> NoisyBatch:
        survives = rng.random(len(clean.tokens)) >= clean.per_token(self.noise_level(t))
        return NoisyBatch(clean, clean.keep(survives | (clean.roles != FREE)), t)

    def n_ratios(self, batch: NoisyBatch, kernels: Kernels, device: torch.device) -> tuple[Tensor, ...]:
        """The gap, the token and the ratio of each nonzero N-ratio: each [targets]."""
        clean, kept = batch.clean, batch.noisy
        op_device = device if kernels.n_ratio == "cuda" else torch.device("cpu")
        entries = n_ratio(
            torch.from_numpy(clean.tokens).to(op_device),
            torch.from_numpy(clean.segment_offsets),
            torch.from_numpy(kept.tokens).to(op_device),
            torch.from_numpy(kept.segment_offsets),
        )
        return tuple(tensor.to(device) for tensor in entries)

    def targets(self, batch: NoisyBatch, network: Transformer, device: torch.device) -> Targets:
        gap, token, ratio = self.n_ratios(batch, network.kernels, device)
        per_sequence = {
            "missing": batch.clean.lengths - batch.noisy.lengths,
            "elbo_weight": SCHEDULES[self.settings.schedule].weight(batch.t),
            "loss_weight": loss_weight(self.settings, batch.t),
        }
        return Targets(gap, token, ratio, per_sequence)

    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        packing, sequence, weight = batch.packing, batch.target_sequences, batch.per_sequence["loss_weight"]
        log_rate = self.log_rates(outputs, batch.roles, packing, batch.noise, batch.per_sequence["missing"])
        ratio = batch.target_weights.to(log_rate.dtype)  # R: [targets]

        # With s = rate * p, the sum of s - R log s + R (log R - 1) is this, less the sum of R log p.
        per_target = torch.xlogy(ratio, ratio) - ratio - ratio * log_rate.index_select(0, batch.target_rows)
        rate_terms = packing.sum(log_rate.exp()).index_add(0, sequence, per_target)  # [sequences]
        token_terms, log_p = self._cross_entropy(network, outputs.hidden, batch, weight[sequence] * ratio)
        nats = batch.per_sequence["elbo_weight"] * rate_terms.detach().index_add(0, sequence, -ratio * log_p)
        return Loss((weight * rate_terms).sum() + token_terms, nats)

    def _cross_entropy(
        self, network: Transformer, hidden: Tensor, batch: MicroBatch, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        return network.cross_entropy(hidden, batch.targets, weights)

    def log_rates(self, outputs: Outputs, roles: Tensor, packing: Packing, deleted: Tensor, missing: Tensor) -> Tensor:
        """The log of how many tokens each gap is thought to have lost: [tokens]. The last two are [sequences]."""
        logit = outputs.logits[:, 0].masked_fill(roles == CLOSED, -torch.inf)
        if self.fixed_length:
            return packing.log_softmax(logit) + missing.log()[packing.sequence]
        # w(t) has a pole at 0, so the bound is finite only if the rates vanish there. This factor sees to that.
        log_prior = deleted.log()
        if length := self.settings.prior_length:  # the tokens that such a text has lost, over the gaps that it has left
            log_prior = log_prior + math.log(length) - (length * (1 - deleted)).log1p()
        return logit + log_prior[packing.sequence]

    def sample_step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        deleted = self.noise_level(state.t)
        rates = self._rates(network, state, deleted)  # [tokens]
        # The share of what is missing to insert now. At t = 0, a fixed-length sequence with room takes all the rest.
        share = 1 - np.divide(self.noise_level(next_t), deleted, out=np.zeros(len(state)), where=deleted > 0)
        adaptive = np.array([settings.grid == "adaptive" for settings in state.settings]) & (deleted > 0)
        safe = state.upload(share)
        if adaptive.any():
            safe = torch.where(state.upload(adaptive), _unsaturated_share(rates, state.packing).minimum(safe), safe)
        chance = rates * safe[state.packing.sequence]
        luck = state.uniform("gap")
        if state.is_cold.any():
            fired, taken = _fired_beside_cold(state, luck, chance, safe)
        else:
            fires = luck < chance
            counts, taken = state.read(state.packing.sum(fires.long()), safe)
            fired = state.find(fires, counts)
        gaps = within_room(state, fired, luck, chance)
        state.insert(gaps, self._draw(network, state, gaps, chance))
        return np.where(taken < share, SCHEDULES[self.settings.schedule].time(deleted * (1 - taken)), next_t)

    def _draw(self, network: Transformer, state: SamplerState, gaps: Rows, chance: Tensor) -> Tensor:
        return state.draw_tokens(network, gaps)

    def finished(self, state: SamplerState) -> np.ndarray:
        return (state.room == 0) | ((state.t <= 0) & (not self.fixed_length))

    def _rates(self, network: Transformer, state: SamplerState, deleted: np.ndarray) -> Tensor:
        """Each gap's rate in float64, which is 0 in a sequence that has no room: [tokens]."""
        outputs = state.run_network(network, deleted, needed=state.room > 0)
        level, room = (state.upload(values).to(outputs.logits.dtype) for values in (deleted, state.room))
        log_rate = self.log_rates(outputs, state.roles, state.packing, level, room)
        return torch.where(state.per_token(state.room > 0), log_rate.double().clamp(max=MAX_LOG_RATE).exp(), 0)


def _unsaturated_share(rates: Tensor, packing: Packing) -> Tensor:
    """How much of what each sequence lacks one step can insert, given that a gap takes one token at most."""
    squares = packing.sum(rates.square())
    return torch.where(squares > 0, TYPICAL_CHANCE * packing.sum(rates) / squares, 1)


def _fired_beside_cold(state: SamplerState, luck: Tensor, chance: Tensor, share: Tensor) -> tuple[Rows, np.ndarray]:
    """The gaps that fire in a batch in which some sequences have a temperature of 0, and `share` on the host.

    Such a sequence inserts as many tokens as chance would on average, into the gaps with the highest rates.
    """
    cold, packing = state.is_cold, state.packing
    may_fire = torch.where(state.per_token(cold), 0, luck) < chance
    counts, expected, taken = state.read(packing.sum(may_fire.long()), packing.sum(chance.clamp(max=1)), share)
    # Fractions of a token carry over. A step that takes all the rest goes by what the network says is missing now.
    owed = expected + np.where(taken < 1, state.owed, 0)
    due = np.minimum(np.floor(owed + 0.5), state.room).astype(np.int64)
    state.owed = owed - due
    gaps = state.find(may_fire, counts)
    return state.best_of_each(gaps, chance[gaps.indices], np.where(cold, due, counts))[0], taken


def within_room(state: SamplerState, fired: Rows, luck: Tensor, chance: Tensor) -> Rows:
    """Of the gaps whose `luck` was under their `chance`, keeps a random subset where a sequence lacks room for all."""
    if (fired.counts <= state.room).all():
        return fired
    uniform = luck / chance.clamp(max=1)  # given that a gap fired, this is uniform again
    return state.best_of_each(fired, -uniform[fired.indices], state.room)[0]
