"""Deletion-Insertion Diffusion. docs/method.md has the formulas."""

import math

import numpy as np
import torch
from torch import Tensor

from .batch import CLOSED, FREE, MicroBatch, NoisyBatch, Packing, PinnedSequences, Targets
from .config import BackboneSpec
from .model import Outputs, Transformer
from .process import Diffusion, InsertionProcess, Loss
from .samplers import TauLeaping
from .state import SamplerState

MAX_LOG_RATE = 20.0  # far more tokens than any gap can take, and still safe to square


class DeletionInsertion(Diffusion, InsertionProcess):
    """The DISE loss at variable length, and the DICE loss at fixed length. They differ only in `log_rates`."""

    def backbone(self) -> BackboneSpec:
        # At fixed length the true score does not depend on t. The extra logit is each gap's rate.
        return BackboneSpec(time_input=not self.fixed_length, extra_logits=1, right_token=bool(self.config.right_token))

    def corrupt_tokens(self, clean: PinnedSequences, t: np.ndarray, uniform: np.ndarray) -> NoisyBatch:
        survives = uniform >= clean.per_token(self.noise_level(t))
        return NoisyBatch(clean, clean.keep(survives | (clean.roles != FREE)), t)

    def targets(self, batch: NoisyBatch, network: Transformer, device: torch.device) -> Targets:
        gap, token, ratio = network.kernels.n_ratios(batch.clean, batch.noisy, device)
        per_sequence = {
            "missing": batch.clean.lengths - batch.noisy.lengths,
            "elbo_weight": self.elbo_weight(batch.t),
            "loss_weight": self.loss_weight(batch.t),
        }
        return Targets(gap, token, ratio, per_sequence)

    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        sequence = batch.target_sequences  # [targets]
        weight = batch.per_sequence["loss_weight"]  # [sequences]
        log_rate = self.log_rates(outputs, batch.roles, batch.packing, batch.noise, batch.per_sequence["missing"])
        ratio = batch.target_weights.to(log_rate.dtype)  # R: [targets]

        # With the score s = rate * p, the loss is the sum of s - R log s + R (log R - 1). First its terms without p.
        per_target = torch.xlogy(ratio, ratio) - ratio - ratio * log_rate.index_select(0, batch.target_rows)
        rate_terms = batch.packing.sum(log_rate.exp()).index_add(0, sequence, per_target)  # [sequences]
        token_terms, log_p = network.cross_entropy(outputs.hidden, batch.targets, weight[sequence] * ratio)
        nats = batch.per_sequence["elbo_weight"] * rate_terms.detach().index_add(0, sequence, -ratio * log_p)
        return Loss((weight * rate_terms).sum() + token_terms, nats)

    def rate_logits(self, logits: Tensor, noise: Tensor) -> Tensor:
        """Lets a variant reshape each gap's logit. Both are [tokens]. Whatever it returns, the ELBO stays a bound."""
        return logits

    def log_rates(self, outputs: Outputs, roles: Tensor, packing: Packing, noise: Tensor, missing: Tensor) -> Tensor:
        """The log of the expected number of tokens missing in each gap: [tokens].

        `noise` and `missing` are [sequences]. `missing` counts the lost tokens, which only a fixed-length model knows.
        """
        positive_noise = noise.clamp(min=1e-12)[packing.sequence]  # filler has none, and a variant may take its log
        logit = self.rate_logits(outputs.logits[:, 0], positive_noise).masked_fill(roles == CLOSED, -torch.inf)
        if self.fixed_length:
            return packing.log_softmax(logit) + missing.log()[packing.sequence]
        # w(t) has a pole at 0, so the bound is finite only if the rates vanish there. This factor ensures that.
        log_prior = noise.log()
        if length := self.config.prior_length:  # a text of that length's lost tokens, divided by its remaining gaps
            log_prior = log_prior + math.log(length) - (length * (1 - noise)).log1p()
        return logit + log_prior[packing.sequence]

    def rates(self, network: Transformer, state: SamplerState) -> Tensor:
        """Runs the network, and returns each gap's expected number of missing tokens in float64: [tokens].

        It is 0 in a closed gap, and throughout a sequence that has no room.
        """
        noise = self.noise_level(state.t)
        outputs = state.run_network(network, noise, needed=state.room > 0)
        level, room = (state.upload(values).to(outputs.logits.dtype) for values in (noise, state.room))
        log_rate = self.log_rates(outputs, state.roles, state.packing, level, room)
        return torch.where(state.per_token(state.room > 0), log_rate.double().clamp(max=MAX_LOG_RATE).exp(), 0)

    def sample_step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        return TauLeaping(self).step(network, state, next_t)

    def finished(self, state: SamplerState) -> np.ndarray:
        # A fixed-length sample that is still short at t = 0 takes extra steps.
        return (state.room == 0) | ((state.t <= 0) & (not self.fixed_length))
