"""How positions, noise levels and pinned tokens enter the network."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from did_megatron.model.architecture import TIME_FEATURES
from did_megatron.model.modules import Linear
from did_megatron.model.roles import CLOSED, FREE
from did_megatron.recipes.schema import ModelSettings

MAX_NOISE = 1 - 0.001


def frequencies(count: int, base: float, device: torch.device) -> Tensor:
    """Geometrically spaced, from 1 down towards 1 / base: [count]."""
    return base ** (-torch.arange(count, device=device) / count)


def rope_angles(position: Tensor, settings: ModelSettings) -> Tensor:
    """[tokens] to [tokens, 1, head size / 2]."""
    speeds = frequencies(settings.head_size // 2, settings.rope_base, position.device)
    if settings.rope_scaling:
        # Llama 3 slows what turned fewer than `low` times within its original length, and keeps what turned `high`.
        factor, low, high, length = settings.rope_scaling
        kept = ((speeds * length / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        speeds = speeds * (kept + (1 - kept) / factor)
    return position[:, None, None] * speeds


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
        sigma = -torch.log1p(-noise.clamp(max=MAX_NOISE))
        angles = sigma[:, None] * frequencies(TIME_FEATURES // 2, 10_000, noise.device)
        features = torch.cat([angles.cos(), angles.sin()], -1).to(self.first.weight.dtype)
        return F.silu(self.second(F.silu(self.first(features))))


class PinEmbedding(Linear):
    """Marks pinned tokens and closed gaps. It stays zero in a run that pins nothing but BOS."""

    def __init__(self, width: int) -> None:
        super().__init__(2, width, bias=False)

    def embed(self, roles: Tensor, position: Tensor) -> Tensor:
        flags = torch.stack([(roles != FREE) & (position > 0), roles == CLOSED], -1)  # [tokens, 2]
        return self(flags.to(self.weight.dtype))
