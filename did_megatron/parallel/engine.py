"""AdamW under DeepSpeed ZeRO, with an average of the weights that is sharded like the optimizer's state."""

import contextlib
import importlib
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from did_megatron.parallel.layout import DeepSpeedGroups, Layout
from did_megatron.parallel.megatron import BaseTransformerLayer, MegatronModule
from did_megatron.parallel.pieces import Piece
from did_megatron.parallel.pipeline import LossOf, Pack, run_schedule
from did_megatron.parallel.zero import FlatPartitions, WeightPartitions, deepspeed_config, let_gathered_weights_go
from did_megatron.recipes.schema import Recipe

WEIGHTS, EMA = "weights", "ema"
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Update(NamedTuple):
    grad_norm: float  # before clipping; NaN if the loss or the gradient was not finite
    applied: bool


def _import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    with contextlib.redirect_stdout(sys.stderr):  # its logger keeps whichever stream it finds here
        deepspeed = importlib.import_module("deepspeed")
    # On a CPU it would spend a minute compiling a shared-memory all-reduce.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # type: ignore[attr-defined]
    # It would print a report on memory among our results.
    importlib.import_module("deepspeed.runtime.bf16_optimizer").see_memory_usage = lambda *_, **__: None  # type: ignore[attr-defined]
    return deepspeed


def adamw(weights: Sequence[Tensor], recipe: Recipe) -> torch.optim.Optimizer:
    settings = recipe.optimizer
    groups: list[dict[str, Any]] = [
        {"params": [p for p in weights if p.dim() > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in weights if p.dim() == 1], "weight_decay": 0.0},
    ]
    options: dict[str, Any] = {"lr": settings.lr, "betas": (settings.beta1, settings.beta2), "eps": settings.eps}
    if recipe.kernels.optimizer == "apex":
        from apex.optimizers import FusedAdam

        return FusedAdam(groups, adam_w_mode=True, **options)
    return torch.optim.AdamW(groups, fused=True, **options)


def _deepspeed_engine(module: nn.Module, adam: torch.optim.Optimizer, recipe: Recipe, device: torch.device) -> Any:
    deepspeed = _import_deepspeed(device)
    from did_megatron.parallel.stage_one import StageOneEngine

    if recipe.parallel.zero == 3:  # gather a layer at a time, outside its compiled graph
        deepspeed.utils.set_z3_leaf_modules(module, [BaseTransformerLayer])
        for layer in module.modules():
            if isinstance(layer, BaseTransformerLayer):
                let_gathered_weights_go(layer)
    config = deepspeed_config(recipe, sum(p.numel() for p in module.parameters()))
    kind = StageOneEngine if recipe.parallel.overlaps else deepspeed.DeepSpeedEngine
    with mock.patch.object(deepspeed, "DeepSpeedEngine", kind):  # `initialize` takes no class
        return deepspeed.initialize(model=module, optimizer=adam, mpu=DeepSpeedGroups(), config=config)[0]


class _Networks(nn.ModuleList):
    """A rank's parts as one module. ZeRO 2 and 3 work only on passes that start in its `forward`."""

    def forward(self, work: LossOf, network: MegatronModule, pack: Pack) -> Tensor:
        return work(network, pack)


