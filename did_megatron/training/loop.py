"""The training loop: plan, step, log, save, evaluate."""

import signal
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from did_megatron.errors import InputError, OutageError
from did_megatron.model.transformer import Transformer
from did_megatron.objectives.batches import MicroBatch
from did_megatron.seeds import derive_seed
from did_megatron.signals import StopRequest
from did_megatron.training.batch_planner import StepPlan
from did_megatron.training.callbacks import Metrics
from did_megatron.training.profiled_steps import profiled
from did_megatron.training.run import Run
from did_megatron.training.validation import evaluate_model, last_evaluation_was_fatal


class StepResult(NamedTuple):
    loss_and_metric: Tensor  # this rank's share, still on its device
    grad_norm: float
    lr: float


def train(run: Run, request: StopRequest, check: Callable[[Run], None]) -> int:
    """Trains, once `check` has passed. Returns the signal that stopped the run before its end, or 0."""
    steps, step = run.inputs.steps, run.start.progress.step
    if run.is_new_branch:  # from here on it needs nothing of its source
        save(run)
    if step == steps:
        run.saver.wait()
        run.log.say(f"the run is already complete; raise train.{run.inputs.schedule.unit} to go on")
        return 0
    with run.meter.paused():
        check(run)
    run.log.show_progress(step, steps)
    for plan, _ in take_steps(run, request):
        step = plan.step
    run.saver.wait()
    if step == steps:
        return 0
    stop = run.world.largest(request.number)
    run.log.say(f"stopped by {signal.Signals(stop).name} at step {step} of {steps}; the same command resumes")
    return stop


def take_steps(run: Run, request: StopRequest) -> Iterator[tuple[StepPlan, StepResult]]:
    recipe, world, steps, step = run.recipe, run.world, run.inputs.steps, run.start.progress.step
    stop, saved_step = world.largest(request.number), step
    saves_before_evaluating = last_evaluation_was_fatal(run)
    plans = run.planner.plans(
        run.inputs.train, run.start.progress, steps, lambda: bool(request.number) or world.watchdog.is_impatient()
    )
    while step < steps and not stop:
        with profiled(run, step + 1):
            try:
                with world.together():
                    plan = next(plans)
                    run.saver.poll()
            except InputError as error:
                if step > saved_step:  # a bad shard costs none of the steps before it
                    save(run)  # after a failed save, this raises again
                if isinstance(error, OutageError) and world.largest(request.number):
                    return
                raise
            step, result = plan.step, take_step(run, plan)
        run.meter.count(plan)
        run.log.bar.update()
        world.watchdog.end_startup()
        stop = world.largest(request.number)

        evaluation_due, log_due, *saves_due = (
            every and (step % every == 0 or step == steps)
            for every in (recipe.eval.every, recipe.log.every, recipe.checkpoint.every, recipe.checkpoint.keep_every)
        )
        if log_due or evaluation_due:
            metrics = measure(run, plan, result)
            with world.together():
                run.callbacks.on_log(step, metrics)
        if stop or any(saves_due) or (evaluation_due and saves_before_evaluating):
            saved_step = step
            save(run)
        if evaluation_due:
            with run.meter.paused():
                metrics, samples = evaluate_model(run, step)
                with world.together():
                    run.callbacks.on_eval(step, metrics, samples)
        yield plan, result


def save(run: Run) -> None:
    with run.meter.paused():
        progress, health = run.meter.progress(), run.guard.health.model_copy()
        update = {"progress": progress, "health": health, "sources": run.inputs.train.bookmarks(progress.position)}
        run.saver.start(run.start.model_copy(update=update))


def take_step(run: Run, plan: StepPlan) -> StepResult:
    device, tokens = run.world.device, max(int(plan.corrupted.clean.free_counts.sum()), 1)
    totals = torch.zeros(2, device=device)

    def loss_of(network: Transformer, batch: MicroBatch) -> Tensor:
        loss = run.objective.forward(network, batch)
        if run.layout.reports:
            totals.add_(torch.stack([loss.total.detach(), loss.nats.sum()]), alpha=1 / tokens)
        return loss.total / tokens

    # Seeding each step afresh leaves no generator state for a checkpoint to hold.
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(derive_seed(run.recipe.run.seed, "dropout", plan.step, run.layout.dropout_key))
    lr = run.inputs.schedule.lr(plan.step)
    update = run.engine.step(plan.batches, loss_of, lr, run.guard.norm_limit(plan.step))
    run.guard.review(plan, update)
    return StepResult(totals, update.grad_norm, lr)


def measure(run: Run, plan: StepPlan, result: StepResult) -> Metrics:
    loss, nats = run.world.gather(result.loss_and_metric).sum(0).tolist()
    metrics = {"loss": loss, run.objective.metric: nats, "grad_norm": result.grad_norm}
    metrics |= {"lr": result.lr, "skipped_steps": run.guard.health.skipped_steps, "imbalance": plan.imbalance}
    return metrics | run.meter.read()
