"""RoPE and dropout, in the forms that are fastest with and without a compiler."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from did_megatron.core.model import Dropout

_MOST_SPARSE = 0.25  # above this rate of dropout, finding each dropped element is the slower way


class Rotation(torch.autograd.Function):
    """RoPE in half as many passes over memory, for when no compiler fuses them. Its gradient is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        halves = x.unflatten(-1, (2, -1))
        rotated = halves * cos.unsqueeze(-2)
        rotated[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-1)
        rotated[..., 1, :].addcmul_(halves[..., 0, :], sin)
        return rotated.flatten(-2).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return Rotation.apply(gradient, cos, -sin), None, None


def dropout(x: Tensor, module: Dropout) -> Tensor:
    is_compiling = torch.compiler.is_compiling()
    if is_compiling and torch.is_grad_enabled():
        return torch.where(module.is_on, F.dropout(x, module.p), x)
    if is_compiling or not module.training or x.device.type != "cpu" or module.p > _MOST_SPARSE:
        return F.dropout(x, module.p, module.training)
    # PyTorch's CPU dropout draws for every element, on one core. This draws the distances between dropped elements.
    expected = module.p * x.numel()
    draws = math.ceil(expected + 10 * math.sqrt(expected) + 30)  # the chance that more are dropped is below 1e-18
    places = torch.empty(draws, dtype=torch.int64).geometric_(module.p).cumsum_(0).sub_(1)
    dropped = places[: int(torch.searchsorted(places, x.numel()))]
    return x.flatten().mul(1 / (1 - module.p)).index_fill_(0, dropped, 0).view(x.shape)


@contextlib.contextmanager
def without_dropout(*models: nn.Module) -> Iterator[None]:
    """Turns dropout off for a while, to compare two computations that would draw different masks."""
    active = [part for model in models for part in model.modules() if isinstance(part, Dropout) and part.training]
    for module in active:
        module.eval()
    try:
        yield
    finally:
        for module in active:
            module.train()
