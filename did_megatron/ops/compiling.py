"""`torch.compile` for work whose size differs from pack to pack."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_OPTIONS: dict[str, Any] = {
    # Otherwise a norm's two reductions are fused on a GPU only above a size, and compiled again on its other side.
    "triton.mix_order_reduction_non_strict_mode": True,
    # At 30, the default, one of adaLN's gradients is stored for each token before it is summed.
    "realize_opcount_threshold": 60,
}

_MOST_SPARSE = 0.25  # above this rate of dropout, finding each dropped element is the slower way


@functools.cache
def compiled_for_any_size(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function into one graph for any first dimension, from 2 up, of its positional tensors."""
    compiled = torch.compile(function, dynamic=False, options=_OPTIONS)

    def run(*sized: Any, **constant: Any) -> Any:
        # A pack's attention is a partial. Its tensors are marked here, so that eager code never imports dynamo.
        bound = [leaf.args for leaf in tree_leaves(sized) if isinstance(leaf, functools.partial)]
        for tensor in tree_leaves((sized, bound)):
            if isinstance(tensor, Tensor):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*sized, **constant)

    return run


class Dropout(nn.Dropout):
    """Dropout whose compiled training graph reads `train()` and `eval()` from a tensor, and so serves both."""

    is_on: Tensor

    def __init__(self, p: float) -> None:
        super().__init__(p)
        self.register_buffer("is_on", torch.tensor(True), persistent=False)

    def train(self, mode: bool = True) -> "Dropout":
        self.is_on.fill_(mode)
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        if not self.p:
            return x
        if torch.compiler.is_compiling() and torch.is_grad_enabled():
            return torch.where(self.is_on, nn.functional.dropout(x, self.p), x)
        if self.training and x.device.type == "cpu" and self.p <= _MOST_SPARSE and not torch.compiler.is_compiling():
            return _drop_on_a_cpu(x, self.p)
        return super().forward(x)


def _drop_on_a_cpu(x: Tensor, p: float) -> Tensor:
    """Draws the distances between dropped elements. PyTorch's CPU dropout draws for every element, on one core."""
    expected = p * x.numel()
    draws = math.ceil(expected + 10 * math.sqrt(expected) + 30)  # the chance that more are dropped is below 1e-18
    places = torch.empty(draws, dtype=torch.int64).geometric_(p).cumsum_(0).sub_(1)
    dropped = places[: int(torch.searchsorted(places, x.numel()))]
    return x.flatten().mul(1 / (1 - p)).index_fill_(0, dropped, 0).view(x.shape)


@contextlib.contextmanager
def without_dropout(*models: nn.Module) -> Iterator[None]:
    """Turns dropout off for a while, to compare two computations that would draw different masks."""
    active = [part for model in models for part in model.modules() if isinstance(part, Dropout) and part.training]
    for dropout in active:
        dropout.eval()
    try:
        yield
    finally:
        for dropout in active:
            dropout.train()
