"""Masked diffusion, as in RADD and SMDM. docs/method.md has the formulas."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from did_megatron.model.architecture import BackboneSpec
from did_megatron.model.roles import FREE
from did_megatron.model.transformer import Outputs, Transformer
from did_megatron.objectives.base import ModelCard, draws_by_token
from did_megatron.objectives.batches import Loss, MicroBatch, NoisyBatch, Targets
from did_megatron.objectives.in_place import InPlaceObjective
from did_megatron.objectives.insertion import PAPER
from did_megatron.objectives.noise import SCHEDULES, DiffusionSettings, loss_weight
from did_megatron.objectives.pinning import PinnedSequences
from did_megatron.objectives.sampler_state import Rows, SamplerState
from did_megatron.recipes.schema import Recipe


class MaskedDiffusion(InPlaceObjective):
    """Replaces tokens with MASK, and predicts them back. The true conditionals do not depend on t."""

    Settings = DiffusionSettings
    weight_keys = ("shift",)
    card = ModelCard(
        "A masked diffusion language model",
        f"It writes by filling in masks. It is a baseline of\n{PAPER}.",
        ("diffusion-language-model", "masked-diffusion"),
    )

    def backbone(self) -> BackboneSpec:
        return BackboneSpec(extra_ids=1)

    @property
    def predicts_next(self) -> bool:
        return bool(self.settings.shift)

    @classmethod
    def settings_after_conversion(cls, recipe: Recipe, source_predicts_next: bool) -> dict[str, Any]:
        return {"shift": source_predicts_next}

    @property
    def _shift(self) -> int:
        """How far before a mask the row is that predicts it. BOS is never masked, so it is in the same sequence."""
        return int(self.predicts_next)

    @property
    def mask(self) -> int:
        return self.vocab_size

    def noise_level(self, t: np.ndarray) -> np.ndarray:
        return SCHEDULES[self.settings.schedule].noise(t)

    @draws_by_token
    def corrupt(self, clean: PinnedSequences, t: np.ndarray, rng: np.random.Generator) -> NoisyBatch:
        whole = self.padded(clean)
        hit = (rng.random(len(whole.tokens)) < whole.per_token(self.noise_level(t))) & (whole.roles == FREE)
        return NoisyBatch(clean, replace(whole, tokens=np.where(hit, self.mask, whole.tokens)), t)

    def targets(self, batch: NoisyBatch, network: Transformer, device: torch.device) -> Targets:
        rows = np.flatnonzero(batch.noisy.tokens == self.mask)
        weights = batch.noisy.per_token(SCHEDULES[self.settings.schedule].weight(batch.t))
        per_sequence = {"loss_weight": loss_weight(self.settings, batch.t)}
        return Targets(rows - self._shift, self.padded(batch.clean).tokens[rows], weights[rows], per_sequence)

    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        elbo_weights = batch.target_weights  # [targets]
        weights = batch.per_sequence["loss_weight"][batch.target_sequences]
        total, log_p = network.cross_entropy(outputs.hidden, batch.targets, weights)
        return Loss(
            total, log_p.new_zeros(len(batch.noise)).index_add_(0, batch.target_sequences, -elbo_weights * log_p)
        )

    def start_sampling(self, state: SamplerState) -> None:
        super().start_sampling(state)
        state.write(state.find(self.blanks(state)), self.mask)

    def sample_step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        share = 1 - self.noise_level(next_t) / self.noise_level(state.t)  # of the masks, to reveal now
        rows = state.find((state.tokens == self.mask) & (state.uniform("reveal") < state.per_token(share)))
        state.run_network(network, state.t, needed=rows.counts > 0)
        state.write(rows, state.draw_tokens(network, Rows(rows.indices - self._shift, rows.counts)))
        return next_t

    def final_tokens(self, state: SamplerState) -> Tensor:
        return (state.tokens != self.mask) & ~self.padding(state)
