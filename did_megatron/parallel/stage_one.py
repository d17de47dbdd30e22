"""ZeRO-1 on DeepSpeed's flat buffers, without its copies, and with the reduction overlapping the last backward pass.

Importing this imports DeepSpeed, which must first have been told its accelerator.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.constants import BFLOAT16
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import Tensor

# Gradients that travel together: enough to fill a link, and few enough that the first leave early.
OVERLAP_BUCKET = 2**25


@dataclass
class _Bucket:
    gradients: Tensor  # of neighbouring parameters
    parameters: int
    awaited: int = 0  # gradients that the step's passes have yet to add


class StageOneOptimizer(BF16_Optimizer):
    """Every rank sums whole gradients in fp32, and updates its stretch of the weights. They may be bf16 or fp32."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._buckets: list[_Bucket] = []  # in the order of a backward pass, with the vectors last
        self._bucket_of: dict[Tensor, _Bucket] = {}
        for parameters, flat in zip(self.bf16_groups, self.fp32_groups_actual_gradients_flat, strict=True):
            end, members = len(flat), []
            for parameter in reversed(parameters):
                members.append(parameter)
                if (size := sum(map(Tensor.numel, members))) >= OVERLAP_BUCKET or size == end:
                    self._buckets.append(_Bucket(flat[end - size : end], len(members)))
                    self._bucket_of |= dict.fromkeys(members, self._buckets[-1])
                    end, members = end - size, []
        self._sent: list[tuple[Tensor, Any]] = []

    def expect(self, passes: int) -> None:
        """Each backward pass gives each parameter one gradient."""
        for bucket in self._buckets:
            bucket.awaited = passes * bucket.parameters

    def accumulate_hp_grads_and_remove_lp(self, parameter: Tensor, group: int, index: int) -> None:
        assert parameter.grad is not None
        total, started = self.fp32_groups_gradients[group][index], self.fp32_groups_has_gradients[group]
        # The step's first gradient overwrites the last step's, so the buffers are never cleared.
        (total.add_ if started[index] else total.copy_)(parameter.grad.flatten())
        parameter.grad, started[index] = None, True
        self._bucket_of[parameter].awaited -= 1
        self._send_finished_buckets()

    def _send_finished_buckets(self) -> None:
        """Always in one order, which the ranks must share."""
        while self.dp_process_group.size() > 1 and len(self._sent) < len(self._buckets):
            if (bucket := self._buckets[len(self._sent)]).awaited:
                return
            message = bucket.gradients.to(self.communication_data_type)
            self._sent.append((message, dist.all_reduce(message, group=self.dp_process_group, async_op=True)))

    @torch.no_grad()
    def step(self) -> None:
        if any(bucket.awaited for bucket in self._buckets):
            raise RuntimeError("a backward pass did not give each parameter exactly one gradient")
        for bucket, (message, transfer) in zip(self._buckets, self._sent, strict=False):
            transfer.wait()
            if message is not bucket.gradients:
                bucket.gradients.copy_(message)
        self._sent.clear()
        self._global_grad_norm = norm = self._norm()
        self.overflow = not math.isfinite(norm)
        if self.overflow:
            return
        for shard, gradient in zip(
            self.fp32_groups_flat_partition, self.fp32_groups_gradient_flat_partition, strict=True
        ):
            shard.grad = gradient.mul_(self.clip_grad / (norm + 1e-6)) if 0 < self.clip_grad < norm else gradient
        self.optimizer.step()
        self.update_lp_params()

    def _norm(self) -> float:
        """The step's one wait for the device. Row by row, as a CPU's long sums in fp32 lose digits."""
        counts_copies = self.mpu.get_model_parallel_rank() == 0
        rows = [
            torch.linalg.vector_norm(gradient.view(-1, parameter.shape[-1]), dim=1)
            for parameters, gradients in zip(self.bf16_groups, self.fp32_groups_gradients, strict=True)
            for parameter, gradient in zip(parameters, gradients, strict=True)
            if counts_copies or getattr(parameter, "tensor_model_parallel", False)
        ]
        squares = torch.cat(rows).double().square().sum()
        if self.mpu.get_model_parallel_world_size() > 1:
            dist.all_reduce(squares, group=self.mpu.get_model_parallel_group())
        return math.sqrt(squares.item())

    def zero_grad(self) -> None:
        self.fp32_groups_has_gradients = [[False] * len(parameters) for parameters in self.bf16_groups]


class StageOneEngine(DeepSpeedEngine):
    def _do_optimizer_sanity_check(self, _: Any) -> str:
        return BFLOAT16  # which leads it to the next method, in either precision

    def _configure_bf16_optimizer(self, adam: torch.optim.Optimizer) -> StageOneOptimizer:
        return StageOneOptimizer(
            adam,
            self.param_names,
            self._config.bfloat16_config.model_copy(update={"enabled": True}),
            self.mpu,
            self.gradient_clipping(),
            dp_process_group=self.data_parallel_group,
            grad_acc_dtype=torch.float32,
            communication_data_type=self.communication_data_type,
        )

    def allreduce_gradients(self) -> None:
        """The optimizer has sent them already."""
