"""Diffusion in blocks, each of which is written after the text before it. docs/method.md has the formulas."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .baselines import MaskedDiffusion, NextTokenPrediction
from .batch import (
    CLOSED,
    FREE,
    OPEN,
    UNTOLD,
    MicroBatch,
    NoisyBatch,
    Packing,
    PinnedSequences,
    Sight,
    Targets,
    log_softmax_within,
    places_within,
)
from .config import MAX_SLIDING_TOKENS, BackboneSpec, InputError, ProcessConfig, SamplerSettings
from .did import DeletionInsertion
from .model import Outputs, Transformer
from .process import Diffusion, Loss, TokenwiseNoise
from .samplers import Sampler, gumbel_noise
from .state import Rows, SamplerState

_SUFFIX = " in blocks"  # of the name in messages
_GOLDEN = (math.sqrt(5) - 1) / 2  # steps of this size, modulo 1, spread most evenly


@dataclass(frozen=True, kw_only=True)
class NoisyBlocks(NoisyBatch):
    """Texts and their corrupted blocks. A `noisy` sequence is the text's clean rows, and then each block's rows.

    A block's column 0 is its start, which is the token before it. A short block does not use its last columns.
    """

    counts: np.ndarray  # [sequences]: how many blocks each has, with their repeats
    starts: np.ndarray  # [blocks]: the position of the start
    tokens: np.ndarray  # [blocks, 1 + block], before the corruption
    is_kept: np.ndarray  # this and the next have that shape too
    is_missing: np.ndarray

    @property
    def missing(self) -> np.ndarray:
        return self.is_missing.sum(1)

    @property
    def sizes(self) -> np.ndarray:
        return (self.is_kept | self.is_missing).sum(1) - 1

    def select(self, indices: Sequence[int]) -> "NoisyBlocks":
        chosen = list(indices)
        counts = self.counts[chosen]
        blocks = (self.counts.cumsum() - self.counts)[chosen].repeat(counts) + places_within(counts)
        per_block = {name: getattr(self, name)[blocks] for name in ("starts", "tokens", "is_kept", "is_missing")}
        return NoisyBlocks(**vars(super().select(chosen)), counts=counts, **per_block)


def _followed_by_blocks(clean: PinnedSequences, text: np.ndarray, rows: np.ndarray) -> PinnedSequences:
    """Each text as closed rows, and then its blocks. `text` has each block's, and `rows` is as from `_rows`."""
    has_row = rows >= 0
    added = np.bincount(text, has_row.sum(1), len(clean)).astype(np.int64)
    noisy = clean.extended(clean.lengths + added, 0)
    is_clean = places_within(noisy.lengths) < noisy.per_token(clean.lengths)
    noisy.tokens[~is_clean] = rows[has_row]
    noisy.roles[~is_clean] = np.where(has_row.nonzero()[1], FREE, OPEN)
    noisy.roles[is_clean] = CLOSED
    return noisy


