"""Next-token prediction, the autoregressive baseline."""

import numpy as np
import torch
from torch import Tensor

from did_megatron.model.architecture import BackboneSpec
from did_megatron.model.roles import CLOSED, FREE
from did_megatron.model.transformer import Outputs, Transformer
from did_megatron.objectives.base import ModelCard, Objective, draws_by_token
from did_megatron.objectives.batches import Loss, MicroBatch, NoisyBatch, Targets
from did_megatron.objectives.noise import DiffusionSettings
from did_megatron.objectives.pinning import PinnedSequences
from did_megatron.objectives.sampler_state import Rows, SamplerState


class Causal(Objective):
    """Row i predicts token i + 1. At variable length a separator ends each text that leaves room for one."""

    Settings = DiffusionSettings
    card = ModelCard("A causal language model", "It writes from left to right, a token at a time.", ("causal-lm",))
    is_autoregressive = True
    predicts_next = True

    def backbone(self) -> BackboneSpec:
        return BackboneSpec(causal=True)

    @draws_by_token
    def corrupt(self, clean: PinnedSequences, t: np.ndarray, rng: np.random.Generator) -> NoisyBatch:
        return NoisyBatch(clean, clean, t)

    def targets(self, batch: NoisyBatch, network: Transformer, device: torch.device) -> Targets:
        clean, last = batch.clean, batch.clean.offsets[1:] - 1
        following, is_scored = np.roll(clean.tokens, -1), np.roll(clean.roles == FREE, -1)
        following[last] = self.separator
        if self.scores_ends and not self.fixed_length:
            is_scored[last] = (clean.roles[last] != CLOSED) & (clean.lengths < self.seq_len)
        return Targets(np.flatnonzero(is_scored), following[is_scored])

    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        total, log_p = network.cross_entropy(outputs.hidden, batch.targets, batch.target_weights)
        return Loss(total, log_p.new_zeros(len(batch.noise)).index_add_(0, batch.target_sequences, -log_p))

    def sample_step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        last = state.run_last_tokens(network)
        tokens = state.draw_tokens(network, Rows(last, np.ones(len(state), np.int64)))
        (drawn,) = state.read(tokens)
        stops = (settings.stop_tokens for settings in state.settings)
        ends = np.array([token in (self.separator, *own) for token, own in zip(drawn, stops, strict=True)])
        grows = (state.room > 0) & (~ends | self.fixed_length)
        state.max_lengths = np.where(grows, state.max_lengths, state.lengths)
        growing = state.upload(np.flatnonzero(grows))
        state.insert(Rows(last[growing], grows.astype(np.int64)), tokens[growing])
        return next_t

    def finished(self, state: SamplerState) -> np.ndarray:
        return state.room == 0

    def final_tokens(self, state: SamplerState) -> Tensor:
        return torch.ones_like(state.tokens, dtype=torch.bool)

    def cost(self, lengths: np.ndarray, pinned: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return lengths, lengths - pinned
