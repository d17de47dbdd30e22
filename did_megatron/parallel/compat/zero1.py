"""ZeRO-1 on DeepSpeed's flat buffers, without its copies, and with the reduction overlapping the last backward pass.

Importing this imports DeepSpeed, which must first have been told its accelerator.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.constants import BFLOAT16
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import Tensor

from did_megatron.parallel.compat.deepspeed import counts_in_norm
from did_megatron.parallel.compat.megatron import split_dimension

# Gradients that travel together: enough to fill a link, and few enough that the first leave early.
OVERLAP_BUCKET = 2**25


@dataclass
class _Bucket:
    gradients: Tensor  # of neighbouring parameters
    parameters: int
    awaited: int = 0  # gradients that the step's passes have yet to add


class Zero1Optimizer(BF16_Optimizer):
    """ZeRO-1 for bf16 or fp32 weights: every rank sums whole gradients in fp32, and updates its own stretch."""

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
        """Says how many backward passes the step has. Each must give each parameter one gradient."""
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
        """Starts the reduction of each finished bucket, in an order that all ranks share."""
        while self.dp_process_group.size() > 1 and len(self._sent) < len(self._buckets):
            if (bucket := self._buckets[len(self._sent)]).awaited:
                return
            message = bucket.gradients.to(self.communication_data_type)
            self._sent.append((message, dist.all_reduce(message, group=self.dp_process_group, async_op=True)))

    def _finish_reduction(self) -> None:
        if any(bucket.awaited for bucket in self._buckets):
            raise RuntimeError("a parameter got no gradient: the loss must use the token head and every extra logit")
        for bucket, (message, transfer) in zip(self._buckets, self._sent, strict=False):
            transfer.wait()
            if message is not bucket.gradients:
                bucket.gradients.copy_(message)
        self._sent.clear()

    def get_gradient_for_reduction(self, parameter: Tensor) -> Tensor:
        self._finish_reduction()
        return next(gradient for own, gradient in self._gradients() if own is parameter)

    def _gradients(self) -> Iterator[tuple[Tensor, Tensor]]:
        for parameters, gradients in zip(self.bf16_groups, self.fp32_groups_gradients, strict=True):
            yield from zip(parameters, gradients, strict=True)

    @torch.no_grad()
    def step(self) -> None:
        self._finish_reduction()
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
        """The gradient's norm, summed by rows as a CPU's long sums lose digits. It is the step's one wait."""
        counts_copies = self.mpu.get_model_parallel_rank() == 0
        rows = [
            torch.linalg.vector_norm(gradient.view(-1, parameter.shape[-1]), dim=1)
            for parameter, gradient in self._gradients()
            if counts_in_norm(parameter) and (counts_copies or split_dimension(parameter) is not None)
        ]
        squares = torch.cat(rows).double().square().sum()
        if self.mpu.get_model_parallel_world_size() > 1:
            dist.all_reduce(squares, group=self.mpu.get_model_parallel_group())
        return math.sqrt(squares.item())

    def zero_grad(self) -> None:
        self.fp32_groups_has_gradients = [[False] * len(parameters) for parameters in self.bf16_groups]


class Zero1Engine(DeepSpeedEngine):
    """DeepSpeed's engine, made to use `Zero1Optimizer`."""

    def _do_optimizer_sanity_check(self, _: Any) -> str:
        return BFLOAT16  # which leads it to the next method, in either precision

    def _configure_bf16_optimizer(self, optimizer: torch.optim.Optimizer) -> Zero1Optimizer:
        return Zero1Optimizer(
            optimizer,
            self.param_names,
            self._config.bfloat16_config.model_copy(update={"enabled": True}),
            self.mpu,
            self.gradient_clipping(),
            dp_process_group=self.data_parallel_group,
            grad_acc_dtype=torch.float32,
            communication_data_type=self.communication_data_type,
        )

    def allreduce_gradients(self) -> None:
        """Does nothing, since the optimizer has sent the gradients already."""
