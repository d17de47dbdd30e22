"""Tensor parallelism's collectives, each with another as its backward pass.

Megatron's own fill their result in place, and torch 2.11 compiles the backward pass of such a function to zeros.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Collective = Callable[[Tensor, dist.ProcessGroup], Tensor]
_functional = torch.ops._c10d_functional


def identity(x: Tensor, _: dist.ProcessGroup) -> Tensor:
    return x.view_as(x)


def all_reduce(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _functional.wait_tensor(_functional.all_reduce(x.contiguous(), "sum", group.group_name))


def all_gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _functional.wait_tensor(_functional.all_gather_into_tensor(x.contiguous(), group.size(), group.group_name))


def reduce_scatter(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    pending = _functional.reduce_scatter_tensor(x.contiguous(), "sum", group.size(), group.group_name)
    return _functional.wait_tensor(pending)


def split(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return x.chunk(group.size())[group.rank()].contiguous()


class Exchange(torch.autograd.Function):
    """Runs one collective in the forward pass, and another on the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup, forward: Collective, backward: Collective) -> Tensor:
        ctx.group, ctx.collective = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.collective(gradient, ctx.group), None, None, None
