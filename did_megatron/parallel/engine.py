"""AdamW under DeepSpeed ZeRO-1, with an average of the weights that is sharded like the optimizer's state."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from did_megatron.parallel.megatron import MegatronModule, forward_backward
from did_megatron.parallel.world import World
from did_megatron.recipes.schema import Recipe

WEIGHTS, EMA = "weights", "ema"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def _import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    with contextlib.redirect_stdout(sys.stderr):  # its logger keeps whichever stream it finds here
        deepspeed = importlib.import_module("deepspeed")
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor` is deprecated")
    # On a CPU it would spend a minute compiling a shared-memory all-reduce.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
    return deepspeed


def _deepspeed_config(recipe: Recipe, parameters: int) -> dict[str, Any]:
    bucket = min(parameters, 200_000_000)
    return {
        # Megatron's schedule runs the micro-batches, so to DeepSpeed each step() is one whole step.
        "managed_gradient_accumulation": False,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": recipe.optimizer.clip_norm,
        "zero_optimization": {"stage": recipe.parallel.zero, "overlap_comm": False, "reduce_bucket_size": bucket},
        # Without the immediate update, a backward pass that DeepSpeed did not start leaves zero gradients.
        "bf16": {"enabled": recipe.train.precision == "bf16", "immediate_grad_update": True},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "timers": {"throughput": {"enabled": False}},  # it synchronises the device
    }


def _adamw(model: torch.nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    settings = recipe.optimizer
    groups: list[dict[str, Any]] = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    options: dict[str, Any] = {"lr": settings.lr, "betas": (settings.beta1, settings.beta2), "eps": settings.eps}
    if recipe.kernels.optimizer == "apex":
        from apex.optimizers import FusedAdam

        return FusedAdam(groups, adam_w_mode=True, **options)
    return torch.optim.AdamW(groups, fused=True, **options)


class Engine:
    def __init__(self, model: MegatronModule, recipe: Recipe, world: World) -> None:
        self.model = model.to(world.device)
        self._ranks = world.size
        self._ema_decay = recipe.train.ema_decay
        self._is_apex = recipe.kernels.optimizer == "apex"
        self._adam = _adamw(model, recipe)
        self._deepspeed = _import_deepspeed(world.device)
        config = _deepspeed_config(recipe, sum(p.numel() for p in model.parameters()))
        self._engine = self._deepspeed.initialize(model=model, optimizer=self._adam, config=config)[0]

        # DeepSpeed has replaced each group's parameters by this rank's flat fp32 shard of them.
        self._shards = [group["params"][0] for group in self._adam.param_groups]
        self.state_kinds = (WEIGHTS, *_MOMENTS, *([EMA] if self._ema_decay else []))
        # Adam would create its state lazily, too late for a checkpoint to be loaded into it.
        for shard in self._shards:
            self._adam.state[shard] = {kind: torch.zeros_like(shard) for kind in _MOMENTS}
            if self._ema_decay:
                self._adam.state[shard][EMA] = shard.detach().clone()
        self._engine.optimizer._lazy_init_hp_params_optimizer_state()
        self.continue_from(0)

    def step(self, batches: list[Any], loss_of: Callable[[Any], Tensor], lr: float) -> Tensor | None:
        """One update on the sum of all ranks' losses.

        Returns the gradient's norm before clipping, or None if it was not finite and nothing was updated.
        """
        # DeepSpeed averages gradients over the ranks.
        forward_backward(self.model, batches, lambda batch: loss_of(batch) * self._ranks)
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._engine.step()
        if not self._engine.was_step_applied():
            return None
        self._steps += 1
        if self._ema_decay:
            decay = min(self._ema_decay, (1 + self._steps) / (10 + self._steps))
            for shard in self._shards:
                self._adam.state[shard][EMA].lerp_(shard.detach(), 1 - decay)
        return self._engine.get_global_grad_norm()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model as inference will see it: averaged weights if there are any, and no dropout."""
        self._swap_averaged_weights()
        self.model.eval()
        with torch.no_grad():
            yield
        self.model.train()
        self._swap_averaged_weights()

    def _swap_averaged_weights(self) -> None:
        if not self._ema_decay:
            return
        for shard in self._shards:
            average, held = self._adam.state[shard][EMA], shard.detach().clone()
            shard.detach().copy_(average)
            average.copy_(held)
        self._engine.optimizer.update_lp_params()

    def get_state(self, parameter: Tensor, kind: str) -> Tensor:
        """One parameter's whole fp32 state of one kind. All ranks must call it."""
        if kind == WEIGHTS:
            return self._deepspeed.utils.safe_get_full_fp32_param(parameter)
        return self._deepspeed.utils.safe_get_full_optimizer_state(parameter, kind)

    def set_state(self, parameter: Tensor, kind: str, value: Tensor) -> None:
        """Takes effect at `continue_from`."""
        if kind == WEIGHTS:
            self._deepspeed.utils.safe_set_full_fp32_param(parameter, value)
        else:
            self._deepspeed.utils.safe_set_full_optimizer_state(parameter, value, kind)

    def continue_from(self, steps: int) -> None:
        self._steps = steps
        for group, shard in zip(self._adam.param_groups, self._shards, strict=True):
            if self._is_apex:
                group["step"] = steps
            else:
                self._adam.state[shard]["step"] = torch.tensor(float(steps), device=shard.device)
        self._engine.optimizer.update_lp_params()