class Engine:
    def __init__(
        self, networks: Sequence[MegatronModule], recipe: Recipe, layout: Layout, device: torch.device
    ) -> None:
        self.networks, self._module = list(networks), _Networks(networks)
        self._overlaps, self._ema_decay = recipe.parallel.overlaps, recipe.train.ema_decay
        self._loss_scale = 1 if self._overlaps else layout.dp_size  # DeepSpeed's own reduction is an average
        self._is_apex, self._zero = recipe.kernels.optimizer == "apex", recipe.parallel.zero
        self._adam = adamw(list(self._module.parameters()), recipe)
        self._engine = _deepspeed_engine(self._module, self._adam, recipe, device)
        self._partitions = (WeightPartitions if self._zero == 3 else FlatPartitions)(self._engine.optimizer)

        self.state_kinds = (WEIGHTS, *_MOMENTS, *([EMA] if self._ema_decay else []))
        # Adam would create its state lazily, too late for a checkpoint to be loaded into it.
        for shard in self._partitions.shards:
            self._adam.state[shard] = {kind: torch.zeros_like(shard) for kind in _MOMENTS}
            if self._ema_decay:
                self._adam.state[shard][EMA] = shard.detach().clone()
        self._norm_limit = math.inf
        # DeepSpeed learns the norm and calls Adam in one go, so a step can be skipped only from in between.
        self._adam_step, self._adam.step = self._adam.step, self._step_adam_if_allowed  # type: ignore[method-assign, assignment]
        self.continue_from(0)

    def step(self, packs: Sequence[Pack], loss_of: LossOf, lr: float, norm_limit: float = math.inf) -> Update:
        """One update on the sum of all ranks' losses, unless the gradient's norm is over the limit or not finite."""

        def scaled_loss(network: MegatronModule, pack: Pack) -> Tensor:
            loss = loss_of(network, pack)
            # The 0 turns a bad loss into a bad gradient, which all ranks see.
            return loss * (self._loss_scale + 0 * loss.detach())

        if self._overlaps:
            self._engine.optimizer.expect(len(packs))
        self._run(packs, scaled_loss)
        self._norm_limit = norm_limit
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._engine.step()
        norm = self._grad_norm() if self._engine.was_step_applied() else math.nan
        if applied := norm <= norm_limit:
            self._updates += 1
            self._update_average()
        return Update(norm, applied)

    def gradients(self, packs: Sequence[Pack], loss_of: LossOf) -> list[Piece]:
        """This rank's pieces of what a step would hand to Adam, unclipped and on the host. Nothing is updated."""
        found: dict[Tensor, Tensor] = {}

        def record() -> None:
            for shard in (shard for group in self._adam.param_groups for shard in group["params"]):
                found[shard] = shard.grad.to("cpu", copy=True)

        optimizer = self._engine.optimizer
        held = self._adam.step, optimizer.clip_grad
        self._adam.step, optimizer.clip_grad = record, 0  # type: ignore[method-assign, assignment]
        try:
            self.step(packs, loss_of, 0, norm_limit=-math.inf)
        finally:
            self._adam.step, optimizer.clip_grad = held  # type: ignore[method-assign]
        for shard in set(self._partitions.shards) - set(found):  # DeepSpeed hands on nothing that is not finite
            found[shard] = torch.full(shard.shape, torch.nan)
        return list(self._pieces(found.__getitem__, with_copies=True))

    @contextlib.contextmanager
    def restoring_weights(self) -> Iterator[None]:
        held = [shard.detach().to("cpu", copy=True) for shard in self._partitions.shards]
        yield
        for shard, values in zip(self._partitions.shards, held, strict=True):
            shard.detach().copy_(values)
        self.refresh_live_weights()

    def _grad_norm(self) -> float:
        norm = float(self._engine.optimizer._global_grad_norm)
        return norm if 0 <= norm < math.inf else math.nan  # DeepSpeed's NaN is -1

    def _step_adam_if_allowed(self) -> None:
        if self._grad_norm() <= self._norm_limit:
            for group in self._adam.param_groups if self._is_apex else []:
                group["step"] = self._updates  # Apex counts calls, and DeepSpeed may make several
            self._adam_step()

    def _update_average(self) -> None:
        if self._ema_decay:
            decay = min(self._ema_decay, (1 + self._updates) / (10 + self._updates))
            for shard in self._partitions.shards:
                self._adam.state[shard][EMA].lerp_(shard.detach(), 1 - decay)

    def _run(self, packs: Sequence[Pack], loss_of: LossOf) -> None:
        run_schedule(self.networks, packs, loss_of, self._engine if self._zero > 1 else self._module)

    @torch.no_grad()
    def forward_only(self, packs: Sequence[Pack], loss_of: LossOf) -> None:
        self._run(packs, loss_of)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The model as inference will see it: averaged weights if there are any, and no dropout."""
        self._swap_averaged_weights()
        self._module.eval()
        yield
        self._module.train()
        self._swap_averaged_weights()

    def _swap_averaged_weights(self) -> None:
        if not self._ema_decay:
            return
        for shard in self._partitions.shards:
            # In slices, since a third copy might not fit.
            for live, average in zip(
                *(t.split(2**22) for t in (shard.detach(), self._adam.state[shard][EMA])), strict=True
            ):
                held = live.clone()
                live.copy_(average)
                average.copy_(held)
        self.refresh_live_weights()

    def pieces(self, kind: str, with_copies: bool = False) -> Iterator[Piece]:
        """Views of this rank's fp32 state of one kind. Without copies, the ranks' pieces cover each tensor once."""
        return self._pieces(
            Tensor.detach if kind == WEIGHTS else lambda shard: self._adam.state[shard][kind], with_copies
        )

    def _pieces(self, values_of: Callable[[Tensor], Tensor], with_copies: bool) -> Iterator[Piece]:
        for network in self.networks:
            for parameter, place in network.places:
                span = self._partitions.span_of(parameter)
                if span and (with_copies or not place.is_copy):
                    yield from place.pieces(values_of(span.shard)[span.offset :][: span.size], span.start)

    def refresh_live_weights(self) -> None:
        """Puts to use the weights that were written into the pieces. All ranks must call it."""
        self._partitions.refresh_live_weights()

    def continue_from(self, updates: int) -> None:
        """Puts to use all that was written into the pieces. All ranks must call it."""
        self._updates = updates
        for shard in self._partitions.shards:
            self._adam.state[shard]["step"] = torch.tensor(float(updates), device=shard.device)
        self.refresh_live_weights()
