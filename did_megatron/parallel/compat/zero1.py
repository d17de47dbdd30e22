"""DeepSpeed's ZeRO-1 and its engine, on our buckets. Call `import_deepspeed` before importing this module."""

from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.constants import BFLOAT16
from deepspeed.runtime.engine import DeepSpeedEngine


class Zero1Optimizer(BF16_Optimizer):
    """ZeRO-1 around an optimizer that already holds this rank's master weights, with their reduced gradients."""

    def _setup_for_real_optimizer(self) -> None:
        """Does nothing, since the buckets have partitioned the weights."""

    def clip(self, norm: float, limit: float) -> None:
        """Scales a gradient whose global norm is `norm` down to `limit`, unless that is 0."""
        if 0 < limit < norm:
            for group in self.optimizer.param_groups:
                for master in group["params"]:
                    master.grad.mul_(limit / (norm + 1e-6))

    def step(self) -> None:
        self.optimizer.step()

    def zero_grad(self) -> None:
        """Does nothing, since a step's first gradients overwrite the last step's."""

    def destroy(self) -> None:
        """Does nothing, since it has attached nothing to the parameters."""


class Zero1Engine(DeepSpeedEngine):
    """DeepSpeed's engine with a `Zero1Optimizer`."""

    def _broadcast_model(self) -> None:
        """Does nothing, since the weights are still zero."""

    def _do_optimizer_sanity_check(self, _: Any) -> str:
        return BFLOAT16  # makes the engine call the next method, in either precision

    def _configure_bf16_optimizer(self, optimizer: torch.optim.Optimizer) -> Zero1Optimizer:
        config = self._config.bfloat16_config.model_copy(update={"enabled": True})
        options = {"dp_process_group": self.data_parallel_group, "grad_acc_dtype": torch.float32}
        return Zero1Optimizer(optimizer, self.param_names, config, self.mpu, **options)

    def allreduce_gradients(self) -> None:
        """Does nothing, since the buckets have been reduced already."""
