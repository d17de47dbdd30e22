"""The host memory into which a save copies a rank's state."""

from collections.abc import Sequence

import torch
from torch import Tensor


def host_buffers(shapes: Sequence[torch.Size], pinned: bool) -> list[Tensor]:
    """Allocates an fp32 buffer of each shape.

    They share slabs, since PyTorch rounds pinned memory up to a power of two.
    """
    buffers: dict[int, Tensor] = {}
    free: list[Tensor] = []  # the unused end of each slab
    remaining = sum(shape.numel() for shape in shapes)
    for index in sorted(range(len(shapes)), key=lambda index: -shapes[index].numel()):
        size = shapes[index].numel()
        slab = next((number for number, rest in enumerate(free) if len(rest) >= size), len(free))
        if slab == len(free):
            unplaced = max(1, remaining - sum(map(len, free)))
            free.append(torch.empty(1 << max(unplaced.bit_length() - 1, (size - 1).bit_length()), pin_memory=pinned))
        buffers[index], free[slab] = free[slab][:size].view(shapes[index]), free[slab][size:]
        remaining -= size
    return [buffers[index] for index in range(len(shapes))]
