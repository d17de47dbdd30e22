"""ZeRO's two back ends behind one interface: our buckets for ZeRO-1, and DeepSpeed's own for the rest."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from did_megatron.core.layers import TransformerBlock
from did_megatron.parallel.buckets import Buckets, wire_type
from did_megatron.parallel.compat import deepspeed as compat
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.model_stage import ModelStage
from did_megatron.recipes.schema import REDUCE_BUCKET, Recipe


class Zero(ABC):
    """Shards the training state over the data-parallel ranks, reduces the gradients and steps the optimizer.

    The weights start at zero, with the device and type of `like`.
    """

    engine: Any  # DeepSpeed's
    partitions: "Buckets | compat.FlatPartitions | compat.WeightPartitions"  # this rank's master weights
    run_pass: Callable[..., Tensor]  # every pass must start here
    loss_scale = 1  # makes the reduced gradient a sum over the ranks

    @staticmethod
    def start(
        stages: nn.ModuleList, optimizer: torch.optim.Optimizer, recipe: Recipe, mesh: Mesh, like: Tensor
    ) -> "Zero":
        deepspeed = compat.import_deepspeed(like.device)
        deepspeed.init_distributed(deepspeed.get_accelerator().communication_backend_name())
        return (_BucketedZero if recipe.parallel.overlaps else _DeepSpeedZero)(stages, optimizer, recipe, mesh, like)

    def begin_step(self, passes: int) -> None:  # noqa: B027
        """Says how many backward passes the step has."""

    @abstractmethod
    def table_gradient(self, table: Tensor) -> Tensor:
        """The buffer with an embedding table's gradient, between `end_passes` and `update`."""

    def end_passes(self) -> None:  # noqa: B027
        """Waits for the gradients that left during the passes."""

    def squared_norm(self) -> Tensor | float:
        """This rank's share of the gradient's squared norm, if `update` needs the total."""
        return 0

    def update(self, squared_norm: float) -> None:
        """Clips the gradient and steps the optimizer, unless the gradient is not finite."""
        self.engine.step()

    @property
    def gradient_norm(self) -> float:
        """The norm before clipping, during or after `update`. It is NaN if the gradient is not finite."""
        return compat.gradient_norm(self.engine.optimizer)

    def finish_transfers(self) -> None:  # noqa: B027
        """Waits for the last update's weights, which a forward pass would otherwise wait for layer by layer."""


class _BucketedZero(Zero):
    """ZeRO-1 whose gradients leave during the backward pass, and whose weights arrive during the next forward pass."""

    partitions: Buckets

    def __init__(
        self, stages: nn.ModuleList, optimizer: torch.optim.Optimizer, recipe: Recipe, mesh: Mesh, like: Tensor
    ) -> None:
        from did_megatron.parallel.compat.zero1 import Zero1Engine

        assert mesh.data is not None
        networks: Sequence[ModelStage] = list(stages)  # type: ignore[arg-type]
        placements = dict(pair for network in networks for pair in network.placements)
        self._counted = {weight for weight, placement in placements.items() if not placement.is_replica}
        # Tensor-parallel ranks must first agree on the gradient of a weight that each holds whole.
        final = {weight for weight, one in placements.items() if mesh.tp.size == 1 or one.role.split is not None}
        groups = optimizer.param_groups
        self.partitions = Buckets(networks, groups, mesh.data, like, wire_type(recipe), final.__contains__)
        config = deepspeed_config(recipe, sum(map(Tensor.numel, placements)))
        self.engine = compat.start_engine(partial(Zero1Engine, self.partitions), stages, optimizer, mesh, config)
        self.run_pass = stages

    def begin_step(self, passes: int) -> None:
        self.partitions.expect(passes)

    def end_passes(self) -> None:
        self.partitions.finish_reduction()

    def table_gradient(self, table: Tensor) -> Tensor:
        return self.partitions.own_gradient(table)

    def squared_norm(self) -> Tensor:
        return self.partitions.squared_norm(self._counted.__contains__)

    def update(self, squared_norm: float) -> None:
        self.engine.optimizer.take_norm(math.sqrt(squared_norm))
        self.engine.step()

    def finish_transfers(self) -> None:
        self.partitions.finish_gather()


class _DeepSpeedZero(Zero):
    """ZeRO 2, ZeRO 3 and offload, on DeepSpeed's own code."""

    def __init__(
        self, stages: nn.ModuleList, optimizer: torch.optim.Optimizer, recipe: Recipe, mesh: Mesh, like: Tensor
    ) -> None:
        import deepspeed

        config = deepspeed_config(recipe, sum(parameter.numel() for parameter in stages.parameters()))
        last: Any = stages[-1]
        if last.stage.is_last and last.tied_weight is not None:
            compat.leave_out_of_norm(last.tied_weight)
        if recipe.parallel.zero == 3:  # gathers a block at a time, outside the block's compiled graph
            deepspeed.utils.set_z3_leaf_modules(stages, [TransformerBlock])
            for block in last.blocks:
                let_gathered_weights_go(block)
            compat.partitioned_one_by_one(_allocated(stages, like), mesh, config)
            stages.to(like.device)  # moves the buffers, which the engine would now leave where they are
        else:
            list(_allocated(stages, like))
        self.engine = compat.start_engine(deepspeed.DeepSpeedEngine, stages, optimizer, mesh, config)
        kind = compat.WeightPartitions if recipe.parallel.zero == 3 else compat.FlatPartitions
        self.partitions = kind(self.engine.optimizer)
        self.run_pass = self.engine if recipe.parallel.zero > 1 else stages
        self.loss_scale = mesh.dp_size  # DeepSpeed's reduction is an average

    def table_gradient(self, table: Tensor) -> Tensor:
        return compat.whole_gradient(self.engine.optimizer, table)


def _allocated(module: nn.Module, like: Tensor) -> Iterator[nn.Parameter]:
    for parameter in module.parameters():
        parameter.data = like.new_zeros(parameter.shape)
        yield parameter


def deepspeed_config(recipe: Recipe, parameters: int) -> dict[str, Any]:
    parallel = recipe.parallel
    return {
        # Megatron's schedule runs the micro-batches, so to DeepSpeed each step() is one whole step.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": recipe.optimizer.clip_norm,
        "zero_optimization": {
            "stage": parallel.zero,
            "overlap_comm": False,
            "parameter_alignment": True,  # or cuBLAS and Inductor fall back, or copy
            "memory_efficient_linear": False,  # it replaces `F.linear` in the whole process, and breaks compiled graphs
            "reduce_bucket_size": min(parameters, REDUCE_BUCKET),
            "stage3_param_persistence_threshold": 8 * recipe.model.width,  # vectors stay whole
            "stage3_max_live_parameters": parameters // 8,
            "stage3_max_reuse_distance": parameters // 8,
            "stage3_prefetch_bucket_size": parameters // recipe.model.layers,
            **({"offload_optimizer": {"device": "cpu", "pin_memory": True}} if parallel.offload else {}),
        },
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW runs on the host too, and needs no build
        "bf16": {"enabled": recipe.train.precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",  # it sums in the type that travels
        "timers": {"throughput": {"enabled": False}},  # it synchronises the device
    }


def let_gathered_weights_go(layer: nn.Module) -> None:
    """Lets ZeRO-3 free a layer's gathered weights between its forward and backward passes.

    Autograd would save views of them. The layer saves where to find them instead, once they are gathered again.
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
