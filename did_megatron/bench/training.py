"""`did bench train`: times a training step."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from did_megatron.bench import BARE, BASELINE, MASKED, OURS
from did_megatron.bench.timing import Benchmark, Variant, WorkDone
from did_megatron.core.model import Transformer
from did_megatron.diagnostics.kernel_check import check_fast_path
from did_megatron.diagnostics.paper_algorithm import PaperKernels
from did_megatron.initialization import initialize_weights
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.pointwise import without_dropout
from did_megatron.optim import build_optimizer
from did_megatron.optim.layer_matrices import LayerMatrices
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.world import World
from did_megatron.recipes.schema import Recipe
from did_megatron.signals import StopRequest
from did_megatron.tensor_shards import placements_of
from did_megatron.training.batch_planner import BatchPlanner, StepPlan
from did_megatron.training.inputs import Inputs
from did_megatron.training.loop import take_steps
from did_megatron.training.run import opened_run

_CHECKED_STEPS, _STEPS_A_TURN = 2, 3


def _work(plans: list[StepPlan]) -> WorkDone:
    return WorkDone(sum(plan.clean_tokens for plan in plans), sum(plan.flops for plan in plans), len(plans))


class _Trainer:
    """A variant that runs the loop of `did train`."""

    def __init__(self, recipe: Recipe, world: World, stack: contextlib.ExitStack) -> None:
        self.run = stack.enter_context(opened_run(recipe, world, StopRequest(), quiet=True))
        check_fast_path(self.run)
        self._steps = take_steps(self.run)
        with without_dropout(self.run.engine.networks[0]):
            results = [result for _, result in itertools.islice(self._steps, _CHECKED_STEPS)]
        self.curve = [value for result in results for value in (float(result.loss_and_metric[0]), result.grad_norm)]

    def next_turn(self) -> Callable[[], WorkDone]:
        return lambda: _work([plan for plan, _ in itertools.islice(self._steps, _STEPS_A_TURN)])


class _WithoutEngine:
    """A model with the trainer's first weights, and the trainer's batches."""

    def __init__(self, inputs: Inputs, kernels: Kernels, device: torch.device) -> None:
        recipe, self._inputs, self._device = inputs.recipe, inputs, device
        self.network = Transformer(inputs.architecture, kernels, recipe.train.activation_checkpointing)
        initialize_weights(self.network, recipe.run.seed)
        self.network.to(device)
        self._objective = inputs.objective
        planner, size = (
            BatchPlanner(recipe, self._objective, self.network, Mesh(recipe.parallel), device),
            recipe.train.batch_size or 0,
        )
        self._plans = (planner.plan(inputs.train, number + 1, number * size) for number in itertools.count())

    def _optimizer_of(self, weights: list[Tensor]) -> torch.optim.Optimizer:
        recipe, placements = self._inputs.recipe, [placement for _, placement in placements_of(self.network)]
        like = weights[0].new_empty(0, dtype=torch.bfloat16 if recipe.train.precision == "bf16" else torch.float32)
        roles = {weight: placement.role for weight, placement in zip(weights, placements, strict=True)}
        return build_optimizer(recipe, roles, LayerMatrices(zip(weights, placements, strict=True), like))

    def _backward(self, plan: StepPlan, autocast: bool) -> Tensor:
        self.network.zero_grad()
        total, tokens = torch.zeros((), device=self._device), max(1, plan.free_tokens)
        for batch in plan.batches:
            with torch.autocast(self._device.type, torch.bfloat16, enabled=autocast):
                loss = self._objective.forward(self.network, batch).total / tokens
            loss.backward()
            total += loss.detach()
        return total


class _Baseline(_WithoutEngine):
    """The paper's algorithm in a plain loop: targets, autocast, clipping, fused AdamW and the EMA."""

    def __init__(self, inputs: Inputs, kernels: Kernels, device: torch.device) -> None:
        super().__init__(inputs, PaperKernels(kernels.attention, norm=kernels.norm), device)
        self.adam = self._optimizer_of(list(self.network.parameters()))
        self._weights = [weight.detach() for weight in self.network.parameters()]
        self._ema = [weight.clone() for weight in self._weights if inputs.recipe.train.ema_decay]
        self.curve: list[float] = []
        with without_dropout(self.network):
            for _ in range(_CHECKED_STEPS):
                self._step()

    def _step(self) -> StepPlan:
        recipe, plan = self._inputs.recipe, next(self._plans)
        loss = self._backward(plan, autocast=recipe.train.precision == "bf16")
        norm = nn.utils.clip_grad_norm_(self.network.parameters(), recipe.optimizer.clip_norm or math.inf)
        for group in self.adam.param_groups:
            group["lr"] = self._inputs.schedule.lr(plan.step)
        self.adam.step()
        if decay := recipe.train.ema_decay:
            torch._foreach_lerp_(self._ema, self._weights, 1 - decay)
        self.curve += [loss.item(), norm.item()]
        return plan

    def next_turn(self) -> Callable[[], WorkDone]:
        return lambda: _work([self._step() for _ in range(_STEPS_A_TURN)])


