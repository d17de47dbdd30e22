"""The insertion language model, which inserts one token a step. docs/method.md has the formulas."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.model.architecture import BackboneSpec
from did_megatron.model.roles import CLOSED, FREE
from did_megatron.model.transformer import Outputs, Transformer
from did_megatron.objectives.base import ModelCard, draws_by_token
from did_megatron.objectives.batches import Loss, MicroBatch, NoisyBatch, Targets
from did_megatron.objectives.insertion import PAPER, InsertionObjective
from did_megatron.objectives.noise import DiffusionSettings
from did_megatron.objectives.pinning import PinnedSequences
from did_megatron.objectives.sampler_state import SamplerState
from did_megatron.ops.packing import Packing

_GAP, _STOP = 0, 1  # the extra logits; only BOS's row says whether to stop


class InsertionLM(InsertionObjective):
    """Predicts the gap and the token of one missing token, or that none is missing."""

    Settings = DiffusionSettings  # released recipes give it these keys, though it has no schedule
    card = ModelCard(
        "An insertion language model",
        f"It writes by inserting one token at a time. It is a baseline of\n{PAPER}.",
        ("diffusion-language-model", "insertion-language-model"),
    )
    has_bound = False
    writes_one_token_a_step = True
    min_t = 0.0  # it learns to stop from the lowest times, at which it drops nothing

    def backbone(self) -> BackboneSpec:
        return BackboneSpec(extra_logits=2)

    @draws_by_token
    def corrupt(self, clean: PinnedSequences, t: np.ndarray, rng: np.random.Generator) -> NoisyBatch:
        """Drops a share t of the free tokens, so that an even t makes every number from none to all as likely."""
        free, sequence = clean.free_counts, clean.per_token(np.arange(len(clean)))
        dropped = np.minimum((t * (free + 1)).astype(np.int64), free)
        shuffled = np.lexsort((rng.random(len(sequence)) + (clean.roles != FREE), sequence))
        kept = np.empty(len(sequence), bool)
        kept[shuffled] = np.arange(len(sequence)) >= (clean.offsets[:-1] + dropped)[sequence]
        return NoisyBatch(clean, clean.keep(kept), t, aux=kept)

    def targets(self, batch: NoisyBatch, network: Transformer, device: torch.device) -> Targets:
        clean, noisy, kept, size = batch.clean, batch.noisy, batch.aux, self.vocab_size
        assert kept is not None
        pairs, counts = np.unique(((kept.cumsum() - 1) * size + clean.tokens)[~kept], return_counts=True)
        missing = clean.lengths - noisy.lengths
        shares = counts / noisy.per_token(missing)[pairs // size]  # of the sequence's dropped tokens
        # A text of n tokens meets each of its n + 1 stages that much more rarely. Unweighted, samples would be short.
        per_sequence = {"is_whole": missing == 0, "weight": clean.free_counts + 1}
        return Targets(pairs // size, pairs % size, shares, per_sequence)

    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        packing, sequence, weight = batch.packing, batch.target_sequences, batch.per_sequence["weight"]
        stop = outputs.logits[:, _STOP].index_select(0, packing.cu_seqlens[:-1])  # [sequences]
        mass = weight[sequence] * batch.target_weights.to(stop.dtype)  # [targets]
        log_gap = _log_gap_chances(outputs.logits, batch.roles, packing).index_select(0, batch.target_rows)
        is_whole = batch.per_sequence["is_whole"].to(stop.dtype)
        stopping = F.binary_cross_entropy_with_logits(stop, is_whole, reduction="none")
        gap_terms = (weight * stopping).index_add(0, sequence, -mass * log_gap)  # [sequences]
        token_terms, log_p = network.cross_entropy(outputs.hidden, batch.targets, mass)
        return Loss(gap_terms.sum() + token_terms, gap_terms.detach().index_add(0, sequence, -mass * log_p))

    def sample_step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        log_gap = self._run(network, state)
        is_open = log_gap.isfinite()
        firsts, cold = state.packing.cu_seqlens[:-1], state.is_cold
        stop_chance, luck, open_gaps = state.read(
            state.logits[firsts, _STOP].double().sigmoid(),
            state.uniform("stop")[firsts],
            state.packing.sum(is_open.long()),
        )
        # At temperature 0 a text ends once it is likelier than not that chance would have ended it.
        state.owed = state.owed + (1 - state.owed) * stop_chance
        stopped = np.where(cold, state.owed > 0.5, luck < stop_chance)
        if not self.fixed_length:
            state.max_lengths = np.where(stopped, state.lengths, state.max_lengths)
        grows = state.room > 0
        candidates = state.find(is_open & state.per_token(grows), open_gaps * grows)
        gumbel = torch.where(state.per_token(cold), 0, -(-state.uniform("gap").log()).log())
        gaps, _ = state.best_of_each(candidates, (log_gap + gumbel)[candidates.indices])
        state.insert(gaps, state.draw_tokens(network, gaps))
        return next_t

    def finished(self, state: SamplerState) -> np.ndarray:
        return (state.room == 0) | (state.t <= 0)

    def _run(self, network: Transformer, state: SamplerState) -> Tensor:
        outputs = state.run_network(network, state.t, needed=state.room > 0)
        return _log_gap_chances(outputs.logits.double(), state.roles, state.packing)


def _log_gap_chances(logits: Tensor, roles: Tensor, packing: Packing) -> Tensor:
    """The log-probability, within its sequence, that the next token goes into each gap: [tokens]."""
    return packing.log_softmax(logits[:, _GAP].masked_fill(roles == CLOSED, -torch.inf))
