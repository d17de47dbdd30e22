"""The training loop: plan, step, log, save, evaluate."""

import signal
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from did_megatron.errors import InputError, OutageError
from did_megatron.model.network import Network
from did_megatron.objectives.interface import MicroBatch
from did_megatron.seeds import derive_seed
from did_megatron.signals import StopRequest
from did_megatron.training.planning import Plan
from did_megatron.training.profiling import profiled
from did_megatron.training.run import Run
from did_megatron.training.self_check import check_fast_path
from did_megatron.training.tracking import Metrics
from did_megatron.training.validation import last_look_was_fatal, look_at_model


class StepResult(NamedTuple):
    loss_and_figure: Tensor  # this rank's share, still on its device
    grad_norm: float
    lr: float


def train(run: Run, request: StopRequest) -> int:
    """Returns the signal that stopped the run before its end, or 0."""
    steps, step = run.inputs.steps, run.start.progress.step
    if run.is_new_branch:  # from here on it needs nothing of its source
        save(run)
    if step == steps:
        run.saver.wait()
        run.tracker.say(f"the run is already complete; raise train.{run.inputs.schedule.unit} to go on")
        return 0
    with run.meter.paused():
        check_fast_path(run)
    run.tracker.start_steps()
    for plan, _ in take_steps(run, request):
        step = plan.step
    run.saver.wait()
    if step == steps:
        return 0
    stop = run.world.largest(request.number)
    run.tracker.say(f"stopped by {signal.Signals(stop).name} at step {step} of {steps}; the same command resumes")
    run.tracker.status = "KILLED"
    return stop


def take_steps(run: Run, request: StopRequest) -> Iterator[tuple[Plan, StepResult]]:
    recipe, world, steps, step = run.recipe, run.world, run.inputs.steps, run.start.progress.step
    stop, saved_step = world.largest(request.number), step
    saves_before_looking = last_look_was_fatal(run)
    plans = run.planner.plans(
        run.inputs.train, run.start.progress, steps, lambda: bool(request.number) or world.watchdog.is_impatient()
    )
    while step < steps and not stop:
        with profiled(run, step + 1):
            try:
                with world.together():
                    plan = next(plans)
                    run.saver.raise_if_failed()
            except InputError as error:
                if step > saved_step:  # a bad shard costs none of the steps before it
                    save(run)  # after a failed save, this raises again
                if isinstance(error, OutageError) and world.largest(request.number):
                    return
                raise
            step, result = plan.step, take_step(run, plan)
        run.meter.count(plan)
        run.tracker.advance()
        world.watchdog.end_startup()
        stop = world.largest(request.number)

        evaluation_due, log_due, *saves_due = (
            every and (step % every == 0 or step == steps)
            for every in (recipe.eval.every, recipe.log.every, recipe.checkpoint.every, recipe.checkpoint.keep_every)
        )
        if log_due or evaluation_due:
            metrics = measure(run, plan, result)
            with world.together():
                run.tracker.log_metrics(metrics, awaits_validation=bool(evaluation_due))
        if stop or any(saves_due) or (evaluation_due and saves_before_looking):
            saved_step = step
            save(run)
        if evaluation_due:
            with run.meter.paused():
                figures = look_at_model(run, step)
                with world.together():
                    run.tracker.log_validation(figures)
        yield plan, result


def save(run: Run) -> None:
    with run.meter.paused():
        progress, health = run.meter.progress(), run.guard.health.model_copy()
        update = {"progress": progress, "health": health, "sources": run.inputs.train.bookmarks(progress.position)}
        run.saver.start(run.start.model_copy(update=update))


def take_step(run: Run, plan: Plan) -> StepResult:
    device, tokens = run.world.device, max(int(plan.corrupted.clean.free_counts.sum()), 1)
    totals = torch.zeros(2, device=device)

    def loss_of(network: Network, batch: MicroBatch) -> Tensor:
        loss = run.objective.loss(network, batch)
        if run.layout.reports:
            totals.add_(torch.stack([loss.total.detach(), loss.figures.sum()]), alpha=1 / tokens)
        return loss.total / tokens

    # Seeding each step afresh leaves no generator state for a checkpoint to hold.
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(derive_seed(run.recipe.run.seed, "dropout", plan.step, run.layout.dropout_key))
    lr = run.inputs.schedule.lr(plan.step)
    update = run.engine.step(plan.batches, loss_of, lr, run.guard.norm_limit(plan.step))
    run.guard.review(plan, update)
    return StepResult(totals, update.grad_norm, lr)


def measure(run: Run, plan: Plan, result: StepResult) -> Metrics:
    loss, figure = run.world.gather(result.loss_and_figure).sum(0).tolist()
    metrics = {"step": plan.step, "loss": loss, run.objective.figure: figure, "grad_norm": result.grad_norm}
    metrics |= {"lr": result.lr, "skipped_steps": run.guard.health.skipped_steps, "imbalance": plan.imbalance}
    return metrics | run.meter.read()
