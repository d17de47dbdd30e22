"""How positions, noise levels and pinned tokens enter the network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from did_megatron.model.architecture import TIME_FEATURES
from did_megatron.model.modules import Linear
from did_megatron.model.roles import CLOSED, FREE

MAX_NOISE = 1 - 0.001


def sinusoid_angles(positions: Tensor, count: int) -> Tensor:
    """Each position times `count` geometrically spaced frequencies: [n] to [n, count]."""
    frequencies = 10_000 ** (-torch.arange(count, device=positions.device) / count)
    return positions[:, None] * frequencies


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates `x` [tokens, heads, head size] by angles [tokens, 1, head size / 2], pairing its two halves."""
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class TimeEmbedding(nn.Module):
    """Sinusoidal features of -log(1 - noise) through an MLP: [sequences] to [sequences, time width]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = Linear(TIME_FEATURES, width), Linear(width, width)

    def forward(self, noise: Tensor) -> Tensor:
        angles = sinusoid_angles(-torch.log1p(-noise.clamp(max=MAX_NOISE)), TIME_FEATURES // 2)
        features = torch.cat([angles.cos(), angles.sin()], -1).to(self.first.weight.dtype)
        return F.silu(self.second(F.silu(self.first(features))))


class PinEmbedding(Linear):
    """Marks pinned tokens and closed gaps. It stays zero in a run that pins nothing but BOS."""

    def __init__(self, width: int) -> None:
        super().__init__(2, width, bias=False)

    def embed(self, roles: Tensor, position: Tensor) -> Tensor:
        flags = torch.stack([(roles != FREE) & (position > 0), roles == CLOSED], -1)  # [tokens, 2]
        return self(flags.to(self.weight.dtype))
