"""DeepSpeed's settings, and where its ZeRO stages keep each rank's share of the master weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from did_megatron.recipes.schema import Recipe

REDUCE_BUCKET = 200_000_000  # gradients that travel together


def deepspeed_config(recipe: Recipe, parameters: int) -> dict[str, Any]:
    parallel, bf16 = recipe.parallel, recipe.train.precision == "bf16"
    return {
        # Megatron's schedule runs the micro-batches, so to DeepSpeed each step() is one whole step.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": recipe.optimizer.clip_norm,
        "zero_optimization": {
            "stage": parallel.zero,
            "overlap_comm": False,
            "memory_efficient_linear": False,  # it replaces `F.linear` in the whole process, and breaks compiled graphs
            "reduce_bucket_size": min(parameters, REDUCE_BUCKET),
            "stage3_param_persistence_threshold": 8 * recipe.model.width,  # vectors stay whole
            "stage3_max_live_parameters": parameters // 8,
            "stage3_max_reuse_distance": parameters // 8,
            "stage3_prefetch_bucket_size": parameters // recipe.model.layers,
            **({"offload_optimizer": {"device": "cpu", "pin_memory": True}} if parallel.offload else {}),
        },
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the host too, and needs no build
        # Stage 1 gets its hooks from the immediate update: DeepSpeed does not start our backward passes.
        "bf16": {"enabled": bf16, "immediate_grad_update": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": parallel.reduce_precision if bf16 else "fp32",
        "timers": {"throughput": {"enabled": False}},  # it synchronises the device
    }


def let_gathered_weights_go(layer: nn.Module) -> None:
    """Autograd saves views of weights, which would keep what ZeRO-3 gathered for a layer until its backward pass.

    The layer saves where to find them instead, and by then they have been gathered again.
    """
    forward = layer.forward

    def unpack(saved: Any) -> Tensor:
        return saved if isinstance(saved, Tensor) else saved[0].detach().as_strided(*saved[1:])

    def forward_saving_references(*arguments: Any, **options: Any) -> Any:
        gathered = {parameter.data_ptr(): parameter for parameter in layer.parameters()}

        def pack(tensor: Tensor) -> Any:
            parameter = gathered.get(tensor.data_ptr())
            return tensor.detach() if parameter is None else (parameter, tensor.shape, tensor.stride())

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return forward(*arguments, **options)

    layer.forward = forward_saving_references


class Span(NamedTuple):
    """`shard[offset : offset + size]` holds a parameter's elements from `start` on."""

    shard: Tensor
    offset: int
    size: int
    start: int


class FlatPartitions:
    """Stages 1 and 2 lay a group's parameters end to end, and give each rank one stretch."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.shards: list[Tensor] = [group["params"][0] for group in optimizer.optimizer.param_groups]

    def span_of(self, parameter: Any) -> Span | None:
        if (mapping := parameter._hp_mapping) is None:
            return None
        there, here = mapping.hp_fragment_address, mapping.lp_fragment_address
        return Span(self.shards[mapping.param_group_index], there.start, there.numel, here.start)

    def refresh_live_weights(self) -> None:
        self._optimizer.update_lp_params()


class WeightPartitions:
    """Stage 3 gives each rank an equal stretch of every parameter, and pads the last."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.shards: list[Tensor] = optimizer.fp32_partitioned_groups_flat

    def span_of(self, parameter: Any) -> Span | None:
        index, offset, count = self._optimizer.grad_position[self._optimizer.get_param_id(parameter)]
        start = count * self._optimizer.dp_process_group.rank()
        return Span(self.shards[index], offset, max(0, min(count, parameter.ds_numel - start)), start)

    def refresh_live_weights(self) -> None:
        self._optimizer._partition_all_parameters()
        for index in range(len(self.shards)):
            self._optimizer._reassign_or_swap_out_partitioned_parameters(index)
