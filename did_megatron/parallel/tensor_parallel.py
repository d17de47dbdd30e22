"""Tensor and sequence parallelism: the model's matrices, replaced by Megatron's parallel layers.

The forward passes are ours, since Megatron's need a process group and break a compiled graph. So are the collectives:
Megatron's fill their result in place, and torch 2.11 compiles the backward pass of such a function to zeros.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from did_megatron.core.config import Architecture
from did_megatron.core.model import Attention, Component, Context, Linear, Mlp, Sharding
from did_megatron.parallel.compat.megatron import TransformerConfig, tensor_parallel

_Collective = Callable[[Tensor, dist.ProcessGroup], Tensor]
_functional = torch.ops._c10d_functional


def _identity(x: Tensor, _: dist.ProcessGroup) -> Tensor:
    return x.view_as(x)


def _split(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return x.chunk(group.size())[group.rank()].contiguous()


def _all_reduce(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _functional.wait_tensor(_functional.all_reduce(x.contiguous(), "sum", group.group_name))


def _all_gather(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _functional.wait_tensor(_functional.all_gather_into_tensor(x.contiguous(), group.size(), group.group_name))


def _reduce_scatter(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    pending = _functional.reduce_scatter_tensor(x.contiguous(), "sum", group.size(), group.group_name)
    return _functional.wait_tensor(pending)


class _Exchange(torch.autograd.Function):
    """Runs one collective in the forward pass, and another on the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup, forward: _Collective, backward: _Collective) -> Tensor:
        ctx.group = group
        ctx.collective = backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.collective(gradient, ctx.group), None, None, None


@dataclass(frozen=True, kw_only=True)
class TensorParallel(Sharding):
    """The ranks that share each matrix. The default is one rank, which needs no process group."""

    group: dist.ProcessGroup | None = None
    sequence_parallel: bool = False  # between the products, each rank holds a part of the pack

    def enter(self, x: Tensor) -> Tensor:
        """Prepares the input of a branch's column-parallel products. SwiGLU has two, which share this one exchange."""
        if self.sequence_parallel:
            return _Exchange.apply(x, self.group, _all_gather, _reduce_scatter)
        return x if self.size == 1 else _Exchange.apply(x, self.group, _identity, _all_reduce)

    def leave(self, x: Tensor) -> Tensor:
        """Adds up the ranks' parts of a row-parallel product."""
        if self.sequence_parallel:
            return _Exchange.apply(x, self.group, _reduce_scatter, _all_gather)
        return _Exchange.apply(x, self.group, _all_reduce, _identity)

    def own_tokens(self, x: Tensor) -> Tensor:
        return _Exchange.apply(x, self.group, _split, _all_gather) if self.sequence_parallel else x

    def all_tokens(self, x: Tensor) -> Tensor:
        return _Exchange.apply(x, self.group, _all_gather, _split) if self.sequence_parallel else x

    def first_token(self, count: int) -> int:
        return self.rank * count if self.sequence_parallel else 0

    def agree_on_gradient(self, gradient: Tensor, is_partial: bool) -> Tensor:
        """Gives a weight that every rank holds whole the same gradient on all of them.

        With the tokens split, or inside a branch, each rank has a part of the gradient. Otherwise each has all of it,
        but a GPU's atomic additions round differently on each, and the copies would drift apart.
        """
        total = gradient.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return (total if self.sequence_parallel or is_partial else total / self.size).to(gradient.dtype)


class _Split(Component):
    """A mix-in for one of Megatron's layers, which takes the place and the parameter roles of the module `whole`."""

    def __init__(self, whole: Component, config: TransformerConfig, tp: TensorParallel, *sizes: int, **options: Any):
        # The model sets its own weights. `perform_initialization=False` would also drop the tensor-parallel marks.
        super().__init__(*sizes, config=config, init_method=lambda weight: None, tp_group=tp.group, **options)
        self.parameter_roles = whole.parameter_roles
        self.tp = tp


class ColumnLinear(_Split, tensor_parallel.ColumnParallelLinear):
    """A linear map split by its outputs. Its input must have passed `TensorParallel.enter`."""

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.layer_linear(x, self.weight, self.bias)


class RowLinear(_Split, tensor_parallel.RowParallelLinear):
    """A linear map split by its inputs."""

    def forward(self, x: Tensor) -> Tensor:
        if self.tp.size == 1:
            return self.kernels.layer_linear(x, self.weight, self.bias)
        product = self.tp.leave(self.kernels.layer_linear(x, self.weight, None))
        return product if self.bias is None else product + self.bias


class ParallelEmbedding(_Split, tensor_parallel.VocabParallelEmbedding):
    """The token embedding, split by id."""

    def forward(self, tokens: Tensor) -> Tensor:
        if self.tp.size == 1:
            return F.embedding(tokens, self.weight)
        row = tokens - self.tp.rank * len(self.weight)
        is_own = (row >= 0) & (row < len(self.weight))
        return self.tp.leave(F.embedding(row * is_own, self.weight) * is_own[:, None])


class ParallelTokenHead(_Split, tensor_parallel.ColumnParallelLinear):
    """The output matrix, split by id. As in `TokenHead`, `project` may fuse its product with a loss."""

    def forward(self, hidden: Tensor, project: Callable[..., Any] | None = None) -> Any:
        if project:
            return project(hidden, self.weight, bias=self.bias)
        if self.tp.size == 1:
            return self.kernels.linear(hidden, self.weight, self.bias)
        shared = _Exchange.apply(hidden, self.tp.group, _identity, _all_reduce)
        own = self.kernels.linear(shared, self.weight, self.bias)
        return _Exchange.apply(own.T, self.tp.group, _all_gather, _split).T


class _ParallelBranch(Component):
    """A mix-in for a residual branch. It splits each matrix along the dimension that its role names."""

    def __init__(self, architecture: Architecture, config: TransformerConfig, tp: TensorParallel) -> None:
        super().__init__(architecture)
        self.tp = tp
        for name, whole in list(self.named_children()):
            if isinstance(whole, Linear):
                by_outputs = whole.parameter_roles["weight"].split == 0
                kind = ColumnLinear if by_outputs else partial(RowLinear, input_is_parallel=True, skip_bias_add=False)
                split = kind(whole, config, tp, whole.in_features, whole.out_features, bias=whole.bias is not None)
                self.add_module(name, split)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return super().forward(self.tp.enter(x), context)


class ParallelAttention(_ParallelBranch, Attention):
    """Attention in which each rank has some of the heads."""


class ParallelMlp(_ParallelBranch, Mlp):
    """An MLP in which each rank has some of the inner units."""
