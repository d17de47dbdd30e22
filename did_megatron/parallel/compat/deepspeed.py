"""Starts DeepSpeed, and runs ZeRO-2, ZeRO-3 and offload on its own code."""

import contextlib
import importlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from did_megatron.core.model import TransformerBlock
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.model_stage import Stages
from did_megatron.parallel.zero import Zero, deepspeed_config
from did_megatron.recipes.schema import Recipe
from did_megatron.tensor_shards import PartitionSlice


def import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    with contextlib.redirect_stdout(sys.stderr):  # its logger keeps whichever stream it finds here
        deepspeed = importlib.import_module("deepspeed")
    # On a CPU, DeepSpeed would spend a minute compiling a shared-memory all-reduce.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
    # It would also print a report on memory among our results.
    importlib.import_module("deepspeed.runtime.bf16_optimizer").see_memory_usage = lambda *_, **__: None  # type: ignore[attr-defined]
    return deepspeed


def start_engine(kind: Callable[..., Any], stages: Stages, optimizer: Any, mesh: Mesh, config: dict[str, Any]) -> Any:
    """Does what `deepspeed.initialize` does for our settings, but with any subclass of its engine."""
    import deepspeed

    # `check_optimizer` has tested the optimizer, so DeepSpeed need not warn that it is untested.
    importlib.import_module("deepspeed.runtime.zero.utils").ZERO_SUPPORTED_OPTIMIZERS.append(type(optimizer))
    parsed = deepspeed.DeepSpeedConfig(config, mesh)
    return kind(args=None, model=stages, optimizer=optimizer, mpu=mesh, config=config, config_class=parsed)


class _GatedOptimizer(Optimizer):
    """Wraps an optimizer, and steps it only if `may_step` agrees.

    DeepSpeed computes the gradient's norm and steps the optimizer in one call. This is the only place between the two.
    """

    def __init__(self, inner: Optimizer, may_step: Callable[[], bool]) -> None:
        vars(self).update(_inner=inner, _may_step=may_step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)  # DeepSpeed replaces `param_groups`

    def step(self) -> None:  # type: ignore[override]
        if self._may_step():
            self._inner.step()


class DeepSpeedZero(Zero):
    """ZeRO-2, or ZeRO-1 with offload. A group's parameters lie end to end, and each rank has one contiguous part."""

    def __init__(self, stages: Stages, optimizer: Optimizer, recipe: Recipe, mesh: Mesh, like: Tensor) -> None:
        import deepspeed

        config = deepspeed_config(recipe, sum(map(Tensor.numel, stages.parameters())))
        last = stages.networks[-1]
        if last.stage.is_last and last.tied_weight is not None:
            last.tied_weight.ds_pipe_replicated = True  # the first stage counts this gradient in the norm
        self._allocate(stages, like, mesh, config)
        gated = _GatedOptimizer(optimizer, lambda: self._may_step(self._gradient_norm()))
        self.engine = start_engine(deepspeed.DeepSpeedEngine, stages, gated, mesh, config)
        if recipe.parallel.pp > 1:
            _reduce_the_norm_once(self.engine.optimizer)
        self.partitions = [partition for group in optimizer.param_groups for partition in group["params"]]
        self.run_pass = self.engine if recipe.parallel.zero > 1 else stages
        self.loss_scale = mesh.dp_size  # DeepSpeed's reduction is an average

    def slice_of(self, parameter: Any) -> PartitionSlice | None:
        if (mapping := parameter._hp_mapping) is None:
            return None
        master = mapping.hp_fragment_address
        partition = self.partitions[mapping.param_group_index]
        return PartitionSlice(partition, master.start, master.numel, mapping.lp_fragment_address.start)

    def refresh_live_weights(self) -> None:
        self.engine.optimizer.update_lp_params()

    def table_gradient(self, table: Tensor) -> Tensor:
        return self.engine.optimizer.get_gradient_for_reduction(table)

    def update(self, squared_norm: float, clip_norm: float, may_step: Callable[[float], bool]) -> float:
        self._may_step = may_step
        self.engine.optimizer.clip_grad = clip_norm
        self.engine.step()
        return self._gradient_norm() if self.engine.was_step_applied() else math.nan

    def _gradient_norm(self) -> float:
        norm = float(self.engine.optimizer._global_grad_norm)
        return norm if 0 <= norm < math.inf else math.nan  # DeepSpeed writes -1 for NaN

    def _allocate(self, stages: Stages, like: Tensor, mesh: Mesh, config: dict[str, Any]) -> None:
        list(_allocated(stages, like))


