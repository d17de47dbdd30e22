"""Tensor and sequence parallelism: the model's matrices, replaced by Megatron's parallel layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from did_megatron.core.config import Architecture
from did_megatron.core.layers import Attention, Component, Context, Embedding, Linear, Mlp
from did_megatron.core.model import Sharding
from did_megatron.parallel.collectives import Exchange, all_gather, all_reduce, identity, reduce_scatter, split
from did_megatron.parallel.compat.megatron import TransformerConfig, tensor_parallel


@dataclass(frozen=True, kw_only=True)
class TensorParallel(Sharding):
    """The ranks that share each matrix. The default is one rank, which needs no process group."""

    group: dist.ProcessGroup | None = None
    sequence_parallel: bool = False  # between the products, each rank holds a part of the pack

    def enter(self, x: Tensor) -> Tensor:
        """Prepares the input of column-parallel products, once for all of them, as SwiGLU has two."""
        if self.sequence_parallel:
            return Exchange.apply(x, self.group, all_gather, reduce_scatter)
        return x if self.size == 1 else Exchange.apply(x, self.group, identity, all_reduce)

    def leave(self, x: Tensor) -> Tensor:
        """Adds up the parts of a row-parallel product."""
        if self.sequence_parallel:
            return Exchange.apply(x, self.group, reduce_scatter, all_gather)
        return x if self.size == 1 else Exchange.apply(x, self.group, all_reduce, identity)

    def own_tokens(self, x: Tensor) -> Tensor:
        return Exchange.apply(x, self.group, split, all_gather) if self.sequence_parallel else x

    def all_tokens(self, x: Tensor) -> Tensor:
        """Gathers the whole pack, for work that every rank then repeats."""
        return Exchange.apply(x, self.group, all_gather, split) if self.sequence_parallel else x

    def first_token(self, count: int) -> int:
        return self.rank * count if self.sequence_parallel else 0

    def agree_on_gradient(self, gradient: Tensor, is_partial: bool) -> Tensor:
        """Gives a weight that every rank holds whole the same gradient on all of them.

        With the tokens split, or inside a branch, each rank has a part of it. Otherwise each has all of it, but a
        GPU's atomic additions round differently on each, and the copies would drift apart.
        """
        total = gradient.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return (total if self.sequence_parallel or is_partial else total / self.size).to(gradient.dtype)


def _options(config: TransformerConfig, tp: TensorParallel) -> dict[str, Any]:
    # The model sets its own weights. `perform_initialization=False` would also drop the tensor-parallel marks.
    return {"config": config, "init_method": lambda weight: None, "tp_group": tp.group}


# Megatron's own forward passes need a process group, and break a compiled graph.


class ColumnLinear(tensor_parallel.ColumnParallelLinear, Component):
    """A linear map split by its outputs. Its input must have passed `TensorParallel.enter`."""

    def __init__(self, whole: Linear, config: TransformerConfig, tp: TensorParallel) -> None:
        super().__init__(whole.in_features, whole.out_features, bias=whole.bias is not None, **_options(config, tp))
        self.parameter_roles = whole.parameter_roles

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.layer_linear(x, self.weight, self.bias)


class RowLinear(tensor_parallel.RowParallelLinear, Component):
    """A linear map split by its inputs."""

    def __init__(self, whole: Linear, config: TransformerConfig, tp: TensorParallel) -> None:
        options = _options(config, tp) | {"input_is_parallel": True, "skip_bias_add": False}
        super().__init__(whole.in_features, whole.out_features, bias=whole.bias is not None, **options)
        self.parameter_roles = whole.parameter_roles
        self.tp = tp

    def forward(self, x: Tensor) -> Tensor:
        if self.tp.size == 1:
            return self.kernels.layer_linear(x, self.weight, self.bias)
        product = self.tp.leave(self.kernels.layer_linear(x, self.weight, None))
        return product if self.bias is None else product + self.bias


class ParallelEmbedding(tensor_parallel.VocabParallelEmbedding, Component):
    """The token embedding, split by id."""

    def __init__(self, whole: Embedding, rows: int, config: TransformerConfig, tp: TensorParallel) -> None:
        super().__init__(rows, whole.embedding_dim, **_options(config, tp))
        self.parameter_roles = whole.parameter_roles
        self.tp = tp

    def forward(self, tokens: Tensor) -> Tensor:
        if self.tp.size == 1:
            return F.embedding(tokens, self.weight)
        row = tokens - self.tp.rank * len(self.weight)
        is_own = (row >= 0) & (row < len(self.weight))
        return self.tp.leave(F.embedding(row * is_own, self.weight) * is_own[:, None])


class ParallelTokenHead(tensor_parallel.ColumnParallelLinear, Component):
    """The output matrix, split by id. As in `TokenHead`, `project` may fuse its product with a loss."""

    def __init__(self, whole: Linear, rows: int, config: TransformerConfig, tp: TensorParallel) -> None:
        super().__init__(whole.in_features, rows, bias=False, **_options(config, tp))
        self.parameter_roles = whole.parameter_roles
        self.tp = tp

    def forward(self, hidden: Tensor, project: Callable[[Tensor, Tensor], Any] | None = None) -> Any:
        if project:
            return project(hidden, self.weight)
        if self.tp.size == 1:
            return self.kernels.linear(hidden, self.weight, None)
        shared = Exchange.apply(hidden, self.tp.group, identity, all_reduce)
        own = self.kernels.linear(shared, self.weight, None)
        return Exchange.apply(own.T, self.tp.group, all_gather, split).T


class _ParallelBranch(Component):
    """A mix-in for a residual branch. It splits each matrix along the dimension that its role names."""

    def __init__(self, architecture: Architecture, config: TransformerConfig, tp: TensorParallel) -> None:
        super().__init__(architecture)
        self.tp = tp
        for name, whole in list(self.named_children()):
            if isinstance(whole, Linear):
                kind = ColumnLinear if whole.parameter_roles["weight"].split == 0 else RowLinear
                setattr(self, name, kind(whole, config, tp))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return super().forward(self.tp.enter(x), context)


class ParallelAttention(_ParallelBranch, Attention):
    """Attention in which each rank has some of the heads."""


class ParallelMlp(_ParallelBranch, Mlp):
    """An MLP in which each rank has some of the inner units."""
