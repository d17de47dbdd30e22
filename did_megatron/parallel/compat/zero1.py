"""DeepSpeed's ZeRO-1 and its engine, made to use our partition.

Importing this imports DeepSpeed, which must first have been told its accelerator.
"""

import math
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.constants import BFLOAT16
from deepspeed.runtime.engine import DeepSpeedEngine

from did_megatron.parallel.buckets import Buckets


class Zero1Optimizer(BF16_Optimizer):
    """ZeRO-1 for bf16 or fp32 weights: each rank updates its own part of every bucket."""

    def __init__(self, buckets: Buckets, *arguments: Any, **options: Any) -> None:
        self._buckets = buckets
        super().__init__(*arguments, **options)

    def _setup_for_real_optimizer(self) -> None:
        for group in self.optimizer.param_groups:
            group["params"] = self._buckets.masters_of(group["params"])

    def take_norm(self, norm: float) -> None:
        """Takes the norm of the whole gradient, which the step then clips by."""
        self._global_grad_norm, self.overflow = norm, not math.isfinite(norm)

    def step(self) -> None:
        if self.overflow:
            return
        if 0 < self.clip_grad < (norm := self._global_grad_norm):
            for master in self._buckets.tensors:
                assert master.grad is not None
                master.grad.mul_(self.clip_grad / (norm + 1e-6))
        self.optimizer.step()
        self._buckets.start_gather()

    def zero_grad(self) -> None:
        """Does nothing, since a step's first gradients overwrite the last step's."""

    def destroy(self) -> None:
        """Does nothing, since it has hung nothing of DeepSpeed's on the parameters."""


class Zero1Engine(DeepSpeedEngine):
    """DeepSpeed's engine, made to use `Zero1Optimizer`."""

    def __init__(self, buckets: Buckets, **options: Any) -> None:
        self._buckets = buckets
        super().__init__(**options)

    def _broadcast_model(self) -> None:
        """Does nothing, since the weights are still zero."""

    def _do_optimizer_sanity_check(self, _: Any) -> str:
        return BFLOAT16  # which leads it to the next method, in either precision

    def _configure_bf16_optimizer(self, optimizer: torch.optim.Optimizer) -> Zero1Optimizer:
        return Zero1Optimizer(
            self._buckets,
            optimizer,
            self.param_names,
            self._config.bfloat16_config.model_copy(update={"enabled": True}),
            self.mpu,
            self.gradient_clipping(),
            dp_process_group=self.data_parallel_group,
            grad_acc_dtype=torch.float32,
        )

    def allreduce_gradients(self) -> None:
        """Does nothing, since the buckets have been sent already."""
