"""Repeats each sequence's vector over its tokens, with a backward pass that needs no atomic additions."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.core.batch import Packing

_BLOCK = 32  # tokens that a compiled kernel sums at once


class Segments(NamedTuple):
    """Where the sequences lie in a stretch of a pack, which is also cut into blocks that each lie in one sequence.

    An empty sequence is added at the end, since a compiled graph would be made again for a pack of only one.
    """

    sequence: Tensor  # [tokens]
    offsets: Tensor  # [sequences + 1], in tokens
    block_offsets: Tensor  # [sequences + 1], in blocks
    block_starts: Tensor  # [blocks], in tokens
    block_ends: Tensor  # [blocks]: where the block's sequence ends

    @classmethod
    def of(cls, packing: Packing, first: int, tokens: int) -> "Segments":
        offsets = F.pad((packing.cu_seqlens.long() - first).clamp(0, tokens), (0, 1), value=tokens)
        block_offsets = F.pad(((offsets.diff() + _BLOCK - 1) // _BLOCK).cumsum(0), (1, 0))
        # As many as there could be, since asking the device would stall it. The spare ones are empty.
        blocks = torch.arange(tokens // _BLOCK + len(offsets) - 1, device=offsets.device)
        owner = torch.searchsorted(block_offsets[:-1], blocks, right=True) - 1
        starts = offsets.gather(0, owner) + (blocks - block_offsets.gather(0, owner)) * _BLOCK
        sequence = packing.sequence.narrow_copy(0, first, tokens)
        return cls(sequence, offsets, block_offsets, starts, offsets.gather(0, owner + 1))

    def repeat(self, values: Tensor) -> Tensor:
        """Gives each token its sequence's vector: [sequences, width] to [tokens, width]."""
        return _Repeat.apply(values, *self)

    def sum(self, values: Tensor) -> Tensor:
        """Sums over each sequence: [tokens, width] to [sequences, width]."""
        offsets = self.offsets
        if torch.compiler.is_compiling():
            # This fuses with whatever computes `values`, so they are never stored. Uncompiled, it would only copy them.
            tokens = self.block_starts[:, None] + torch.arange(_BLOCK, device=values.device)
            is_real = tokens < self.block_ends[:, None]
            values = torch.where(is_real[..., None], values[tokens * is_real], 0).sum(1)
            offsets = self.block_offsets
        rows = torch.arange(len(values), device=values.device)
        return F.embedding_bag(rows, values, offsets[:-1], mode="sum")


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, *segments: Tensor) -> Tensor:
        ctx.save_for_backward(*segments)
        return values.index_select(0, Segments(*segments).sequence)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return Segments(*ctx.saved_tensors).sum(gradient), *(None for _ in Segments._fields)
