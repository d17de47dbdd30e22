"""The samples that are under way. All state is per token or per sequence, so sequences can join and leave a batch."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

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

_PER_TOKEN = ("tokens", "roles", "written_at", "hidden", "logits")
_PER_SEQUENCE = ("ids", "lengths", "max_lengths", "t", "step", "seed", "settings", "cache", "stale", "network_calls")


@dataclass
class SamplerState:
    """Packed sequences. Change their tokens through `write`, `insert` and `extend`, which keep the rest in step."""

    # On the device, with a row for each token.
    tokens: Tensor
    roles: Tensor
    written_at: Tensor  # the step that wrote it, or 0 if it was given
    hidden: Tensor  # the network's latest outputs
    logits: Tensor
    # On the host, with an entry for each sequence.
    ids: np.ndarray
    lengths: np.ndarray
    max_lengths: np.ndarray
    t: np.ndarray
    step: np.ndarray  # the one under way, counted from 1
    seed: np.ndarray
    settings: np.ndarray  # of SamplerSettings
    cache: np.ndarray  # of any objects, at first None: the objective's own, such as keys and values
    stale: np.ndarray  # whether its tokens have changed since the network ran on it
    network_calls: np.ndarray  # made for its batch while it was there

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
        tokens, roles = (torch.tensor(array, device=weight.device) for array in (given.tokens, given.roles))
        return SamplerState(
            tokens=tokens,
            roles=roles,
            written_at=torch.zeros_like(tokens),
            hidden=weight.new_zeros(len(tokens), weight.shape[1]),
            logits=weight.new_zeros(len(tokens), network.architecture.spec.extra_logits, dtype=torch.float32),
            ids=np.array(ids, np.int64),
            lengths=given.lengths,
            max_lengths=np.array(max_lengths),
            t=np.ones(count),
            step=np.ones(count, np.int64),
            seed=np.array(seeds, np.int64),
            settings=np.full(count, settings, object),
            cache=np.full(count, None, object),
            stale=np.ones(count, bool),
            network_calls=np.zeros(count, np.int64),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, chosen: np.ndarray) -> "SamplerState":
        """The sequences for which `chosen` is true."""
        rows = self.per_token(chosen).nonzero().squeeze(1)
        per_token = {name: getattr(self, name)[rows] for name in _PER_TOKEN}
        return SamplerState(**per_token, **{name: getattr(self, name)[chosen] for name in _PER_SEQUENCE})

    def joined(self, other: "SamplerState") -> "SamplerState":
        def both(name: str) -> Any:
            return (torch.cat if name in _PER_TOKEN else np.concatenate)([getattr(self, name), getattr(other, name)])

        return SamplerState(**{name: both(name) for name in (*_PER_TOKEN, *_PER_SEQUENCE)})

    @cached_property
    def packing(self) -> Packing:
        return Packing.of(torch.from_numpy(self.lengths), self.tokens.device)

    @property
    def room(self) -> np.ndarray:
        """How many more tokens each sequence may take."""
        return self.max_lengths - self.lengths

    def per_token(self, values: np.ndarray) -> Tensor:
        """Repeats each sequence's value over its tokens: [sequences] on the host to [tokens] on the device."""
        return torch.from_numpy(values).to(self.tokens.device)[self.packing.sequence]

    def count(self, rows: Tensor) -> np.ndarray:
        """How many of these rows, given as indices or as a mask, each sequence has."""
        return torch.bincount(self.packing.sequence[rows], minlength=len(self)).cpu().numpy()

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
            device, rows = self.tokens.device, self.per_token(chosen).nonzero().squeeze(1)
            packing, level = Packing.of(torch.from_numpy(self.lengths[chosen]), device), torch.from_numpy(noise[chosen])
            self._keep(rows, network(self.tokens[rows], self.roles[rows], packing, level.to(device, torch.float32)))
            self.stale &= ~chosen
        return Outputs(self.hidden, self.logits)

    def run_last_tokens(self, network: Transformer) -> Tensor:
        """Runs each sequence's last token on a causal network, with a key-value cache, and returns their rows.

        Between two calls, a sequence may gain one token at its end, and must not otherwise change.
        """
        device, longest, is_new = self.tokens.device, int(self.lengths.max()), np.array([not row for row in self.cache])
        cache, last = KvCache.holding(network, list(self.cache), longest), self.packing.cu_seqlens[1:].long() - 1
        if is_new.any():
            rows, members = self.per_token(is_new).nonzero().squeeze(1), torch.from_numpy(np.flatnonzero(is_new))
            packing = Packing.of(torch.from_numpy(self.lengths[is_new]), device)
            self._keep(rows, cache.prefill(members.to(device), self.tokens[rows], self.roles[rows], packing))
        if not is_new.all():
            self._keep(last, cache.decode(self.tokens[last], self.roles[last], self.packing.position[last], longest))
        self.cache = np.fromiter(cache.rows, object)
        return last

    def _keep(self, rows: Tensor, outputs: Outputs) -> None:
        hidden, logits = outputs
        if not (hidden.sum(-1).isfinite().all() & logits.isfinite().all()):
            raise InputError("the model's outputs are not finite, so it cannot be sampled: its weights have diverged")
        self.hidden[rows], self.logits[rows] = hidden.to(self.hidden.dtype), logits.to(self.logits.dtype)
        self.network_calls += 1

    def draw_tokens(self, network: Transformer, rows: Tensor) -> Tensor:
        """Draws a token from the latest outputs at each of these rows, under its sequence's settings."""
        weight, uniform, tokens = network.token_head.weight, self.uniform("token")[rows], torch.empty_like(rows)
        groups, own = self.by_settings(), torch.arange(len(rows), device=rows.device)
        for settings, members in groups.items():
            if len(groups) > 1:  # which costs a wait for the device
                own = self.per_token(np.isin(np.arange(len(self)), members))[rows].nonzero().squeeze(1)
            for chunk in own.split(chunk_rows(weight)) if len(own) else ():
                log_probs = token_log_probs(self.hidden[rows[chunk]], weight, network.vocabulary)
                if settings.natural_repeats:
                    is_repeat = self._tokens_present(rows[chunk], log_probs.shape[1])
                    log_probs = repeats_or_others(log_probs, is_repeat, self.uniform("repeat")[rows[chunk]])
                tokens[chunk] = draw_tokens(log_probs, settings, uniform[chunk])
        return tokens

    def _tokens_present(self, rows: Tensor, ids: int) -> Tensor:
        """Whether each row's sequence has each id: [rows, ids]."""
        sequences, of_row = self.packing.sequence[rows].unique(return_inverse=True)
        own = torch.isin(self.packing.sequence, sequences).nonzero().squeeze(1)
        table = rows.new_zeros(len(sequences), ids, dtype=torch.bool)
        table[torch.searchsorted(sequences, self.packing.sequence[own]), self.tokens[own]] = True
        return table[of_row]

    def likeliest_tokens(self, network: Transformer, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The highest log-probability in the latest outputs at each of these rows, and its token."""
        weight = network.token_head.weight
        chunks = self.hidden[rows].split(chunk_rows(weight))
        log_p, tokens = zip(
            *(token_log_probs(chunk, weight, network.vocabulary).max(-1) for chunk in chunks), strict=True
        )
        return torch.cat(log_p), torch.cat(tokens)

    def best_of_each(self, rows: Tensor, scores: Tensor) -> Tensor:
        """For each sequence that has any of these rows, the index of the one with the highest score."""
        order = scores.argsort(descending=True, stable=True)
        sequence, within = self.packing.sequence[rows][order].sort(stable=True)
        return order[within][torch.searchsorted(sequence, sequence.unique())]

    def write(self, rows: Tensor, tokens: Tensor | int) -> None:
        """Replaces the tokens at these rows."""
        self.tokens[rows], self.written_at[rows] = tokens, self.per_token(self.step)[rows]
        self.stale |= self.count(rows) > 0

    def insert(self, gaps: Tensor, tokens: Tensor) -> None:
        """Puts a free token after each of these rows, which must be rising."""
        if len(gaps):
            self._grow(torch.zeros_like(self.tokens).index_fill_(0, gaps, 1), self.count(gaps))
            self._set_free(gaps + torch.arange(1, len(gaps) + 1, device=gaps.device), tokens)

    def extend(self, lengths: np.ndarray, token: int) -> None:
        """Puts free copies of `token` at each sequence's end, up to these lengths."""
        before, added = self.lengths, lengths - self.lengths
        self._grow(self.per_token(added) * (self.packing.position == self.per_token(before - 1)), added)
        self._set_free((self.packing.position >= self.per_token(before)).nonzero().squeeze(1), token)

    def _grow(self, copies: Tensor, added: np.ndarray) -> None:
        """Follows each row with so many copies of itself."""
        self.lengths = self.lengths + added
        source = torch.repeat_interleave(1 + copies, output_size=int(self.lengths.sum()))
        for name in _PER_TOKEN:
            setattr(self, name, getattr(self, name)[source])
        del self.packing
        self.stale |= added > 0

    def _set_free(self, rows: Tensor, tokens: Tensor | int) -> None:
        self.tokens[rows], self.roles[rows], self.written_at[rows] = tokens, FREE, self.per_token(self.step)[rows]
