"""The samples that are under way. All state is per token or per sequence, so sequences can join and leave a batch.

The host waits for the device only in `read`. A step calls it once, to learn how many rows of each sequence it changes.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from did_megatron.errors import InputError
from did_megatron.model.kv_cache import KvCache
from did_megatron.model.roles import FREE
from did_megatron.model.transformer import Outputs, Transformer
from did_megatron.objectives.decoding import SamplerSettings, draw_tokens, repeats_or_others
from did_megatron.objectives.pinning import PinnedSequences
from did_megatron.ops.hashed_random import hashed_uniform, split_key
from did_megatron.ops.head import chunk_rows, token_log_probs
from did_megatron.ops.packing import Packing
from did_megatron.ops.transfers import upload

_PER_TOKEN = ("tokens", "roles", "written_at", "hidden", "logits")
_PER_SEQUENCE = (
    *("ids", "lengths", "max_lengths", "pinned_counts", "t", "step", "seed", "settings", "cache", "stale"),
    *("network_calls", "owed"),
)


class Rows(NamedTuple):
    """Some rows of a state. With their counts known, nothing that is done to them waits for the device."""

    indices: Tensor  # [rows], rising, on the device
    counts: np.ndarray  # [sequences]: how many of them each sequence has


@dataclass
class SamplerState:
    """Packed sequences. Change their tokens through `write`, `insert` and `extend`, which keep the rest in step."""

    # On the device, with a row for each token.
    tokens: Tensor
    roles: Tensor
    written_at: Tensor  # the step that wrote it, or 0 if it was given
    hidden: Tensor  # the network's latest outputs
    logits: Tensor
    is_finite: Tensor  # a scalar: whether all outputs so far were. `read` raises if not
    # On the host, with an entry for each sequence.
    ids: np.ndarray
    lengths: np.ndarray
    max_lengths: np.ndarray
    pinned_counts: np.ndarray
    t: np.ndarray
    step: np.ndarray  # the one under way, counted from 1
    seed: np.ndarray
    settings: np.ndarray  # of SamplerSettings
    cache: np.ndarray  # of any objects, at first None: the objective's own, such as keys and values
    stale: np.ndarray  # whether its tokens have changed since the network ran on it
    network_calls: np.ndarray  # made for its batch while it was there
    owed: np.ndarray  # at temperature 0: the chances that have added up, and that no step has acted on yet

    @staticmethod
    def of(
        network: Transformer,
        ids: Sequence[int],
        given: PinnedSequences,
        max_lengths: np.ndarray,
        settings: SamplerSettings,
        seeds: Sequence[int],
    ) -> "SamplerState":
        weight, count = network.token_head.weight, len(given)
        tokens, roles = (upload(array.copy(), weight.device) for array in (given.tokens, given.roles))
        return SamplerState(
            tokens=tokens,
            roles=roles,
            written_at=torch.zeros_like(tokens),
            hidden=weight.new_zeros(len(tokens), weight.shape[1]),
            logits=weight.new_zeros(len(tokens), network.architecture.spec.extra_logits, dtype=torch.float32),
            is_finite=tokens.new_ones((), dtype=torch.bool),
            ids=np.array(ids, np.int64),
            lengths=given.lengths,
            max_lengths=np.array(max_lengths),
            pinned_counts=given.lengths - given.free_counts,
            t=np.ones(count),
            step=np.ones(count, np.int64),
            seed=np.array(seeds, np.int64),
            settings=np.full(count, settings, object),
            cache=np.full(count, None, object),
            stale=np.ones(count, bool),
            network_calls=np.zeros(count, np.int64),
            owed=np.zeros(count),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, chosen: np.ndarray) -> "SamplerState":
        """The sequences for which `chosen` is true."""
        rows = self._rows_of(chosen)
        per_token = {name: getattr(self, name)[rows] for name in _PER_TOKEN}
        per_sequence = {name: getattr(self, name)[chosen] for name in _PER_SEQUENCE}
        return SamplerState(**per_token, is_finite=self.is_finite, **per_sequence)

    def joined(self, other: "SamplerState") -> "SamplerState":
        def both(name: str) -> Any:
            return (torch.cat if name in _PER_TOKEN else np.concatenate)([getattr(self, name), getattr(other, name)])

        fields = {name: both(name) for name in (*_PER_TOKEN, *_PER_SEQUENCE)}
        return SamplerState(**fields, is_finite=self.is_finite & other.is_finite)

    @cached_property
    def packing(self) -> Packing:
        return Packing.of(torch.from_numpy(self.lengths), self.tokens.device)

    @property
    def room(self) -> np.ndarray:
        """How many more tokens each sequence may take."""
        return self.max_lengths - self.lengths

    @property
    def is_cold(self) -> np.ndarray:
        """Which sequences have a temperature of 0, and so leave nothing to chance."""
        return np.array([settings.temperature == 0 for settings in self.settings], bool)

    def upload(self, values: np.ndarray) -> Tensor:
        """The host's values on the device, with no wait."""
        return upload(values, self.tokens.device)

    def per_token(self, values: np.ndarray) -> Tensor:
        """Repeats each sequence's value over its tokens: [sequences] on the host to [tokens] on the device."""
        return self.upload(values)[self.packing.sequence]

    def read(self, *vectors: Tensor) -> list[np.ndarray]:
        """Brings vectors to the host with one wait for the device: integers as int64, and other numbers as float64."""
        values = torch.cat([vector.double() for vector in (self.is_finite[None], *vectors)]).cpu().numpy()
        if not values[0]:
            raise InputError("the model's outputs are not finite, so it cannot be sampled: its weights have diverged")
        parts = np.split(values[1:], np.cumsum([len(vector) for vector in vectors[:-1]], dtype=np.int64))
        return [
            part if vector.is_floating_point() else part.astype(np.int64)
            for vector, part in zip(vectors, parts, strict=True)
        ]

    def find(self, mask: Tensor, counts: np.ndarray | None = None) -> Rows:
        """The rows at which `mask` [tokens] is true. It waits for the device, unless it is told their counts."""
        if counts is None:
            (counts,) = self.read(self.packing.sum(mask.long()))
        return Rows(torch.nonzero_static(mask, size=int(counts.sum())).squeeze(1), counts)

    def _counted(self, rows: Tensor | Rows) -> Rows:
        if isinstance(rows, Rows):
            return rows
        if rows.dtype == torch.bool:
            return self.find(rows)
        sequence = self.packing.sequence[rows]
        (counts,) = self.read(sequence.new_zeros(len(self)).index_add_(0, sequence, torch.ones_like(sequence)))
        return Rows(rows, counts)

    def _rows_of(self, sequences: np.ndarray) -> Tensor:
        """The indices of all rows of the sequences at which this is true."""
        return self.find(self.per_token(sequences), self.lengths * sequences).indices

    def by_settings(self) -> dict[SamplerSettings, list[int]]:
        groups = defaultdict(list)
        for index, settings in enumerate(self.settings):
            groups[settings].append(index)
        return groups

    def uniform(self, purpose: str) -> Tensor:
        """A float64 in [0, 1) for each token, decided by its sequence's seed and step, its position and `purpose`."""
        keys = split_key(torch.from_numpy(self.seed), torch.from_numpy(self.step << 32 | zlib.crc32(purpose.encode())))
        return hashed_uniform(self.per_token(keys.numpy()), self.packing.position)

    def run_network(self, network: Transformer, noise: np.ndarray, needed: np.ndarray | bool = True) -> Outputs:
        """Brings the needed sequences' outputs up to date. Without a time input, only those that changed are run."""
        chosen = (self.stale | network.architecture.spec.time_input) & needed
        if chosen.any():
            rows = slice(None) if chosen.all() else self._rows_of(chosen)
            level = self.upload(noise[chosen].astype(np.float32))
            self._keep(rows, network(self.tokens[rows], self.roles[rows], self._packing_of(chosen), level))
            self.stale &= ~chosen
        return Outputs(self.hidden, self.logits)

    def run_last_tokens(self, network: Transformer) -> Tensor:
        """Runs each sequence's last token on a causal network, with a key-value cache, and returns their rows.

        Between two calls, a sequence may gain one token at its end, and must not otherwise change.
        """
        longest = int(self.lengths.max())
        is_new = np.array([not row for row in self.cache])
        cache = KvCache.holding(network, list(self.cache), longest)
        last = self.packing.cu_seqlens[1:].long() - 1
        if is_new.any():
            rows = self._rows_of(is_new)
            members = self.upload(np.flatnonzero(is_new))
            self._keep(rows, cache.prefill(members, self.tokens[rows], self.roles[rows], self._packing_of(is_new)))
        if not is_new.all():
            self._keep(last, cache.decode(self.tokens[last], self.roles[last], self.packing.position[last], longest))
        self.cache = np.fromiter(cache.rows, object)
        return last

    def _packing_of(self, chosen: np.ndarray) -> Packing:
        return self.packing if chosen.all() else Packing.of(torch.from_numpy(self.lengths[chosen]), self.tokens.device)

    def _keep(self, rows: Tensor | slice, outputs: Outputs) -> None:
        hidden, logits = outputs
        self.is_finite = self.is_finite & hidden.sum(-1).isfinite().all() & logits.isfinite().all()
        # A token may be drawn before the next `read`, and a NaN would send its search out of bounds.
        self.hidden[rows] = hidden.to(self.hidden.dtype).nan_to_num(0, 0, 0)
        self.logits[rows] = logits.to(self.logits.dtype).nan_to_num(0, 0, 0)
        self.network_calls += 1

    def draw_tokens(self, network: Transformer, rows: Tensor | Rows) -> Tensor:
        """Draws a token from the latest outputs at each of these rows, under its sequence's settings."""
        indices = rows.indices if isinstance(rows, Rows) else rows
        weight = network.token_head.weight
        uniform = self.uniform("token")[indices]
        tokens = torch.empty_like(indices)
        for settings, own in self._split_by_settings(rows):
            for chunk in own.split(chunk_rows(weight)) if len(own) else ():
                log_probs = token_log_probs(self.hidden[indices[chunk]], weight, network.vocabulary, network.kernels)
                if settings.natural_repeats:
                    is_repeat = self._tokens_present(indices[chunk], log_probs.shape[1])
                    log_probs = repeats_or_others(log_probs, is_repeat, self.uniform("repeat")[indices[chunk]])
                tokens[chunk] = draw_tokens(log_probs, settings, uniform[chunk])
        return tokens

    def _split_by_settings(self, rows: Tensor | Rows) -> Iterable[tuple[SamplerSettings, Tensor]]:
        """Each of the batch's settings, and the places in `rows` of the rows that are drawn under it."""
        indices = rows.indices if isinstance(rows, Rows) else rows
        groups = self.by_settings()
        if len(groups) == 1:
            return [(self.settings[0], torch.arange(len(indices), device=indices.device))]
        group_of = np.empty(len(self), np.int64)
        for number, members in enumerate(groups.values()):
            group_of[members] = number
        counts = self._counted(rows).counts
        sizes = [int(counts[members].sum()) for members in groups.values()]
        return zip(groups, self.per_token(group_of)[indices].argsort(stable=True).split(sizes), strict=True)

    def _tokens_present(self, rows: Tensor, ids: int) -> Tensor:
        """Whether each row's sequence has each id: [rows, ids]."""
        # A sequence fills the table's line for one of its rows. A spare line and column take what is not asked for.
        sequence = self.packing.sequence
        line = rows.new_full((len(self),), len(rows))
        line[sequence[rows]] = torch.arange(len(rows), device=rows.device)
        table = rows.new_zeros(len(rows) + 1, ids + 1, dtype=torch.bool)
        table.view(-1).index_fill_(0, line[sequence] * (ids + 1) + self.tokens.clamp(max=ids), True)
        return table[line[sequence[rows]], :ids]

    def best_of_each(self, rows: Rows, scores: Tensor, limits: np.ndarray | int = 1) -> tuple[Rows, Tensor]:
        """The rows with the highest scores, up to each sequence's limit, and their places in `rows`."""
        counts = np.minimum(rows.counts, limits)
        order = scores.argsort(descending=True, stable=True)
        by_sequence = order[self.packing.sequence[rows.indices[order]].argsort(stable=True)]
        # Each sequence's first few. Those before them that are left out shift their places.
        left_out = rows.counts - counts
        firsts = np.arange(counts.sum()) + np.repeat(left_out.cumsum() - left_out, counts)
        places = by_sequence[self.upload(firsts)].sort().values
        return Rows(rows.indices[places], counts), places

    def write(self, rows: Tensor | Rows, tokens: Tensor | int) -> None:
        """Replaces the tokens at these rows."""
        indices, counts = self._counted(rows)
        self._set(indices, tokens)
        self.stale |= counts > 0

    def insert(self, gaps: Tensor | Rows, tokens: Tensor) -> None:
        """Puts a free token after each of these rows, which must be rising."""
        indices, counts = self._counted(gaps)
        if len(indices):
            self._grow(torch.zeros_like(self.tokens).index_fill_(0, indices, 1), counts)
            self._set_free(indices + torch.arange(1, len(indices) + 1, device=indices.device), tokens)

    def extend(self, lengths: np.ndarray, token: int) -> None:
        """Puts free copies of `token` at each sequence's end, up to these lengths."""
        before, added = self.lengths, lengths - self.lengths
        self._grow(self.per_token(added) * (self.packing.position == self.per_token(before - 1)), added)
        self._set_free(self.find(self.packing.position >= self.per_token(before), added).indices, token)

    def _grow(self, copies: Tensor, added: np.ndarray) -> None:
        """Follows each row with so many copies of itself."""
        self.lengths = self.lengths + added
        source = torch.repeat_interleave(1 + copies, output_size=int(self.lengths.sum()))
        for name in _PER_TOKEN:
            setattr(self, name, getattr(self, name)[source])
        vars(self).pop("packing", None)
        self.stale |= added > 0

    def _set_free(self, rows: Tensor, tokens: Tensor | int) -> None:
        self._set(rows, tokens)
        self.roles.index_fill_(0, rows, FREE)

    def _set(self, rows: Tensor, tokens: Tensor | int) -> None:
        if isinstance(tokens, Tensor):
            self.tokens[rows] = tokens
        else:
            self.tokens.index_fill_(0, rows, tokens)  # an assignment would copy the number over, and wait
        self.written_at[rows] = self.per_token(self.step)[rows]
