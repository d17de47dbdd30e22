"""The state of the samples that are under way.

Every field is per token or per sequence, so sequences can join and leave a batch at any step.
The host waits for the device only in `read`. A built-in sampler calls that once a step, or up to three
times if blanks have limits.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .batch import (
    CLOSED,
    FREE,
    OPEN,
    UNTOLD,
    Attend,
    AttentionPattern,
    Blanks,
    ModelInput,
    Packing,
    PinnedSequences,
    places_within,
    upload,
)
from .config import LENGTH_BUCKETS, InputError, SamplerSettings
from .model import Outputs, Transformer, chunk_rows
from .randomness import biased, draw_tokens, hashed_uniform, repeats_or_others, split_key

_CACHE_GROWTH = 64  # a new key-value cache has room for at least this many more tokens


class Rows(NamedTuple):
    """Some rows of a state. Their counts are on the host, so using them does not wait for the device."""

    indices: Tensor  # [rows], rising, on the device
    counts: np.ndarray  # [sequences]: how many of the rows each sequence has


class KvCache:
    """The keys and values of a batch's causal rows."""

    def __init__(self, network: Transformer, sequences: int, capacity: int) -> None:
        model = network.architecture
        shape = model.layers, 2, sequences, model.query_groups, capacity, model.head_size
        self.stored = network.token_head.weight.new_zeros(shape)
        self.capacity = capacity
        self.lengths = np.zeros(sequences, np.int64)  # the places after these hold rows that will change
        self.slots = [(self, index) for index in range(sequences)]

    @staticmethod
    def holding(network: Transformer, slots: list["tuple[KvCache, int] | None"], length: int) -> "KvCache":
        """A cache of just these slots, with room for that length. It is copied only if the batch or room changes."""
        if slots[0] and slots[0][0].slots == slots and length <= slots[0][0].capacity:
            return slots[0][0]
        capacity = min(length + max(_CACHE_GROWTH, length // 4), network.architecture.seq_len)
        cache = KvCache(network, len(slots), capacity)
        for index, slot in enumerate(slots):
            if slot:
                old = slot[0].stored[:, :, slot[1], :, :capacity]
                cache.stored[:, :, index, :, : old.shape[3]] = old
                cache.lengths[index] = slot[0].lengths[slot[1]]
        return cache


@dataclass
class CachedAttention(AttentionPattern):
    """Attention that stores each token's key and value in a cache."""

    cache: KvCache
    slots: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    # If set, the pack has a few new tokens for each slot. This is how many stored ones each sees: [slots, new tokens].
    # Otherwise the pack holds the starts of sequences, and is causal.
    seen: np.ndarray | None = None
    is_compilable = False

    def for_layers(self, network: Transformer, packing: Packing) -> Iterator[Attend]:
        if self.seen is None:
            within = network.kernels.packed_attention(packing, network.max_seqlen, causal=True)
        else:
            sharing = network.architecture.heads // network.architecture.query_groups
            seen = upload(self.seen.repeat(sharing, 1), self.slots.device)[:, None, :, None]
            is_seen = torch.arange(self.seen.max(), device=seen.device) < seen

        def attend(stored: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            stored[0, self.slots, :, self.positions] = key
            stored[1, self.slots, :, self.positions] = value
            if self.seen is None:
                return within(query, key, value)
            keys, values = stored[:, :, :, : is_seen.shape[3]]  # each [slots, groups, longest, head size]
            # A group's query heads stand where further tokens would, so that no key is repeated.
            queries = query.new_zeros(*keys.shape[:2], self.seen.shape[1], sharing, query.shape[2])
            queries[self.slots, :, packing.position] = query.unflatten(1, (-1, sharing))
            output = network.kernels.sdpa(queries.flatten(2, 3), keys, values, is_seen)
            return output.unflatten(2, (-1, sharing))[self.slots, :, packing.position].flatten(1, 2)

        return (partial(attend, stored) for stored in self.cache.stored)


_PER_TOKEN = ("tokens", "roles", "written_at", "hidden", "logits")
_PER_SEQUENCE = (
    *("ids", "lengths", "max_lengths", "t", "step", "seed", "settings", "cache"),
    *("is_stale", "network_calls", "carry", "is_planned", "is_squeezed"),
    *("given_lengths", "is_draft", "failed_drafts", "pending", "past"),
)


@dataclass
class SamplerState:
    """Packed sequences. Change their tokens only with `write`, `insert` and `extend`, which update the other fields."""

    # On the device, with a row for each token.
    tokens: Tensor
    roles: Tensor
    written_at: Tensor  # the step that wrote the token, or 0 if it was given
    hidden: Tensor  # the network's latest outputs
    logits: Tensor
    is_finite: Tensor  # a scalar: whether all outputs so far were finite. `read` raises if not
    # On the host, with an entry for each sequence.
    ids: np.ndarray
    lengths: np.ndarray
    max_lengths: np.ndarray
    t: np.ndarray
    step: np.ndarray  # the step under way, counted from 1
    seed: np.ndarray
    settings: np.ndarray  # of SamplerSettings
    cache: np.ndarray  # of any objects, at first None; for the sampler's own use
    is_stale: np.ndarray  # whether the tokens have changed since the network last read them
    network_calls: np.ndarray  # made for the batch while this sequence was in it
    carry: np.ndarray  # at temperature 0: the probability that earlier steps have built up and not acted on
    is_planned: np.ndarray  # whether it is a draft or knows every blank's length, so that no cap cuts the text
    is_squeezed: np.ndarray  # whether its rates were last scaled down, to fit its room
    given_lengths: np.ndarray  # how many tokens are pinned. Finished blocks are
    is_draft: np.ndarray  # it has room for one token more than its cap, and starts again if it would need that
    failed_drafts: np.ndarray
    pending: np.ndarray  # how many tokens its open block lacks
    past: np.ndarray  # None, or the tokens after the first that have left its window, and their steps: [2, tokens]
    blanks: Blanks

    @staticmethod
    def of(
        network: Transformer,
        ids: Sequence[int],
        given: PinnedSequences,
        max_lengths: np.ndarray,
        settings: SamplerSettings,
        seeds: Sequence[int],
        blanks: Blanks | None = None,
    ) -> "SamplerState":
        weight = network.token_head.weight
        spec = network.architecture.spec
        count = len(given)
        tokens = upload(given.tokens.copy(), weight.device)
        return SamplerState(
            tokens=tokens,
            roles=upload(given.roles.copy(), weight.device),
            written_at=torch.zeros_like(tokens),
            hidden=weight.new_zeros(len(tokens), weight.shape[1] + network.architecture.gate_columns),
            logits=weight.new_zeros(len(tokens), spec.extra_logits + spec.told_lengths * LENGTH_BUCKETS).float(),
            is_finite=tokens.new_ones((), dtype=torch.bool),
            ids=np.array(ids, np.int64),
            lengths=given.lengths,
            max_lengths=np.array(max_lengths),
            t=np.ones(count),
            step=np.ones(count, np.int64),
            seed=np.array(seeds, np.int64),
            settings=np.full(count, settings, object),
            cache=np.full(count, None, object),
            is_stale=np.ones(count, bool),
            network_calls=np.zeros(count, np.int64),
            carry=np.zeros(count),
            is_planned=np.zeros(count, bool),
            is_squeezed=np.zeros(count, bool),
            given_lengths=given.lengths,
            is_draft=np.zeros(count, bool),
            failed_drafts=np.zeros(count, np.int64),
            pending=np.zeros(count, np.int64),
            past=np.full(count, None, object),
            blanks=blanks or Blanks.of(given),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, chosen: np.ndarray) -> "SamplerState":
        """The sequences for which `chosen` is true."""
        rows = self._rows_of(chosen)
        per_token = {name: getattr(self, name)[rows] for name in _PER_TOKEN}
        per_sequence = {name: getattr(self, name)[chosen] for name in _PER_SEQUENCE}
        return SamplerState(**per_token, **per_sequence, is_finite=self.is_finite, blanks=self.blanks.select(chosen))

    def joined(self, other: "SamplerState") -> "SamplerState":
        per_token = {name: torch.cat([getattr(self, name), getattr(other, name)]) for name in _PER_TOKEN}
        per_sequence = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in _PER_SEQUENCE}
        others = {"is_finite": self.is_finite & other.is_finite, "blanks": self.blanks.joined(other.blanks)}
        return SamplerState(**per_token, **per_sequence, **others)  # type: ignore[arg-type]

    def restarted(self) -> "SamplerState":
        """These drafts as they were before their first step, with new random numbers."""
        rows = self.find(self.roles != FREE, self.given_lengths).indices
        return replace(
            self,
            **{name: getattr(self, name)[rows] for name in _PER_TOKEN},
            lengths=self.given_lengths,
            max_lengths=self.max_lengths - 1,
            t=np.ones(len(self)),
            step=np.ones(len(self), np.int64),
            seed=self._keys("next draft").numpy(),
            cache=np.full(len(self), None, object),
            carry=np.zeros(len(self)),
            failed_drafts=self.failed_drafts + 1,
        )

    @cached_property
    def packing(self) -> Packing:
        return Packing.of(torch.from_numpy(self.lengths), self.tokens.device)

    @property
    def room(self) -> np.ndarray:
        """How many more tokens each sequence may take."""
        return self.max_lengths - self.lengths

    @property
    def is_greedy(self) -> np.ndarray:
        """Which sequences have a temperature of 0."""
        return np.array([settings.temperature == 0 for settings in self.settings], bool)

    @property
    def blank(self) -> Tensor:
        """The blank that each token's gap is in: [tokens]. A closed gap gets the index after the last blank."""
        return torch.where(self.roles == CLOSED, len(self.blanks.least), (self.roles == OPEN).cumsum(0) - 1)

    @property
    def lacking(self) -> Tensor:
        """How many tokens each token's blank lacks, or `UNTOLD` if that is not known: [tokens]."""
        return self.upload(np.append(np.where(self.blanks.is_exact, self.blanks.least, UNTOLD), UNTOLD))[self.blank]

    def by_settings(self) -> dict[SamplerSettings, list[int]]:
        """The indices of the sequences that share each of the batch's settings."""
        groups = defaultdict(list)
        for index, settings in enumerate(self.settings):
            groups[settings].append(index)
        return groups

    # Between the host and the device.

    def upload(self, values: np.ndarray) -> Tensor:
        return upload(values, self.tokens.device)

    def per_token(self, values: np.ndarray) -> Tensor:
        """Repeats each sequence's value over its tokens: [sequences] on the host to [tokens] on the device."""
        return self.upload(values)[self.packing.sequence]

    def read(self, *vectors: Tensor) -> list[np.ndarray]:
        """Brings vectors to the host with one wait for the device. Floats become float64, and others int64."""
        values = torch.cat([vector.double() for vector in (self.is_finite[None], *vectors)]).cpu().numpy()
        if not values[0]:
            raise InputError("the model's outputs are not finite, so it cannot be sampled: its weights have diverged")
        parts = np.split(values[1:], np.cumsum([len(vector) for vector in vectors[:-1]], dtype=np.int64))
        return [
            part if vector.is_floating_point() else part.astype(np.int64)
            for vector, part in zip(vectors, parts, strict=True)
        ]

    def find(self, mask: Tensor, counts: np.ndarray | None = None) -> Rows:
        """The rows at which `mask` [tokens] is true. This waits for the device, unless it is given their counts."""
        if counts is None:
            (counts,) = self.read(self.packing.sum(mask.long()))
        return Rows(torch.nonzero_static(mask, size=int(counts.sum())).squeeze(1), counts)

    def rows_from(self, firsts: np.ndarray, counts: np.ndarray) -> Rows:
        """So many rows of each sequence, from these positions on."""
        starts = self.lengths.cumsum() - self.lengths + firsts
        return Rows(self.upload(starts.repeat(counts) + places_within(counts)), counts)

    def _rows_of(self, chosen: np.ndarray) -> Tensor:
        """The indices of all rows of the chosen sequences."""
        return self.find(self.per_token(chosen), self.lengths * chosen).indices

    def _indices(self, rows: Tensor | Rows) -> Tensor:
        """Rows may be given as indices, as a mask over all tokens, or with their counts."""
        if isinstance(rows, Rows):
            return rows.indices
        return self.find(rows).indices if rows.dtype == torch.bool else rows

    def _counts(self, rows: Tensor | Rows) -> np.ndarray:
        if isinstance(rows, Rows):
            return rows.counts
        sequence = self.packing.sequence[rows]
        return self.read(sequence.new_zeros(len(self)).index_add_(0, sequence, torch.ones_like(sequence)))[0]

    def best_of_each(self, rows: Rows, scores: Tensor, limits: np.ndarray | int = 1) -> tuple[Rows, Tensor]:
        """The rows with the highest scores, up to each sequence's limit, and their places in `rows`."""
        counts = np.minimum(rows.counts, limits)
        order = scores.argsort(descending=True, stable=True)
        by_sequence = order[self.packing.sequence[rows.indices[order]].argsort(stable=True)]
        # Take each sequence's first few. The rows that earlier sequences leave out shift their places.
        left_out = rows.counts - counts
        firsts = np.arange(counts.sum()) + np.repeat(left_out.cumsum() - left_out, counts)
        places = by_sequence[self.upload(firsts)].sort().values
        return Rows(rows.indices[places], counts), places

    # Running the network.

    def run_network(self, network: Transformer, noise: np.ndarray, needed: np.ndarray | bool = True) -> Outputs:
        """Updates the outputs of the needed sequences. Without a time input, only those that changed are run."""
        chosen = (self.is_stale | network.architecture.spec.time_input) & needed
        if chosen.any():
            rows = slice(None) if chosen.all() else self._rows_of(chosen)
            level = self.upload(noise[chosen].astype(np.float32))
            lacking = self.lacking[rows] if network.architecture.spec.told_lengths else None
            self._run(network, rows, self._packing_of(chosen), level, lacking=lacking)
            self.is_stale &= ~chosen
        return Outputs(self.hidden, self.logits)

    def run_last_tokens(self, network: Transformer) -> Tensor:
        """Runs each sequence's last token on a causal network with no time input, and returns those rows.

        Keys and values are kept in `cache`. Between two calls a sequence may gain one token at its end, and no more.
        """
        self.run_new_rows(network, self.lengths)
        return self.packing.cu_seqlens[1:].long() - 1

    def run_new_rows(self, network: Transformer, causal_lengths: np.ndarray, lacking: Tensor | None = None) -> Outputs:
        """Runs the rows whose keys and values `cache` lacks. Those after the causal ones see their whole sequence."""
        prefixes = causal_lengths * [not slot for slot in self.cache]
        cache = KvCache.holding(network, list(self.cache), int(self.lengths.max()))
        self.cache = np.fromiter(cache.slots, object)
        if prefixes.any():  # by themselves, so that no other sequence is padded to a long prompt
            self._run_cached(network, cache, prefixes, None, lacking)
            cache.lengths = cache.lengths + prefixes
        if (counts := self.lengths - cache.lengths).any():
            ends = cache.lengths[:, None] + np.arange(counts.max()) + 1
            seen = np.where(ends <= causal_lengths[:, None], ends, self.lengths[:, None])
            self._run_cached(network, cache, counts, seen, lacking)
        cache.lengths = causal_lengths
        return Outputs(self.hidden, self.logits)

    def _run_cached(
        self, network: Transformer, cache: KvCache, counts: np.ndarray, seen: np.ndarray | None, lacking: Tensor | None
    ) -> None:
        """Runs so many of each sequence's rows, from the first that is not in the cache."""
        rows = self.rows_from(cache.lengths, counts).indices
        positions = self.packing.position[rows]
        attention = CachedAttention(cache, self.packing.sequence[rows], positions, seen)
        packing = Packing.of(torch.from_numpy(counts[counts > 0]), rows.device)
        more = {"attention": attention, "positions": positions, "lacking": None if lacking is None else lacking[rows]}
        self._run(network, rows, packing, self.logits.new_empty(0), **more)

    def _packing_of(self, chosen: np.ndarray) -> Packing:
        return self.packing if chosen.all() else Packing.of(torch.from_numpy(self.lengths[chosen]), self.tokens.device)

    def _run(self, network: Transformer, rows: Tensor | slice, packing: Packing, noise: Tensor, **more: Any) -> None:
        hidden, logits = network(ModelInput(self.tokens[rows], self.roles[rows], packing, noise, **more))
        self.is_finite = self.is_finite & hidden.sum(-1).isfinite().all() & logits.isfinite().all()
        # A token may be drawn before the next `read`, and a NaN would send that search out of bounds.
        self.hidden[rows] = hidden.to(self.hidden.dtype).nan_to_num(0, 0, 0)
        self.logits[rows] = logits.to(self.logits.dtype).nan_to_num(0, 0, 0)
        self.network_calls += 1

    # Drawing.

    def uniform(self, purpose: str) -> Tensor:
        """A float64 in [0, 1) for each token, decided by its sequence's seed and step, its position and `purpose`."""
        return hashed_uniform(self.per_token(self._keys(purpose).numpy()), self.packing.position)

    def sequence_uniform(self, purpose: str) -> np.ndarray:
        """As `uniform`, for each sequence and on the host."""
        return hashed_uniform(self._keys(purpose), torch.tensor(0)).numpy()

    def _keys(self, purpose: str) -> Tensor:
        return split_key(torch.from_numpy(self.seed), torch.from_numpy(self.step << 32 | zlib.crc32(purpose.encode())))

    def draw_tokens(self, network: Transformer, rows: Tensor | Rows) -> Tensor:
        """Draws a token from the latest outputs at each of these rows, under its sequence's settings."""
        indices = self._indices(rows)
        uniform = self.uniform("token")[indices]
        tokens = torch.empty_like(indices)
        for settings, places in self._split_by_settings(rows, indices):
            for chunk in places.split(chunk_rows(network.token_head.weight)) if len(places) else ():
                log_probs = network.token_log_probs(self.hidden[indices[chunk]])
                if settings.processors:
                    log_probs = self._processed(log_probs, indices[chunk], settings, network.architecture.vocab_size)
                elif settings.biases:
                    log_probs = biased(log_probs, settings.biases)
                if settings.natural_repeats:
                    is_repeat = self._tokens_present(indices[chunk], log_probs.shape[1])
                    log_probs = repeats_or_others(log_probs, is_repeat, self.uniform("repeat")[indices[chunk]])
                tokens[chunk] = draw_tokens(log_probs, settings, uniform[chunk])
        return tokens

    def _processed(self, log_probs: Tensor, rows: Tensor, settings: SamplerSettings, vocab_size: int) -> Tensor:
        """Calls the logits processors on each row, with the tokens up to it. Biases come last, so that bans hold."""
        ends, positions = self.read(rows + 1, self.packing.position[rows])
        for index, (end, position) in enumerate(zip(ends.tolist(), positions.tolist(), strict=True)):
            scores = log_probs[index, None, :vocab_size]
            for processor in settings.processors:
                scores = processor(self.tokens[None, end - 1 - position : end].clone(), scores)
                if not isinstance(scores, Tensor) or scores.shape != (1, vocab_size):
                    raise InputError(f"a logits_processor must return scores of the shape [1, {vocab_size}]")
            log_probs[index, :vocab_size] = scores[0]
        log_probs = biased(log_probs, settings.biases) if settings.biases else log_probs.log_softmax(-1)
        if log_probs.isnan().any():
            raise InputError("a logits_processor left no token to draw, or gave a score that is NaN or +inf")
        return log_probs

    def log_probs(self, network: Transformer, rows: Tensor | Rows, tokens: Tensor) -> Tensor:
        """The log-probability of each token at its row, by the latest outputs and at a temperature of 1: [rows]."""
        size = chunk_rows(network.token_head.weight)
        chunks = zip(self._indices(rows).split(size), tokens[:, None].split(size), strict=True)
        return torch.cat([network.token_log_probs(self.hidden[part]).gather(1, ids)[:, 0] for part, ids in chunks])

    def _split_by_settings(self, rows: Tensor | Rows, indices: Tensor) -> Iterable[tuple[SamplerSettings, Tensor]]:
        """Each of the batch's settings, and the places in `indices` of the rows that are drawn under it."""
        groups = self.by_settings()
        if len(groups) == 1:
            return [(self.settings[0], torch.arange(len(indices), device=indices.device))]
        group_of = np.empty(len(self), np.int64)
        for number, members in enumerate(groups.values()):
            group_of[members] = number
        counts = self._counts(rows)
        sizes = [int(counts[members].sum()) for members in groups.values()]
        return zip(groups, self.per_token(group_of)[indices].argsort(stable=True).split(sizes), strict=True)

    def _tokens_present(self, rows: Tensor, ids: int) -> Tensor:
        """Whether each row's sequence contains each id: [rows, ids]."""
        # Each sequence fills the table's line for one of its rows. A spare line and column take the rest.
        sequence = self.packing.sequence
        line = rows.new_full((len(self),), len(rows))
        line[sequence[rows]] = torch.arange(len(rows), device=rows.device)
        table = rows.new_zeros(len(rows) + 1, ids + 1, dtype=torch.bool)
        table.view(-1).index_fill_(0, line[sequence] * (ids + 1) + self.tokens.clamp(max=ids), True)
        return table[line[sequence[rows]], :ids]

    # Changing tokens.

    def write(self, rows: Tensor | Rows, tokens: Tensor | int) -> None:
        """Replaces the tokens at these rows."""
        if not isinstance(rows, Rows) and (self.roles[rows] != FREE).any():
            raise InputError("a step can write only over free tokens, and not over given ones")
        self.is_stale |= self._counts(rows) > 0
        self._set(self._indices(rows), tokens)

    def insert(
        self, gaps: Tensor | Rows, tokens: Tensor, priority: Tensor | None = None, limits: np.ndarray | None = None
    ) -> None:
        """Puts a free token after each of these rows.

        A sequence takes no more tokens than its `room`, or than its entry in `limits`. A blank takes no more than its
        length allows. Each then takes those with the highest `priority`, or a random subset if there is none.
        """
        if not isinstance(gaps, Rows):
            indices, order = self._indices(gaps).sort()
            if (self.roles[indices] == CLOSED).any() or (indices.diff() == 0).any():
                raise InputError("a step can insert only into open gaps, and only one token into each")
            gaps = Rows(indices, self._counts(indices))
            tokens = tokens[order]
            priority = None if priority is None else priority[order]
        most = self.room if limits is None else np.clip(limits, 0, self.room).astype(np.int64)
        if (gaps.counts > most).any():
            priority = self.uniform("room")[gaps.indices] if priority is None else priority
            gaps, places = self.best_of_each(gaps, priority, most)
            tokens = tokens[places]
            priority = priority[places]
        if gaps.counts[self.blanks.any(self.blanks.is_limited)].any():
            gaps, places = self._admit(gaps, self.uniform("room")[gaps.indices] if priority is None else priority)
            tokens = tokens[places]
        if count := len(gaps.indices):
            self._grow(torch.zeros_like(self.tokens).index_fill_(0, gaps.indices, 1), gaps.counts)
            self._set_free(gaps.indices + torch.arange(1, count + 1, device=tokens.device), tokens)

    def _admit(self, gaps: Rows, priority: Tensor) -> tuple[Rows, Tensor]:
        """Counts new tokens against their blanks' limits. Returns the gaps that fit, and their places in `gaps`."""
        blank, order = self.read(self.blank[gaps.indices], priority.double())
        fits = self.blanks.admitted(blank, order, self.room)
        taken = np.bincount(blank[fits], minlength=len(self.blanks.least))
        self.blanks = self.blanks.after(taken)
        places = self.upload(np.flatnonzero(fits))
        return Rows(gaps.indices[places], self.blanks.sum(taken)), places

    def fill_blanks(self, token: int) -> None:
        """Puts as many free copies of `token` into each empty blank as it needs."""
        needed = self.blanks.least
        owed = self.blanks.owed
        copies = self.upload(np.append(needed, 0))[self.blank]
        starts = torch.arange(len(copies), device=copies.device) + copies.cumsum(0) - copies
        self._grow(copies, owed)
        self._set_free(self.find(torch.ones_like(self.tokens).index_fill_(0, starts, 0) > 0, owed).indices, token)
        self.blanks = self.blanks.after(needed)

    def extend(self, lengths: np.ndarray, token: int) -> None:
        """Appends free copies of `token` to each sequence, up to these lengths."""
        before = self.lengths
        added = lengths - before
        self._grow(self.per_token(added) * (self.packing.position == self.per_token(before - 1)), added)
        self._set_free(self.find(self.packing.position >= self.per_token(before), added).indices, token)

    def forget(self, counts: np.ndarray) -> None:
        """Moves so many pinned tokens, after each sequence's first, out of the network's sight and into `past`."""
        rows = self.rows_from(np.ones_like(counts), counts).indices
        parts = np.split(np.stack(self.read(self.tokens[rows], self.written_at[rows])), counts.cumsum(), 1)
        for index in np.flatnonzero(counts):
            earlier = self.past[index]
            self.past[index] = parts[index] if earlier is None else np.concatenate([earlier, parts[index]], 1)
            self.cache[index] = None
        self.max_lengths = self.max_lengths - counts
        self.given_lengths = self.given_lengths - counts
        self._grow(torch.zeros_like(self.tokens).index_fill_(0, rows, -1), -counts)

    def _grow(self, copies: Tensor, added: np.ndarray) -> None:
        """Follows each row with that many copies of itself. A count of -1 drops the row."""
        self.lengths = self.lengths + added
        source = torch.repeat_interleave(1 + copies, output_size=int(self.lengths.sum()))
        for name in _PER_TOKEN:
            setattr(self, name, getattr(self, name)[source])
        vars(self).pop("packing", None)
        self.is_stale |= added > 0

    def _set_free(self, rows: Tensor, tokens: Tensor | int) -> None:
        self._set(rows, tokens)
        self.roles.index_fill_(0, rows, FREE)

    def _set(self, rows: Tensor, tokens: Tensor | int) -> None:
        if isinstance(tokens, Tensor):
            self.tokens[rows] = tokens
        else:
            self.tokens.index_fill_(0, rows, tokens)  # an assignment would copy the number to the device, and wait
        self.written_at[rows] = self.per_token(self.step)[rows]