class _Bare(_WithoutEngine):
    """A variant that runs our kernels on batches made beforehand, with no engine, clipping, EMA or log."""

    def __init__(self, inputs: Inputs, kernels: Kernels, device: torch.device) -> None:
        super().__init__(inputs, kernels, device)
        # In fp32 these are the weights themselves, and the copies in a step do nothing.
        self._masters = [weight.detach() for weight in self.network.parameters()]
        if inputs.recipe.train.precision == "bf16":
            self.network.bfloat16()
        self._adam = self._optimizer_of(self._masters)
        self._take(list(itertools.islice(self._plans, _CHECKED_STEPS)))

    def _take(self, plans: list[StepPlan]) -> WorkDone:
        for plan in plans:
            for group in self._adam.param_groups:
                group["lr"] = self._inputs.schedule.lr(plan.step)
            self._backward(plan, autocast=False)
            for master, weight in zip(self._masters, self.network.parameters(), strict=True):
                assert weight.grad is not None
                master.grad = weight.grad.float()
            self._adam.step()
            self._adam.zero_grad()
            torch._foreach_copy_([weight.detach() for weight in self.network.parameters()], self._masters)
        return _work(plans)

    def next_turn(self) -> Callable[[], WorkDone]:
        return functools.partial(self._take, list(itertools.islice(self._plans, _STEPS_A_TURN)))


def _disagreement(ours: _Trainer, baseline: _Baseline) -> float:
    """The largest relative difference in a step's loss or gradient norm, or in Adam's first moment.

    That moment is a weighted sum of the steps' gradients.
    """
    network = baseline.network
    moments = (
        placement.shards(baseline.adam.state[weight]["exp_avg"].view(-1))
        for weight, placement in placements_of(network)
    )
    expected, squares = {shard.name: shard for shards in moments for shard in shards}, torch.zeros(2)
    for shard in ours.run.engine.state.shards("exp_avg"):
        other = shard._replace(values=torch.empty_like(shard.values))
        other.copy_overlap(expected[shard.name])
        squares += torch.stack([(shard.values - other.values).square().sum(), other.values.square().sum()]).cpu()
    ours_curve, their_curve = torch.tensor(ours.curve), torch.tensor(baseline.curve)
    errors = (ours_curve - their_curve).abs() / their_curve.abs().clamp(min=1e-9)
    return float(torch.maximum(errors.max(), (squares[0] / squares[1].clamp(min=1e-30)).sqrt()))


def benchmark(inputs: Inputs, kernels: Kernels, world: World, stack: contextlib.ExitStack) -> Benchmark:
    recipe = inputs.recipe
    masked = recipe.changed({"objective.name": "masked", "run.dir": f"{recipe.run.dir}-masked"})
    variants: dict[str, Callable[[], Variant]] = {
        OURS: functools.partial(_Trainer, recipe, world, stack),
        BASELINE: functools.partial(_Baseline, inputs, kernels, world.device),
        MASKED: functools.partial(_Trainer, masked, world, stack),
        BARE: functools.partial(_Bare, inputs, kernels, world.device),
    }
    tolerance = 0.1 if recipe.train.precision == "bf16" else 0.001
    return Benchmark(variants, _disagreement, "two steps' losses and gradients", tolerance)
