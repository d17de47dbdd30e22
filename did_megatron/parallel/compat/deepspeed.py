"""Imports DeepSpeed, builds its engine, and finds each rank's share of the master weights in its ZeRO stages."""

import contextlib
import importlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from did_megatron.tensor_shards import PartitionSlice


def import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    with contextlib.redirect_stdout(sys.stderr):  # its logger keeps whichever stream it finds here
        deepspeed = importlib.import_module("deepspeed")
    # On a CPU it would spend a minute compiling a shared-memory all-reduce.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
    # It would print a report on memory among our results.
    importlib.import_module("deepspeed.runtime.bf16_optimizer").see_memory_usage = lambda *_, **__: None  # type: ignore[attr-defined]
    return deepspeed


def start_engine(
    kind: Callable[..., Any], module: nn.Module, optimizer: torch.optim.Optimizer, mpu: object, config: dict[str, Any]
) -> Any:
    """Does what `deepspeed.initialize` does for our settings, but with any subclass of its engine."""
    import deepspeed

    # `check_optimizer` has tested it, so DeepSpeed need not warn that it has not.
    importlib.import_module("deepspeed.runtime.zero.utils").ZERO_SUPPORTED_OPTIMIZERS.append(type(optimizer))
    parsed = deepspeed.DeepSpeedConfig(config, mpu)
    return kind(args=None, model=module, optimizer=optimizer, mpu=mpu, config=config, config_class=parsed)


def partitioned_one_by_one(parameters: Iterator[nn.Parameter], mpu: Any, config: dict[str, Any]) -> None:
    """Hands parameters to ZeRO-3 as they come, so that only one is ever whole."""
    import deepspeed

    first: Any = next(parameters)
    options = {"data_parallel_group": mpu.get_data_parallel_group(), "dtype": first.dtype, "mpu": mpu}
    deepspeed.zero.Init(nn.ParameterList([first]), config_dict_or_path=config, **options)
    first.convert_to_zero_parameters(param_list=parameters)


def gradient_norm(zero_optimizer: Any) -> float:
    """The global norm of the step under way, before clipping, or NaN if it is not finite."""
    norm = float(zero_optimizer._global_grad_norm)
    return norm if 0 <= norm < math.inf else math.nan  # DeepSpeed's NaN is -1


def leave_out_of_norm(parameter: Any) -> None:
    """Marks a copy of a weight whose gradient another pipeline stage counts."""
    parameter.ds_pipe_replicated = True


def whole_gradient(zero_optimizer: Any, parameter: Tensor) -> Tensor:
    """An offloaded ZeRO-1's buffer for a gradient, between the step's passes and its update."""
    return zero_optimizer.get_gradient_for_reduction(parameter)


@contextlib.contextmanager
def without_clipping(zero_optimizer: Any) -> Iterator[None]:
    limit, zero_optimizer.clip_grad = zero_optimizer.clip_grad, 0
    try:
        yield
    finally:
        zero_optimizer.clip_grad = limit


class FlatPartitions:
    """The master weights of DeepSpeed's ZeRO 1 and 2: a group's parameters end to end, and a stretch a rank."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.tensors: list[Tensor] = [group["params"][0] for group in optimizer.optimizer.param_groups]

    def slice_of(self, parameter: Any) -> PartitionSlice | None:
        if (mapping := parameter._hp_mapping) is None:
            return None
        there, here = mapping.hp_fragment_address, mapping.lp_fragment_address
        return PartitionSlice(self.tensors[mapping.param_group_index], there.start, there.numel, here.start)

    def refresh_live_weights(self) -> None:
        self._optimizer.update_lp_params()


class WeightPartitions:
    """The master weights of ZeRO-3, which gives each rank an equal stretch of every parameter."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self.tensors: list[Tensor] = optimizer.fp32_partitioned_groups_flat

    def slice_of(self, parameter: Any) -> PartitionSlice | None:
        index, offset, count = self._optimizer.grad_position[self._optimizer.get_param_id(parameter)]
        start = count * self._optimizer.dp_process_group.rank()
        return PartitionSlice(self.tensors[index], offset, max(0, min(count, parameter.ds_numel - start)), start)

    def refresh_live_weights(self) -> None:
        self._optimizer._partition_all_parameters()
        for index in range(len(self.tensors)):
            self._optimizer._reassign_or_swap_out_partitioned_parameters(index)
