"""Attention in blocks on FlexAttention, whose kernel skips the pairs of tiles in which no row sees another."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from did_megatron.core.batch import Attend, Sight, upload
from did_megatron.core.plain_kernels import sees
from did_megatron.ops import FLEX_TILE
from did_megatron.ops.compiling import compiled_for_any_size


def flex_kernel(sight: Sight, device: torch.device) -> Attend:
    tables = [upload(table, device) for table in tile_tables(sight)]
    for table in tables[1::2]:
        torch._dynamo.maybe_mark_dynamic(table, 1)
    columns = [upload(column.copy(), device) for column in sight.ranges.T]
    return functools.partial(_attend, columns, tables)


def tile_tables(sight: Sight) -> list[np.ndarray]:
    """The tables of a `BlockMask`, in its order. They come from the tiles' ranges, and never from a mask over rows."""
    first, end, *ranges = sight.tiles(FLEX_TILE).T
    far_first, far_end, near_first, near_end = (edge[:, None] for edge in ranges)
    is_touched = ((far_first < far_end) & (far_first < end) & (first < far_end)) | (
        (near_first < end) & (first < near_end)
    )
    # The kernel evaluates no mask for a tile that all rows see whole.
    latest_first = np.maximum.reduceat(sight.ranges[:, ::2], first)[..., None]
    earliest_end = np.minimum.reduceat(sight.ranges[:, 1::2], first)[..., None]
    is_whole = ((latest_first <= first) & (first + FLEX_TILE <= earliest_end)).any(1)
    is_partial = is_touched & ~is_whole
    tables = []
    for chosen in (is_partial, is_whole, is_partial.T, is_whole.T):
        tables += [chosen.sum(1), np.argsort(~chosen, 1, kind="stable")]
    return [np.ascontiguousarray(table, np.int32) for table in tables]


def _attend(*arguments: Any) -> Tensor:
    # Uncompiled, FlexAttention would compute every score of the pack.
    return (_flex if torch.compiler.is_compiling() else compiled_for_any_size(_flex))(*arguments)


def _flex(columns: list[Tensor], tables: list[Tensor], *heads: Tensor) -> Tensor:
    query, key, value = (x.transpose(0, 1)[None] for x in heads)
    lengths = query.shape[2], key.shape[2]
    parts: list[Any] = [lengths, *(table[None, None] for table in tables), (FLEX_TILE, FLEX_TILE)]
    parts.append(lambda batch, head, row, other: sees(columns, row, other))
    output = flex_attention(query, key, value, block_mask=BlockMask(*parts), enable_gqa=query.shape[1] != key.shape[1])
    assert isinstance(output, Tensor)
    return output[0].transpose(0, 1)