class InBlocks(TokenwiseNoise):
    """One pass trains all blocks of a text. Its clean rows also learn the next token."""

    in_blocks = True
    min_t = 0.0
    Whole: ClassVar[type[Diffusion]]

    def __init__(self, config: ProcessConfig) -> None:
        super().__init__(replace(config, name=config.name.removesuffix(_SUFFIX) + _SUFFIX))
        assert config.block
        self.block = config.block
        self.draws = config.block_draws
        self.odds = 1 - (config.lean or 0)  # of writing a missing token next, against the missing one before it
        self.whole: Any = self.Whole(config)  # the same diffusion on whole texts, whose weighting and rates apply

    @property
    def predicts_next(self) -> bool:
        return True  # the clean rows do

    def total_odds(self, missing: np.ndarray) -> np.ndarray:
        """The sum of the odds of so many missing tokens, of which the first has 1."""
        return missing if self.odds == 1 else (1 - self.odds**missing) / (1 - self.odds)

    # Training.

    @abstractmethod
    def _rows(self, tokens: np.ndarray, is_kept: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        """What the network reads in each column of the blocks, or -1 if it has no row."""

    @property
    @abstractmethod
    def _shift(self) -> int:
        """A missing token is predicted this many rows before the last row up to its column."""

    def _padded_lengths(self, lengths: np.ndarray, given: np.ndarray) -> np.ndarray:
        """The lengths with the separators that end each text. At variable length they fill its last block."""
        if not self.scores_ends:
            return lengths
        ended = lengths + 1 + (given - lengths - 1) % self.block * (not self.fixed_length)
        return np.maximum(np.minimum(ended, self.seq_len), lengths)

    def corrupt_tokens(self, clean: PinnedSequences, t: np.ndarray, uniform: np.ndarray) -> NoisyBlocks:
        given = clean.lengths - clean.free_counts
        ends = self._padded_lengths(clean.lengths, given)
        counts = -((given - ends) // self.block) * self.draws
        text = np.arange(len(clean)).repeat(counts)  # this and the next four are [blocks]
        number = places_within(counts)
        block, draw = np.divmod(number, self.draws)
        starts = given[text] - 1 + block * self.block
        sizes = np.minimum(ends[text] - 1 - starts, self.block)

        columns = np.arange(1 + self.block)
        positions = starts[:, None] + columns
        is_text = positions < clean.lengths[text, None]
        tokens = np.where(is_text, clean.tokens[clean.offsets[text, None] + positions * is_text], self.separator)
        # Over uniform t, each block lacks any number of its tokens with the same chance.
        missing = 1 + ((t[text] + block * _GOLDEN + draw / self.draws) % 1 * sizes).astype(np.int64)
        allowed = self.input_lengths(clean.lengths)  # how many of the random numbers each text has
        first_number = (allowed.cumsum() - allowed)[text] + number * self.block
        is_kept = self._kept(sizes, sizes - missing, uniform[first_number[:, None] + columns[:-1]])
        is_missing = ~is_kept & (columns <= sizes[:, None])
        noisy = _followed_by_blocks(clean, text, self._rows(tokens, is_kept, is_missing))
        per_block = {"starts": starts, "tokens": tokens, "is_kept": is_kept, "is_missing": is_missing}
        return NoisyBlocks(clean, noisy, t, counts=counts, **per_block)

    def _kept(self, sizes: np.ndarray, counts: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Chooses the tokens that each block has once it has written so many, in one scan from the left."""
        is_kept = np.ones((len(sizes), 1 + self.block), bool)
        for place in range(self.block):
            chance = self.total_odds(counts) / self.total_odds(np.maximum(sizes - place, 1))
            is_kept[:, 1 + place] = uniform[:, place] < chance
            counts = counts - is_kept[:, 1 + place]
        return is_kept

    def targets(self, batch: NoisyBatch, network: Transformer, device: torch.device) -> Targets:
        """Each target has two weights: the one that training gives it, and the bound's."""
        assert isinstance(batch, NoisyBlocks)
        has_row = self._rows(batch.tokens, batch.is_kept, batch.is_missing) >= 0
        block, column = np.nonzero(batch.is_missing)  # these and what follows are [missing tokens]
        rows = np.flatnonzero(batch.noisy.roles == OPEN)[block] + has_row.cumsum(1)[block, column] - 1 - self._shift
        missing = batch.missing[block]
        size = batch.sizes[block]
        log_chance = places_within(batch.missing) * math.log(self.odds) - np.log(self.total_odds(missing))
        weights = np.stack([missing * self.whole.loss_weight(missing / size), size]) * np.exp(log_chance) / self.draws
        text = np.arange(len(batch.clean)).repeat(batch.counts)[block]
        order, elbo_order = (np.bincount(text, part * log_chance, len(batch.clean)) for part in weights)

        pairs = rows * self.vocab_size + batch.tokens[block, column]
        if torch.is_grad_enabled() and self.config.next_token_weight:  # the bound does without these
            following = NextTokenPrediction(self.config).targets(batch, network, device)
            clean_rows = np.flatnonzero(batch.noisy.roles == CLOSED)[following.rows]
            pairs = np.append(pairs, clean_rows * self.vocab_size + following.tokens)
            weights = np.hstack([weights, np.tile([[self.config.next_token_weight], [0]], len(clean_rows))])
        pairs, target = np.unique(pairs, return_inverse=True)  # equal tokens that one gap lacks are one target
        merged = np.stack([np.bincount(target, part, len(pairs)) for part in weights], 1)
        rows, tokens = np.divmod(pairs, self.vocab_size)
        return Targets(rows, tokens, merged, {"order": order, "elbo_order": elbo_order})

    def micro_batch(self, network: Transformer, batch: NoisyBatch, filler: int, device: torch.device) -> MicroBatch:
        """Each block is a segment, as are a text's clean rows. A block's noise is the share that it lacks."""
        assert isinstance(batch, NoisyBlocks)
        offsets = np.append(batch.noisy.offsets, len(batch.noisy.tokens) + filler)
        roles = np.pad(batch.noisy.roles, (0, filler), constant_values=FREE)
        edges = np.union1d(offsets, np.flatnonzero(roles == OPEN))
        lengths = np.diff(edges)

        def per_segment(values: np.ndarray, others: int) -> np.ndarray:
            result = np.full(len(lengths), others, values.dtype)
            result[roles[edges[:-1]] == OPEN] = values
            return result

        positions = per_segment(batch.starts, 0).repeat(lengths) + places_within(lengths)
        noise = per_segment((batch.missing / batch.sizes).astype(np.float32), 1)
        return replace(
            super().micro_batch(network, batch, filler, device),
            noise=torch.as_tensor(noise).to(device),
            segments=Packing.of(torch.from_numpy(lengths), device),
            positions=torch.as_tensor(positions).to(device),
            lacking=torch.as_tensor(per_segment(batch.missing, UNTOLD).repeat(lengths)).to(device),
            attention=Sight.of(offsets, roles, positions),
        )

    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        weight, elbo_weight = batch.target_weights.unbind(1)
        total, log_p = network.cross_entropy(outputs.hidden, batch.targets, weight)
        nats = log_p.new_zeros(len(batch.packing.lengths)).index_add_(0, batch.target_sequences, -elbo_weight * log_p)
        return Loss(total, nats)

    # Sampling.

    @abstractmethod
    def open_blocks(self, state: SamplerState, sizes: np.ndarray) -> None:
        """Starts an empty block of this size after each sequence. A size of 0 starts none."""

    @abstractmethod
    def places(self, state: SamplerState, is_active: np.ndarray) -> tuple[Rows, Tensor]:
        """The rows that may predict the next token of the active sequences' blocks, and the log of each one's odds."""

    @abstractmethod
    def confidence(self, network: Transformer, state: SamplerState, places: Rows, log_odds: Tensor) -> Tensor:
        """How sure the model is at each place, from 0 to 1."""

    @abstractmethod
    def put(self, state: SamplerState, rows: Rows, tokens: Tensor) -> None:
        """Writes the tokens that these rows predicted."""

    def sampler_settings(self, **options: Any) -> SamplerSettings:
        settings = SamplerSettings(**{"steps": max(SamplerSettings.steps, self.block), **options})
        if settings.left_to_right and not self.config.next_token_weight:
            raise InputError("left-to-right needs a model that was trained with an objective.next_token_weight above 0")
        if (settings.max_tokens or 0) > MAX_SLIDING_TOKENS:
            raise InputError(f"max-tokens must be at most {MAX_SLIDING_TOKENS:,}, not {settings.max_tokens:,}")
        return settings

    def most_new_tokens(self, room: int, settings: SamplerSettings) -> int:
        return settings.max_tokens or room

    def start_sampling(self, state: SamplerState) -> None:
        BlockByBlock(self).start(state)

    def sample_step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        return BlockByBlock(self).step(network, state, next_t)

    def finished(self, state: SamplerState) -> np.ndarray:
        return BlockByBlock(self).finished(state)

    def final_tokens(self, state: SamplerState) -> Tensor:
        return state.packing.position < state.per_token(np.minimum(state.given_lengths, BlockByBlock(self).ends(state)))

    # The cost model.

    @property
    @abstractmethod
    def _block_cost(self) -> tuple[float, float]:
        """The mean number of a whole block's rows, and of those that reach the token head."""

    @property
    def clean_share(self) -> float:
        return 1 / (1 + self.draws * self._block_cost[0] / self.block)

    def input_lengths(self, lengths: np.ndarray) -> np.ndarray:
        return lengths + -(-lengths // self.block) * self.draws * (1 + self.block)

    def cost(self, lengths: np.ndarray, pinned: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        blocks = (self._padded_lengths(lengths, pinned) - pinned) / self.block * self.draws
        rows, head_rows = self._block_cost
        return lengths + blocks * rows, blocks * head_rows + (lengths - pinned) * bool(self.config.next_token_weight)

    def read_share(self, mean_length: float) -> float:
        return 1 / self.clean_share


class InsertionInBlocks(InBlocks):
    """A block's rows are its start and its kept tokens. Each is told how many tokens the block lacks."""

    Whole = DeletionInsertion
    _shift = 0

    def backbone(self) -> BackboneSpec:
        gates = self.config.neighbour_gates is not False
        right_token = bool(self.config.right_token)
        return BackboneSpec(
            extra_logits=1, right_token=right_token, length_input=True, neighbour_gates=gates, in_blocks=True
        )

    def _rows(self, tokens: np.ndarray, is_kept: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        return np.where(is_kept, tokens, -1)

    def loss(self, network: Transformer, outputs: Outputs, batch: MicroBatch) -> Loss:
        """Adds the cost of choosing each gap, less the entropy of the order in which the missing tokens come."""
        assert batch.segments
        total, nats = super().loss(network, outputs, batch)
        logits = self.whole.rate_logits(outputs.logits[:, 0], batch.noise[batch.segments.sequence])
        log_gap = (batch.segments.log_softmax(logits) * (batch.roles != CLOSED)).index_select(0, batch.target_rows)
        weight, elbo_weight = batch.target_weights.unbind(1)
        total = total - (weight * log_gap).sum() + batch.per_sequence["order"].sum()
        nats = nats.index_add(0, batch.target_sequences, -elbo_weight * log_gap.detach())
        return Loss(total, nats + batch.per_sequence["elbo_order"])

    def open_blocks(self, state: SamplerState, sizes: np.ndarray) -> None:
        """An empty block has no row but its start."""

    def places(self, state: SamplerState, is_active: np.ndarray) -> tuple[Rows, Tensor]:
        kept = state.lengths - state.given_lengths
        gaps = state.rows_from(state.given_lengths - 1, (1 + kept) * is_active)
        noise = (state.pending / np.maximum(state.pending + kept, 1)).repeat(gaps.counts)
        logits = self.whole.rate_logits(state.logits[gaps.indices, 0], state.upload(noise.astype(np.float32)))
        return gaps, logits.double()

    def confidence(self, network: Transformer, state: SamplerState, places: Rows, log_odds: Tensor) -> Tensor:
        """How many tokens each gap lacks, up to 1. Under a lean, that follows from its chance and the earlier gaps'."""
        sequence = state.packing.sequence[places.indices]
        chance = log_softmax_within(log_odds, sequence, len(state)).exp()
        missing = state.upload(state.pending)[sequence]
        if self.odds == 1:
            return (chance * missing).clamp(max=1)
        up_to = chance.cumsum(0) - state.upload((places.counts > 0).cumsum() - 1)[sequence]
        unused = 1 - torch.stack([up_to - chance, up_to]) * (1 - self.odds ** missing.double())
        before, after = (unused.clamp(min=1e-300).log() / math.log(self.odds)).minimum(missing)
        return (after - before).clamp(0, 1)

    def put(self, state: SamplerState, rows: Rows, tokens: Tensor) -> None:
        state.insert(rows, tokens)

    @property
    def _block_cost(self) -> tuple[float, float]:
        # A gap has a target if a missing token follows a kept one, or the start.
        sizes = np.full(64 * self.block, self.block)
        uniform = np.random.default_rng(0).random((len(sizes), self.block))
        is_kept = self._kept(sizes, np.arange(len(sizes)) % self.block, uniform)
        return (1 + self.block) / 2, float((is_kept[:, :-1] & ~is_kept[:, 1:]).sum(1).mean())


class MaskingInBlocks(InBlocks):
    """A block's rows are its start, and each of its tokens or a mask in its place."""

    Whole = MaskedDiffusion

    def backbone(self) -> BackboneSpec:
        return BackboneSpec(extra_ids=1, in_blocks=True)

    @property
    def _shift(self) -> int:
        return self.whole.shift

    def _rows(self, tokens: np.ndarray, is_kept: np.ndarray, is_missing: np.ndarray) -> np.ndarray:
        return np.select([is_kept, is_missing], [tokens, self.whole.mask], -1)

    def open_blocks(self, state: SamplerState, sizes: np.ndarray) -> None:
        state.extend(state.lengths + sizes, self.whole.mask)

    def places(self, state: SamplerState, is_active: np.ndarray) -> tuple[Rows, Tensor]:
        masks = state.find(state.tokens == self.whole.mask, state.pending * is_active)
        log_odds = places_within(masks.counts) * math.log(self.odds)
        return Rows(masks.indices - self._shift, masks.counts), state.upload(log_odds)

    def confidence(self, network: Transformer, state: SamplerState, places: Rows, log_odds: Tensor) -> Tensor:
        """The probability of the token that each place would get."""
        return state.log_probs(network, places, state.draw_tokens(network, places)).double().exp()

    def put(self, state: SamplerState, rows: Rows, tokens: Tensor) -> None:
        state.write(Rows(rows.indices + self._shift, rows.counts), tokens)

    @property
    def _block_cost(self) -> tuple[float, float]:
        return 1 + self.block, (1 + self.block) / 2


def _within_top_p(state: SamplerState, places: Rows, log_odds: Tensor) -> Tensor:
    """Rules out each block's unlikeliest places. Such a gap is usually whole, and any token would spoil it."""
    top_p = np.array([settings.top_p for settings in state.settings])
    if top_p.min() == 1:
        return log_odds
    sequence = state.packing.sequence[places.indices]
    chance = log_softmax_within(log_odds, sequence, len(state)).exp()
    table = chance.new_zeros(len(state), int(places.counts.max()))
    rivals = table.index_put((sequence, state.upload(places_within(places.counts))), chance)[sequence]
    likelier = (rivals * (rivals > chance[:, None])).sum(1)
    return log_odds.masked_fill(likelier >= state.upload(np.where(top_p < 1, top_p, np.inf))[sequence], -torch.inf)


class BlockByBlock(Sampler):
    """Runs only the open block, behind a key-value cache. A finished block is pinned, and joins the next call.

    A cap cuts a text only after its block is whole, so that it changes no token. `max_lengths` leaves room for that.
    """

    def start(self, state: SamplerState) -> None:
        state.max_lengths = state.max_lengths + self.objective.block

    def ends(self, state: SamplerState) -> np.ndarray:
        """The length at which each text is cut."""
        return state.max_lengths - self.objective.block

    def finished(self, state: SamplerState) -> np.ndarray:
        return state.given_lengths >= self.ends(state)

    def step(self, network: Transformer, state: SamplerState, next_t: np.ndarray) -> np.ndarray:
        is_active = ~self.finished(state)
        is_causal = np.array([settings.left_to_right for settings in state.settings])
        in_block = is_active & ~is_causal
        if (is_between_blocks := is_active & (state.pending == 0)).any():
            self._open_blocks(state, is_between_blocks, in_block)
        lacking = torch.where(state.roles == CLOSED, UNTOLD, state.per_token(state.pending))
        state.run_new_rows(network, state.given_lengths - in_block, lacking)
        if in_block.any():
            rows = self._choose(network, state, in_block)
            self.objective.put(state, rows, state.draw_tokens(network, rows))
            state.pending = state.pending - rows.counts
        if (is_active & is_causal).any():
            last = state.rows_from(state.lengths - 1, (is_active & is_causal).astype(np.int64))
            state.insert(last, state.draw_tokens(network, last))
        if (is_whole := is_active & (state.pending == 0)).any():
            self._close_blocks(state, is_whole)
        return next_t

    def _open_blocks(self, state: SamplerState, chosen: np.ndarray, in_block: np.ndarray) -> None:
        """A full window first keeps its later half. That is read again from the start, as any text in training was."""
        window = self.objective.seq_len
        if (is_full := chosen & (state.lengths >= window)).any():
            half = window // 2
            state.forget(is_full * (half // self.objective.block * self.objective.block or half))
        sizes = np.minimum(self.objective.block, window - state.lengths) * (chosen & in_block)
        is_start = state.packing.position == state.per_token(np.where(sizes, state.lengths - 1, -1))
        state.roles = state.roles.masked_fill(state.per_token(chosen), CLOSED)
        state.roles.masked_fill_(is_start, OPEN)
        state.pending = state.pending + sizes
        self.objective.open_blocks(state, sizes)

    def _choose(self, network: Transformer, state: SamplerState, is_active: np.ndarray) -> Rows:
        """One row of each block by its odds, which is exact, and then any others that the settings ask for."""
        places, log_odds = self.objective.places(state, is_active)
        noise = gumbel_noise(state, state.uniform("gap"))[places.indices]
        drawn, first = state.best_of_each(places, _within_top_p(state, places, log_odds) + noise)
        counts = np.array([-(-self.objective.block // settings.steps) for settings in state.settings])
        needed = np.array([settings.confidence or np.inf for settings in state.settings])
        if counts.max() == 1 and needed.min() > 1:
            return drawn
        confidence = self.objective.confidence(network, state, places, log_odds).index_fill(0, first, torch.inf)
        is_sure = confidence >= state.upload(needed.repeat(places.counts))
        sequence = state.packing.sequence[places.indices]
        (sure,) = state.read(sequence.new_zeros(len(state)).index_add_(0, sequence, is_sure.long()))
        return state.best_of_each(places, confidence, np.minimum(np.maximum(counts, sure), state.pending))[0]

    def _close_blocks(self, state: SamplerState, chosen: np.ndarray) -> None:
        """Makes whole blocks final. At variable length, a text ends before its first separator or stop token."""
        if not self.objective.fixed_length:
            rows = state.rows_from(state.given_lengths, (state.lengths - state.given_lengths) * chosen)
            blocks = np.split(state.read(state.tokens[rows.indices])[0], rows.counts.cumsum())
            for index in np.flatnonzero(chosen):
                stops = (self.objective.separator, *state.settings[index].stop_tokens)
                if len(places := np.flatnonzero(np.isin(blocks[index], stops))):
                    end = state.given_lengths[index] + places[0]
                    state.max_lengths[index] = min(state.max_lengths[index], end + self.objective.block)
        state.given_lengths = np.where(chosen, state.lengths, state.given_lengths)