class DeepSpeedZero3(DeepSpeedZero):
    """ZeRO-3. Each rank has an equal part of every parameter, and a block is gathered just before it runs."""

    def __init__(self, stages: Stages, optimizer: Optimizer, recipe: Recipe, mesh: Mesh, like: Tensor) -> None:
        super().__init__(stages, optimizer, recipe, mesh, like)
        self.partitions = self.engine.optimizer.fp32_partitioned_groups_flat
        for block in stages.networks[0].blocks:
            _save_references_to_weights(block)

    def slice_of(self, parameter: Any) -> PartitionSlice | None:
        optimizer = self.engine.optimizer
        index, offset, count = optimizer.grad_position[optimizer.get_param_id(parameter)]
        start = count * optimizer.dp_process_group.rank()
        return PartitionSlice(self.partitions[index], offset, max(0, min(count, parameter.ds_numel - start)), start)

    def refresh_live_weights(self) -> None:
        self.engine.optimizer._partition_all_parameters()
        for index in range(len(self.partitions)):
            self.engine.optimizer._reassign_or_swap_out_partitioned_parameters(index)

    def _allocate(self, stages: Stages, like: Tensor, mesh: Mesh, config: dict[str, Any]) -> None:
        """Partitions each parameter as soon as it is allocated, so that only one is ever whole."""
        import deepspeed

        deepspeed.utils.set_z3_leaf_modules(stages, [TransformerBlock])  # keeps the gathers out of compiled graphs
        parameters = _allocated(stages, like)
        first: Any = next(parameters)
        options = {"data_parallel_group": mesh.get_data_parallel_group(), "dtype": like.dtype, "mpu": mesh}
        deepspeed.zero.Init(nn.ParameterList([first]), config_dict_or_path=config, **options)
        first.convert_to_zero_parameters(param_list=parameters)
        stages.to(like.device)  # moves the buffers, which the engine would now leave where they are


def _allocated(stages: Stages, like: Tensor) -> Iterator[nn.Parameter]:
    for parameter in stages.parameters():
        parameter.data = like.new_zeros(parameter.shape)
        yield parameter


def _reduce_the_norm_once(offloaded: Any) -> None:
    """DeepSpeed sums each parameter group's norm over the pipeline. That hangs if its stages have unequally many."""
    parameters = [parameter for group in offloaded.params_in_partition for parameter in group]
    offloaded.scaled_global_norm = lambda: offloaded.complete_grad_norm_calculation_for_cpu_offload(parameters)


def _save_references_to_weights(block: nn.Module) -> None:
    """Lets ZeRO-3 free a block's gathered weights between its forward and backward passes.

    Autograd would save views of the weights, which keep them alive. It now saves where to find them again.
    """
    during_forward = contextlib.ExitStack()

    def unpack(saved: Any) -> Tensor:
        return saved if isinstance(saved, Tensor) else saved[0].detach().as_strided(*saved[1:])

    def begin_forward(*_: object) -> None:
        gathered = {parameter.data_ptr(): parameter for parameter in block.parameters()}

        def pack(tensor: Tensor) -> Any:
            parameter = gathered.get(tensor.data_ptr())
            return tensor.detach() if parameter is None else (parameter, tensor.shape, tensor.stride())

        during_forward.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))

    # These run inside DeepSpeed's hooks: after it has gathered the weights, and before it releases them.
    block.register_forward_pre_hook(begin_forward)
    block.register_forward_hook(lambda *_: during_forward.close(), prepend=True, always_call=True)
