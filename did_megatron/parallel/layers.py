"""Megatron's sharded layers and its stack of layers, as this project uses them."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from did_megatron.parallel import megatron
from did_megatron.parallel.collectives import Exchange, all_gather, all_reduce, identity, reduce_scatter, split
from did_megatron.parallel.megatron import TransformerConfig, parallel_state, tensor_parallel


@dataclass(frozen=True)
class TensorParallel:
    """The ranks that share each matrix. The default is one rank, which needs no process group."""

    group: dist.ProcessGroup | None = None
    rank: int = 0
    size: int = 1
    splits_tokens: bool = False  # sequence parallelism: between the products, each rank holds a part of the pack

    def enter(self, x: Tensor) -> Tensor:
        """The input of column-parallel products. Done once here, and not by each, as SwiGLU has two."""
        if self.splits_tokens:
            return Exchange.apply(x, self.group, all_gather, reduce_scatter)
        return x if self.size == 1 else Exchange.apply(x, self.group, identity, all_reduce)

    def leave(self, x: Tensor) -> Tensor:
        """Adds up the parts of a row-parallel product."""
        if self.splits_tokens:
            return Exchange.apply(x, self.group, reduce_scatter, all_gather)
        return x if self.size == 1 else Exchange.apply(x, self.group, all_reduce, identity)

    def own_tokens(self, x: Tensor) -> Tensor:
        return Exchange.apply(x, self.group, split, all_gather) if self.splits_tokens else x

    def all_tokens(self, x: Tensor) -> Tensor:
        """For work that every rank then repeats."""
        return Exchange.apply(x, self.group, all_gather, split) if self.splits_tokens else x

    def agree_on_gradient(self, gradient: Tensor) -> Tensor:
        """A hook for weights that every rank holds whole.

        With the tokens split, each rank has a part of the gradient. Otherwise each has all of it, but a GPU's
        atomic additions round differently on each, and the copies would drift apart.
        """
        total = gradient.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return (total if self.splits_tokens else total / self.size).to(gradient.dtype)

    def megatron_group(self) -> dist.ProcessGroup | None:
        """Megatron reads None as the run's own group, so a whole model inside a run is given a group of one."""
        if self.group is None and parallel_state.model_parallel_is_initialized():
            return parallel_state.get_context_parallel_group()
        return self.group


@dataclass(frozen=True)
class Part:
    """Which part of the model a network is. The default is all of it."""

    tp: TensorParallel = TensorParallel()
    pp_rank: int = 0
    pp_size: int = 1
    chunk: int = 0  # with interleaving, a rank holds several runs of layers
    chunks: int = 1

    @property
    def run(self) -> int:
        """Which run of layers this is, in the order that a pack passes through them."""
        return self.chunk * self.pp_size + self.pp_rank

    @property
    def is_first(self) -> bool:
        return self.run == 0

    @property
    def is_last(self) -> bool:
        return self.run == self.chunks * self.pp_size - 1


WHOLE = Part()


def transformer_config(layers: int, width: int, heads: int, part: Part) -> TransformerConfig:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "full scope is deprecated")  # about its own default
        return TransformerConfig(
            num_layers=layers,
            hidden_size=width,
            num_attention_heads=heads,
            pipeline_model_parallel_size=part.pp_size,
            virtual_pipeline_model_parallel_size=part.chunks if part.chunks > 1 else None,
            pipeline_dtype=torch.float32,  # set again when the weights have their type
            batch_p2p_comm=False,  # batched messages swap places between two interleaved ranks
            use_cpu_initialization=True,
            gradient_accumulation_fusion=False,  # DeepSpeed owns the gradient buffers
            calculate_per_token_loss=True,  # or the schedule divides each micro-batch's loss by its own size
        )


def transformer_block(config: TransformerConfig, part: Part, layer: type, **arguments: Any) -> Any:
    """Megatron's stack of this part's layers, each built as `layer(config=config, **arguments)`."""
    specs = [megatron.ModuleSpec(layer, params=arguments)] * (config.num_layers // (part.pp_size * part.chunks))
    pipeline = parallel_state.get_pipeline_model_parallel_group() if part.pp_size > 1 else None
    return megatron.TransformerBlock(
        config,
        megatron.TransformerBlockSubmodules(specs),
        post_layer_norm=False,
        pg_collection=megatron.ProcessGroupCollection(tp=part.tp.megatron_group(), pp=pipeline),
        vp_stage=part.chunk if part.chunks > 1 else None,
    )


def _options(config: TransformerConfig, tp: TensorParallel) -> dict[str, Any]:
    # The model sets its own weights. `perform_initialization=False` would also drop the tensor-parallel marks.
    return {"config": config, "init_method": lambda weight: None, "tp_group": tp.megatron_group()}


# Megatron's own forward passes need a process group, and break a compiled graph.


class ColumnLinear(tensor_parallel.ColumnParallelLinear):
    """Its input must have passed `TensorParallel.enter`."""

    def __init__(self, config: TransformerConfig, tp: TensorParallel, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, bias=bias, **_options(config, tp))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class RowLinear(tensor_parallel.RowParallelLinear):
    def __init__(self, config: TransformerConfig, tp: TensorParallel, inputs: int, outputs: int, bias: bool) -> None:
        options = _options(config, tp)
        super().__init__(inputs, outputs, bias=bias, input_is_parallel=True, skip_bias_add=False, **options)
        self.tp = tp

    def forward(self, x: Tensor) -> Tensor:
        if self.tp.size == 1:
            return F.linear(x, self.weight, self.bias)
        product = self.tp.leave(F.linear(x, self.weight))
        return product if self.bias is None else product + self.bias


class Embedding(tensor_parallel.VocabParallelEmbedding):
    def __init__(self, config: TransformerConfig, tp: TensorParallel, rows: int, width: int) -> None:
        super().__init__(rows, width, **_options(config, tp))
        self.tp = tp

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weight) if self.tp.size == 1 else self.tp.own_tokens(super().forward(tokens))
