"""The objectives that DID is compared with. docs/method.md has the formulas."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .batch import CLOSED, FREE, MicroBatch, NoisyBatch, Packing, PinnedSequences, Targets
from .config import BackboneSpec
from .model import Outputs, Transformer
from .process import Diffusion, InPlaceProcess, InsertionProcess, Loss, TokenwiseNoise
from .samplers import LeftToRight, OneInsertionAtATime, RandomUnmasking
from .state import SamplerState


class MaskedDiffusion(Diffusion, InPlaceProcess):
    """Replaces tokens with MASK and predicts them back, as RADD and SMDM do. The network does not see t."""

    takes_lengths = "exact"

    def backbone(self) -> BackboneSpec:
        return BackboneSpec(extra_ids=1)

    @property
    def mask(self) -> int:
        return self.vocab_size

    @property
    def shift(self) -> int:
        """How many rows before a mask the row is that predicts it. BOS is never masked, so that row exists."""
        return int(self.predicts_next)

    @property
    def predicts_next(self) -> bool:
        return bool(self.config.shift)

    def corrupt_tokens(self, clean: PinnedSequences, t: np.ndarray, uniform: np.ndarray) -> NoisyBatch:
        whole = self.padded(clean)
        is_masked = (uniform < whole.per_token(self.noise_level(t))) & (whole.roles == FREE)
        return NoisyBatch(clean, replace(whole, tokens=np.where(is_masked, self.mask, whole.tokens)), t)

    def targets(self, batch: NoisyBatch, network: Transformer, device: torch.device) -> Targets:
        rows = np.flatnonzero(batch.noisy.tokens == self.mask)
        elbo_weights = batch.noisy.per_token(self.elbo_weight(batch.t))[rows]
        per_sequence = {"loss_weight": self.loss_weight(batch.t)}
        return Targets(rows - self.shift, self.padded(batch.clean).tokens[rows], elbo_weights, per_sequence)

    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        sequence = batch.target_sequences
        total, log_p = network.cross_entropy(outputs.hidden, batch.targets, batch.per_sequence["loss_weight"][sequence])
        return Loss(total, log_p.new_zeros(len(batch.noise)).index_add_(0, sequence, -batch.target_weights * log_p))

    def settle_lengths(self, network: Transformer, state: SamplerState) -> None:
        """Gives each blank of a known length its places. Padding is dropped from a sample, so it may not fill one."""
        if not (is_exact := state.blanks.are_all_exact & (state.room > 0)).any():
            return
        state.fill_blanks(self.mask)
        state.is_planned = is_exact
        for index in np.flatnonzero(is_exact & (not self.fixed_length)):
            biases = dict(state.settings[index].biases) | {self.separator: -np.inf}
            state.settings[index] = replace(state.settings[index], biases=frozenset(biases.items()))

    def start_sampling(self, state: SamplerState) -> None:
        super().start_sampling(state)
        state.write(state.find(self.blanks(state)), self.mask)

    def sample_step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        return RandomUnmasking(self).step(network, state, next_t)

    def final_tokens(self, state: SamplerState) -> Tensor:
        return (state.tokens != self.mask) & ~self.padding(state)


class InsertionLM(TokenwiseNoise, InsertionProcess):
    """The insertion language model. It predicts the gap and the token of one missing token, or that none is missing."""

    has_bound = False
    writes_one_token_a_step = True
    min_t = 0.0  # it learns to stop from the lowest times, at which nothing is dropped

    def backbone(self) -> BackboneSpec:
        return BackboneSpec(extra_logits=2)

    def corrupt_tokens(self, clean: PinnedSequences, t: np.ndarray, uniform: np.ndarray) -> NoisyBatch:
        """Drops a share t of the free tokens. Under uniform t, every count from none to all is equally likely."""
        free = clean.free_counts
        sequence = clean.per_token(np.arange(len(clean)))
        dropped = np.minimum((t * (free + 1)).astype(np.int64), free)
        shuffled = np.lexsort((uniform + (clean.roles != FREE), sequence))
        kept = np.empty(len(sequence), bool)
        kept[shuffled] = np.arange(len(sequence)) >= (clean.offsets[:-1] + dropped)[sequence]
        return NoisyBatch(clean, clean.keep(kept), t, aux=kept)

    def targets(self, batch: NoisyBatch, network: Transformer, device: torch.device) -> Targets:
        kept = batch.aux
        assert kept is not None
        pairs = (kept.cumsum() - 1) * self.vocab_size + batch.clean.tokens
        pairs, counts = np.unique(pairs[~kept], return_counts=True)
        rows, tokens = np.divmod(pairs, self.vocab_size)
        missing = batch.clean.lengths - batch.noisy.lengths
        # A text of n tokens has n + 1 stages, and one is drawn. Without this weight, samples would be too short.
        per_sequence = {"is_whole": missing == 0, "weight": batch.clean.free_counts + 1}
        return Targets(rows, tokens, counts / batch.noisy.per_token(missing)[rows], per_sequence)

    def gap_and_stop_logits(self, logits: Tensor, roles: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        """Each gap's log-probability to take the next token [tokens], and each sequence's logit to stop, from BOS."""
        log_gap = packing.log_softmax(logits[:, 0].masked_fill(roles == CLOSED, -torch.inf))
        return log_gap, logits[:, 1].index_select(0, packing.cu_seqlens[:-1])

    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        sequence = batch.target_sequences
        weight = batch.per_sequence["weight"]
        log_gap, stop = self.gap_and_stop_logits(outputs.logits, batch.roles, batch.packing)
        mass = weight[sequence] * batch.target_weights.to(stop.dtype)  # [targets]
        is_whole = batch.per_sequence["is_whole"].to(stop.dtype)
        stop_terms = weight * F.binary_cross_entropy_with_logits(stop, is_whole, reduction="none")
        gap_terms = stop_terms.index_add(0, sequence, -mass * log_gap.index_select(0, batch.target_rows))
        token_terms, log_p = network.cross_entropy(outputs.hidden, batch.targets, mass)
        return Loss(gap_terms.sum() + token_terms, gap_terms.detach().index_add(0, sequence, -mass * log_p))

    def sample_step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        return OneInsertionAtATime(self).step(network, state, next_t)

    def finished(self, state: SamplerState) -> np.ndarray:
        return (state.room == 0) | (state.t <= 0)


class NextTokenPrediction(TokenwiseNoise):
    """Row i predicts token i + 1. At variable length a separator ends each text that leaves room for one."""

    is_autoregressive = True
    predicts_next = True

    def backbone(self) -> BackboneSpec:
        return BackboneSpec(causal=True, learns_pins=False)  # or transformers' own classes could not compute it

    def corrupt_tokens(self, clean: PinnedSequences, t: np.ndarray, uniform: np.ndarray) -> NoisyBatch:
        return NoisyBatch(clean, clean, t)

    def targets(self, batch: NoisyBatch, network: Transformer, device: torch.device) -> Targets:
        clean = batch.clean
        last = clean.offsets[1:] - 1
        following = np.roll(clean.tokens, -1)
        following[last] = self.separator
        is_scored = np.roll(clean.roles == FREE, -1)
        if self.scores_ends and not self.fixed_length:
            is_scored[last] = (clean.roles[last] != CLOSED) & (clean.lengths < self.seq_len)
        return Targets(np.flatnonzero(is_scored), following[is_scored])

    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        total, log_p = network.cross_entropy(outputs.hidden, batch.targets, batch.target_weights)
        return Loss(total, log_p.new_zeros(len(batch.noise)).index_add_(0, batch.target_sequences, -log_p))

    def sample_step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        return LeftToRight(self).step(network, state, next_t)

    def finished(self, state: SamplerState) -> np.ndarray:
        return state.room == 0

    def final_tokens(self, state: SamplerState) -> Tensor:
        return torch.ones_like(state.tokens, dtype=torch.bool)

    def cost(self, lengths: np.ndarray, pinned: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return lengths, lengths - pinned
