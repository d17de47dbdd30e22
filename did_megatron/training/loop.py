"""The training loop: plan, step, log, save, evaluate."""

import signal
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from did_megatron.core.batch import MicroBatch
from did_megatron.core.model import Transformer
from did_megatron.core.randomness import derive_seed
from did_megatron.errors import InputError, OutageError
from did_megatron.training.batch_planner import StepPlan
from did_megatron.training.callbacks import Metrics
from did_megatron.training.profiled_steps import profiled
from did_megatron.training.run import Run
from did_megatron.training.validation import evaluate_model, last_evaluation_was_fatal


class StepResult(NamedTuple):
    loss_and_metric: Tensor  # this rank's share, still on its device
    grad_norm: float
    lr: float
    # What the ranks told each other with the norm.
    stop: bool  # whether any has been told to stop
    is_clear: bool  # whether all have their next plan, and none has news of a save


def train(run: Run, check: Callable[[Run], None]) -> int:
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
    for plan, _ in take_steps(run):
        step = plan.step
    run.saver.wait()
    if step == steps:
        return 0
    stop = run.world.largest(run.request.number)
    run.log.say(f"stopped by {signal.Signals(stop).name} at step {step} of {steps}; the same command resumes")
    return stop


def take_steps(run: Run) -> Iterator[tuple[StepPlan, StepResult]]:
    recipe, world, request = run.recipe, run.world, run.request
    steps, step = run.inputs.steps, run.start.progress.step
    stop, saved_step, is_clear = bool(world.largest(request.number)), step, False
    saves_before_evaluating = last_evaluation_was_fatal(run)
    plans = run.planner.plans(
        run.inputs.train, run.start.progress, steps, lambda: bool(request.number) or world.watchdog.is_near_timeout()
    )
    while step < steps and not stop:
        with profiled(run, step + 1):
            try:
                plan = next(plans) if is_clear else _next_on_all_or_none(run, plans)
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
        world.watchdog.note_progress()
        stop, is_clear = result.stop, result.is_clear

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


def _next_on_all_or_none(run: Run, plans: Iterator[StepPlan]) -> StepPlan:
    with run.world.together():
        plan = next(plans)
        run.saver.poll()
    return plan


def save(run: Run) -> None:
    with run.meter.paused():
        progress, health = run.meter.progress(), run.guard.health.model_copy()
        update = {"progress": progress, "health": health, "sources": run.inputs.train.bookmarks(progress.position)}
        run.saver.start(run.start.model_copy(update=update))


def take_step(run: Run, plan: StepPlan) -> StepResult:
    device, tokens = run.world.device, max(plan.free_tokens, 1)
    totals = torch.zeros(2, device=device)

    def loss_of(network: Transformer, batch: MicroBatch) -> Tensor:
        loss = run.objective.forward(network, batch)
        if run.mesh.reports:
            totals.add_(torch.stack([loss.total.detach(), loss.nats.sum()]), alpha=1 / tokens)
        return loss.total / tokens

    def notes() -> list[float]:
        is_clear = run.planner.is_ready and not run.saver.has_news
        return [run.request.number, is_clear, *run.stragglers.stop(plan.load)]

    # Seeding each step afresh leaves no generator state for a checkpoint to hold.
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(derive_seed(run.recipe.run.seed, "dropout", plan.step, run.mesh.dropout_key))
    lr = run.inputs.schedule.lr(plan.step)
    run.stragglers.start()
    update = run.engine.step(plan.batches, loss_of, lr, run.guard.norm_limit(plan.step), notes, run.planner.plan_ahead)
    run.guard.review(plan, update)
    stops, are_clear, seconds, loads = update.notes.T
    run.stragglers.review(seconds, loads)
    return StepResult(totals, update.grad_norm, lr, bool(stops.any()), bool(are_clear.all()))


def measure(run: Run, plan: StepPlan, result: StepResult) -> Metrics:
    own = torch.cat([result.loss_and_metric, torch.full_like(result.loss_and_metric[:1], plan.load)])
    losses, nats, loads = run.world.gather(own).T
    metrics = {"loss": float(losses.sum()), run.objective.metric: float(nats.sum()), "grad_norm": result.grad_norm}
    metrics |= {"lr": result.lr, "skipped_steps": run.guard.health.skipped_steps}
    return metrics | {"imbalance": float(loads.max() / loads.double().mean() - 1)} | run.meter.read()
