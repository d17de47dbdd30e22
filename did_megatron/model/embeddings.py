"""How positions, noise levels and pinned tokens enter the network."""

import math
from typing import Any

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
    if not torch.compiler.is_compiling():
        return _Rotation.apply(x, cos, sin)
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class _Rotation(torch.autograd.Function):
    """The same in half as many passes over memory, where no compiler fuses them. Its gradient is the turn back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        halves = x.unflatten(-1, (2, -1))
        turned = halves * cos.unsqueeze(-2)
        turned[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-1)
        turned[..., 1, :].addcmul_(halves[..., 0, :], sin)
        return turned.flatten(-2).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _Rotation.apply(gradient, cos, -sin), None, None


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
