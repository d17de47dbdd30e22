"""megatron-core's parts as this project uses them. Importing this module needs no GPU and no process group."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # it warns at length about optional packages that we do not use
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.transformer import multi_token_prediction  # noqa: F401  (or the first step imports it, loudly)
    from megatron.core.transformer.module import MegatronModule
    from megatron.core.transformer.spec_utils import ModuleSpec
    from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
    from megatron.core.transformer.transformer_config import TransformerConfig
    from megatron.core.transformer.transformer_layer import BaseTransformerLayer

__all__ = ["BaseTransformerLayer", "MegatronModule", "ModelType", "TransformerConfig"]


def _leave_empty(weight: Tensor) -> None:
    """The model sets its own weights. `perform_initialization=False` would also drop the tensor-parallel marks."""


def transformer_config(layers: int, width: int, heads: int) -> TransformerConfig:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "full scope is deprecated")  # about its own default
        return TransformerConfig(
            num_layers=layers,
            hidden_size=width,
            num_attention_heads=heads,
            use_cpu_initialization=True,
            gradient_accumulation_fusion=False,  # DeepSpeed owns the gradient buffers
            calculate_per_token_loss=True,  # or the schedule divides each micro-batch's loss by its own size
        )


def _process_groups() -> ProcessGroupCollection:
    if parallel_state.model_parallel_is_initialized():
        return ProcessGroupCollection.use_mpu_process_groups()
    return ProcessGroupCollection(tp=None, pp=None)


def transformer_block(config: TransformerConfig, layer: type, **arguments: Any) -> TransformerBlock:
    """Megatron's stack of layers, each built as `layer(config=config, **arguments)`, with no final norm."""
    layers = TransformerBlockSubmodules([ModuleSpec(layer, params=arguments)] * config.num_layers)
    return TransformerBlock(config, layers, post_layer_norm=False, pg_collection=_process_groups())


# Megatron's own forward passes need a process group and break a compiled graph. An unsharded layer needs neither.


class ColumnLinear(tensor_parallel.ColumnParallelLinear):
    def __init__(self, config: TransformerConfig, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(
            inputs, outputs, config=config, init_method=_leave_empty, bias=bias, tp_group=_process_groups().tp
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.output_size_per_partition == self.output_size:
            return F.linear(x, self.weight, self.bias)
        return super().forward(x)[0]


class RowLinear(tensor_parallel.RowParallelLinear):
    def __init__(self, config: TransformerConfig, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(
            inputs,
            outputs,
            config=config,
            init_method=_leave_empty,
            bias=bias,
            input_is_parallel=True,
            skip_bias_add=False,
            tp_group=_process_groups().tp,
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.input_size_per_partition == self.input_size:
            return F.linear(x, self.weight, self.bias)
        return super().forward(x)[0]


class Embedding(tensor_parallel.VocabParallelEmbedding):
    def __init__(self, config: TransformerConfig, rows: int, width: int) -> None:
        super().__init__(rows, width, config=config, init_method=_leave_empty, tp_group=_process_groups().tp)

    def forward(self, tokens: Tensor) -> Tensor:
        if self.num_embeddings_per_partition == self.num_embeddings:
            return F.embedding(tokens, self.weight)
        return super().forward(tokens)


class _TorchWithoutCuda:
    """Stands in for `torch` inside Megatron's schedules alone, which count tokens in a CUDA tensor."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    @staticmethod
    def zeros(*size: Any, **options: Any) -> Tensor:
        return torch.zeros(*size, **{**options, "device": "cpu"})


def start_megatron(device: torch.device) -> None:
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    schedules.torch = _TorchWithoutCuda() if device.type == "cpu" else torch


def forward_backward(model: MegatronModule, batches: list[Any], loss_of: Callable[[Any], Tensor]) -> None:
    """Accumulates the gradient of the sum of `loss_of(batch)` through Megatron's schedule."""
    no_tokens = torch.zeros((), dtype=torch.int)

    def forward_step(remaining: Any, _: MegatronModule) -> tuple[Tensor, Callable[[Tensor], Any]]:
        return loss_of(next(remaining)), lambda loss: (loss, no_tokens, None)

    schedules.get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=iter(batches),
        model=model,
        num_microbatches=len(batches),
        seq_length=None,
        micro_batch_size=1,
    )
