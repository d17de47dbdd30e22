"""Tensor and sequence parallelism: the model's matrices, replaced by Megatron's parallel layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from did_megatron.model.architecture import Architecture
from did_megatron.model.block import Attention, Context, Mlp
from did_megatron.model.modules import layer_linear
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.linear import linear
from did_megatron.parallel.collectives import Exchange, all_gather, all_reduce, identity, reduce_scatter, split
from did_megatron.parallel.compat.megatron import TransformerConfig, tensor_parallel


@dataclass(frozen=True)
class TensorParallel:
    """The ranks that share each matrix. The default is one rank, which needs no process group."""

    group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1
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


class ColumnLinear(tensor_parallel.ColumnParallelLinear):
    """A linear map split by its outputs. Its input must have passed `TensorParallel.enter`."""

    kernels = Kernels()

    def __init__(self, config: TransformerConfig, tp: TensorParallel, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, bias=bias, **_options(config, tp))

    def forward(self, x: Tensor) -> Tensor:
        return layer_linear(x, self.weight, self.bias, self.kernels)


class RowLinear(tensor_parallel.RowParallelLinear):
    """A linear map split by its inputs."""

    kernels = Kernels()

    def __init__(self, config: TransformerConfig, tp: TensorParallel, inputs: int, outputs: int, bias: bool) -> None:
        options = _options(config, tp)
        super().__init__(inputs, outputs, bias=bias, input_is_parallel=True, skip_bias_add=False, **options)
        self.tp = tp

    def forward(self, x: Tensor) -> Tensor:
        if self.tp.size == 1:
            return layer_linear(x, self.weight, self.bias, self.kernels)
        product = self.tp.leave(layer_linear(x, self.weight, None, self.kernels))
        return product if self.bias is None else product + self.bias


class ParallelEmbedding(tensor_parallel.VocabParallelEmbedding):
    """The token embedding, split by id."""

    def __init__(self, config: TransformerConfig, tp: TensorParallel, rows: int, width: int) -> None:
        super().__init__(rows, width, **_options(config, tp))
        self.tp = tp

    def forward(self, tokens: Tensor) -> Tensor:
        if self.tp.size == 1:
            return F.embedding(tokens, self.weight)
        row = tokens - self.tp.rank * len(self.weight)
        is_own = (row >= 0) & (row < len(self.weight))
        return self.tp.leave(F.embedding(row * is_own, self.weight) * is_own[:, None])


class ParallelTokenHead(ColumnLinear):
    """The output matrix, split by id. As in `TokenHead`, `project` may fuse its product with a loss."""

    def __init__(self, config: TransformerConfig, tp: TensorParallel, rows: int, width: int) -> None:
        super().__init__(config, tp, width, rows, bias=False)
        self.tp = tp

    def forward(self, hidden: Tensor, project: Callable[[Tensor, Tensor], Any] | None = None) -> Any:
        if project:
            return project(hidden, self.weight)
        if self.tp.size == 1:
            return linear(hidden, self.weight, None, self.kernels.products)
        shared = Exchange.apply(hidden, self.tp.group, identity, all_reduce)
        own = linear(shared, self.weight, None, self.kernels.products)
        return Exchange.apply(own.T, self.tp.group, all_gather, split).T


class _ParallelBranch(nn.Module):
    """Put before a residual branch's class, it splits the matrix `out` by its inputs and the others by outputs."""

    def __init__(self, architecture: Architecture, config: TransformerConfig, tp: TensorParallel) -> None:
        super().__init__(architecture)
        self.tp = tp
        for name, whole in list(self.named_children()):
            if isinstance(whole, nn.Linear):
                kind = RowLinear if name == "out" else ColumnLinear
                setattr(self, name, kind(config, tp, whole.in_features, whole.out_features, whole.bias is not None))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return super().forward(self.tp.enter(x), context)


class ParallelAttention(_ParallelBranch, Attention):
    """Attention in which each rank has some of the heads."""


class ParallelMlp(_ParallelBranch, Mlp):
    """An MLP in which each rank has some of the inner units."""
