"""The interface of ZeRO's two back ends: our buckets for ZeRO-1, and DeepSpeed's own code for the other layouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from did_megatron.recipes.schema import REDUCE_BUCKET, Recipe
from did_megatron.tensor_shards import PartitionSlice

# Under ZeRO-1 a bucket is a layer, or as many layers as have this many weights. Smaller messages are all latency.
SMALLEST_BUCKET = 2**19


class Zero(ABC):
    """Shards the master weights over the data-parallel ranks, reduces the gradients and steps the optimizer."""

    engine: Any  # DeepSpeed's
    partitions: list[Tensor]  # this rank's master weights, flat and in fp32
    run_pass: Callable[..., Tensor]  # every forward pass must start here
    loss_scale = 1  # makes the reduced gradient a sum over the ranks

    @abstractmethod
    def slice_of(self, parameter: Tensor) -> PartitionSlice | None:
        """Where this rank holds its part of a parameter's master weights, if it has one."""

    @abstractmethod
    def refresh_live_weights(self) -> None:
        """Copies the master weights into the model."""

    def begin_step(self, passes: int) -> None:  # noqa: B027
        """Announces the number of backward passes in a step."""

    def end_passes(self) -> None:  # noqa: B027
        """Waits for the gradients that were sent during the passes."""

    @abstractmethod
    def table_gradient(self, table: Tensor) -> Tensor:
        """The buffer with an embedding table's gradient, between the passes and `update`."""

    def finish_transfers(self) -> None:  # noqa: B027
        """Waits for the last update's weights, which a forward pass would otherwise wait for layer by layer."""

    def squared_norm(self) -> Tensor | float:
        """This rank's share of the gradient's squared norm. It is 0 if the back end computes the norm by itself."""
        return 0

    @abstractmethod
    def update(self, squared_norm: float, clip_norm: float, may_step: Callable[[float], bool]) -> float:
        """Clips the gradient, and steps the optimizer if `may_step` accepts the norm before clipping.

        Takes the sum of all ranks' `squared_norm`. Returns the norm, or NaN if it is not finite.
        """


def wire_type(recipe: Recipe) -> torch.dtype:
    """The type in which gradients are sent. DeepSpeed's own reductions sum in that type, so they always get fp32."""
    is_halved = recipe.parallel.overlaps and recipe.parallel.reduce_precision == recipe.train.precision == "bf16"
    return torch.bfloat16 if is_halved else torch.float32


def deepspeed_config(recipe: Recipe, parameters: int) -> dict[str, Any]:
    return {
        # Megatron's schedule runs the micro-batches, so to DeepSpeed each step() is one whole step.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": recipe.optimizer.clip_norm,
        "zero_optimization": {
            "stage": recipe.parallel.zero,
            "overlap_comm": False,
            "parameter_alignment": True,  # cuBLAS and Inductor are slower on unaligned weights
            "memory_efficient_linear": False,  # it replaces `F.linear` in the whole process, and breaks compiled graphs
            "reduce_bucket_size": min(parameters, REDUCE_BUCKET),
            "stage3_param_persistence_threshold": 8 * recipe.model.width,  # vectors stay whole
            "stage3_max_live_parameters": parameters // 8,
            "stage3_max_reuse_distance": parameters // 8,
            "stage3_prefetch_bucket_size": parameters // recipe.model.layers,
            **({"offload_optimizer": {"device": "cpu", "pin_memory": True}} if recipe.parallel.offload else {}),
        },
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the host too, and needs no build
        "bf16": {"enabled": recipe.train.precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",  # DeepSpeed sums in the type that it sends
        "timers": {"throughput": {"enabled": False}},  # the timer synchronises the device
    }
