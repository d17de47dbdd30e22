"""Causal decoding: each new token attends to the stored keys and values of those before it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from did_megatron.model.block import Context, run_block
from did_megatron.model.transformer import Outputs, Transformer
from did_megatron.ops.attention import packed_attention
from did_megatron.ops.packing import Packing
from did_megatron.ops.sdpa import sdpa

_GROWTH = 64  # a cache has room for at least so many more tokens when it is made


class CacheRow(NamedTuple):
    """One sequence's place in a cache."""

    cache: "KvCache"
    row: int


class KvCache:
    """The keys and values of a batch of sequences, for a causal network with no time input."""

    def __init__(self, network: Transformer, sequences: int, capacity: int) -> None:
        settings, self._network = network.architecture.settings, network
        shape = settings.layers, 2, sequences, settings.query_groups, capacity, settings.head_size
        self._stored = network.token_head.weight.new_zeros(shape)

    @property
    def rows(self) -> list[CacheRow]:
        return [CacheRow(self, row) for row in range(self._stored.shape[2])]

    @staticmethod
    def holding(network: Transformer, rows: Sequence[CacheRow | None], length: int) -> "KvCache":
        """A cache of just these rows, in order, with room for that length. It is copied only when the batch changes."""
        if rows[0] and (cache := rows[0].cache).rows == list(rows) and length <= cache._stored.shape[4]:
            return cache
        capacity = min(length + max(_GROWTH, length // 4), network.architecture.seq_len)
        cache = KvCache(network, len(rows), capacity)
        for index, old in enumerate(rows):
            if old:
                stored = old.cache._stored[:, :, old.row, :, :capacity]
                cache._stored[:, :, index, :, : stored.shape[3]] = stored
        return cache

    def prefill(self, rows: Tensor, tokens: Tensor, roles: Tensor, packing: Packing) -> Outputs:
        """Runs a pack of whole sequences, and stores them in those rows [sequences]."""
        attend = packed_attention(self._network.kernels.attention, packing, self._network.max_seqlen, causal=True)

        def store_and_attend(stored: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            _store(stored, rows[packing.sequence], packing.position, key, value)
            return attend(query, key, value)

        return self._run(tokens, roles, packing.position, store_and_attend)

    def decode(self, tokens: Tensor, roles: Tensor, position: Tensor, longest: int) -> Outputs:
        """Runs one token of each row, all [sequences], after the `position` tokens that are stored of it."""
        rows = torch.arange(len(tokens), device=tokens.device)
        is_seen = (torch.arange(longest, device=tokens.device) <= position[:, None])[:, None, None]

        def store_and_attend(stored: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            _store(stored, rows, position, key, value)
            keys, values = stored[:, :, :, :longest]  # each [sequences, groups, longest, head size]
            # A group's query heads stand where a sequence's tokens would, so that no key is repeated.
            grouped = query.unflatten(1, (keys.shape[1], -1))
            return sdpa(grouped, keys, values, is_seen).flatten(1, 2)

        return self._run(tokens, roles, position, store_and_attend)

    def _run(self, tokens: Tensor, roles: Tensor, position: Tensor, attend: Callable[..., Tensor]) -> Outputs:
        network = self._network
        x, rope = network.embedding(tokens) + network.embed_places(roles, position), network.rope_for(position)
        for block, stored in zip(network.blocks, self._stored, strict=True):
            context = Context(partial(attend, stored), rope, None, None)
            x = run_block(block, x, context)
        return network.run_heads(x, context)


def _store(stored: Tensor, rows: Tensor, position: Tensor, key: Tensor, value: Tensor) -> None:
    stored[0, rows, :, position], stored[1, rows, :, position] = key, value
