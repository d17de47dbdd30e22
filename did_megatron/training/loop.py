"""The training loop: plan, step, log, save, evaluate."""

import contextlib
import itertools
import math
import signal
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from did_megatron.checkpoints.store import remove_leftovers
from did_megatron.core.batch import MicroBatch
from did_megatron.core.model import Transformer
from did_megatron.core.randomness import derive_seed
from did_megatron.errors import InputError, OutageError, describe
from did_megatron.parallel.engine import Update
from did_megatron.parallel.layer_figures import LayerFigures
from did_megatron.profiler import profiling
from did_megatron.training.batch_planner import StepPlan
from did_megatron.training.callbacks import Metrics
from did_megatron.training.run import Run
from did_megatron.training.validation import evaluate_model, last_evaluation_was_fatal, owes_last_validation


class StepResult(NamedTuple):
    loss_and_metric: Tensor  # this rank's share, still on its device
    grad_norm: float
    lr: float
    stop: bool  # whether any rank has been told to stop
    all_ready: bool  # whether every rank has its next plan and no save to report, so that none need wait for the others
    layers: Metrics  # the layers' figures, if they were measured


def train(run: Run, check: Callable[[Run], None]) -> int:
    """Trains, once `check` has passed. Returns the signal that stopped the run before its end, or 0."""
    steps = run.inputs.steps
    if run.is_new_branch:  # after this save the branch no longer needs its source
        save(run)
    if run.meter.step == steps:
        run.log.say(f"the run is already complete; raise train.{run.inputs.schedule.unit} to go on")
        if owes_last_validation(run):
            _evaluate(run, steps)
    else:
        with run.meter.paused():
            check(run)
        run.log.show_progress(run.meter.step, steps)
        for _ in take_steps(run):
            pass
    run.saver.wait()
    if run.recipe.checkpoint.mirror:
        _wait_for_mirror(run)
    if run.meter.step == steps:
        return 0
    stop = signal.Signals(run.world.largest(run.request.number))
    run.log.say(f"stopped by {stop.name} at step {run.meter.step} of {steps}; the same command resumes")
    return stop.value


def _wait_for_mirror(run: Run) -> None:
    """All ranks wait, since a launcher ends the others soon after one exits. A new signal ends the wait."""
    uploader = run.saver.uploader
    was_stopping = run.world.largest(run.request.number)
    rounds = uploader.finishing(run.recipe.parallel.timeout) if uploader else iter(())
    for count in itertools.count():
        is_uploading = next(rounds, False)
        if not run.world.largest(is_uploading) or run.world.largest(run.request.number) != was_stopping:
            break
        if count == 10:
            run.log.say("waiting for the mirror")
    if uploader:  # the checkpoint that was being uploaded at the last save may no longer be wanted
        run.saver.prune(run.start)
        remove_leftovers(run.inputs.folder)


def take_steps(run: Run) -> Iterator[tuple[StepPlan, StepResult]]:
    recipe = run.recipe
    world = run.world
    steps = run.inputs.steps
    step = saved_step = run.start.progress.step
    stop = bool(world.largest(run.request.number))
    all_ready = False
    saves_before_evaluating = last_evaluation_was_fatal(run)
    plans = run.planner.plans(
        run.inputs.train,
        run.start.progress,
        steps,
        lambda: bool(run.request.number) or world.watchdog.is_near_timeout(),
    )
    while step < steps and not stop:
        with _profiled(run, step + 1):
            try:
                plan = next(plans) if all_ready else _next_plan_together(run, plans)
            except InputError as error:
                if step > saved_step:  # a bad shard must not cost the steps before it
                    save(run)  # if the error is a failed save, this raises it again
                    run.saver.wait()  # or a rank could exit, and have the job killed, before the save is whole
                if isinstance(error, OutageError) and world.largest(run.request.number):
                    return
                raise
            result = take_step(run, plan)
        step = plan.step
        stop = result.stop
        all_ready = result.all_ready
        run.meter.count(plan)
        run.log.bar.update()
        world.watchdog.end_startup()
        world.watchdog.note_progress()

        evaluation_due, log_due, *saves_due = (
            every and (step % every == 0 or step == steps)
            for every in (recipe.eval.every, recipe.log.every, recipe.checkpoint.every, recipe.checkpoint.keep_every)
        )
        if log_due or evaluation_due or result.layers:
            metrics = measure(run, plan, result)
            with world.together():
                run.callbacks.call("on_log", step, metrics)
        if run.guard.has_diverged:
            raise run.guard.divergence(plan, run.layers.last_words())
        if stop or any(saves_due) or (evaluation_due and saves_before_evaluating):
            saved_step = step
            save(run)
        if evaluation_due:
            _evaluate(run, step)
        yield plan, result


def _evaluate(run: Run, step: int) -> None:
    with run.meter.paused():
        metrics, samples = evaluate_model(run, step)
        with run.world.together():
            run.callbacks.call("on_eval", step, metrics, samples)


def _next_plan_together(run: Run, plans: Iterator[StepPlan]) -> StepPlan:
    with run.world.together():
        plan = next(plans)
        run.saver.poll()
    return plan


def save(run: Run) -> None:
    with run.meter.paused():
        progress = run.meter.progress()
        sources = run.inputs.train.bookmarks(progress.position)
        update = {"progress": progress, "sources": sources, "health": run.guard.health.model_copy()}
        run.saver.start(run.start.model_copy(update=update))


def take_step(run: Run, plan: StepPlan) -> StepResult:
    device = run.world.device
    tokens = max(plan.free_tokens, 1)
    totals = torch.zeros(2, device=device)

    def loss_of(network: Transformer, batch: MicroBatch) -> Tensor:
        loss = run.objective.forward(network, batch)
        if run.mesh.reports:
            totals.add_(torch.stack([loss.total.detach(), loss.nats.sum()]), alpha=1 / tokens)
        return loss.total / tokens

    def notes() -> list[float]:
        """What this rank tells the others, in the all-reduce of the gradient's norm."""
        return [run.request.number, run.planner.is_ready and not run.saver.needs_poll, *run.stragglers.stop(plan.load)]

    def step(figures: LayerFigures | None = None) -> Update:
        _seed_dropout(run, plan)
        limit = run.guard.norm_limit(plan.step)
        show = figures.add_gradients if figures else None
        return run.engine.step(plan.batches, loss_of, lr, limit, notes, run.planner.plan_ahead, show)

    lr = run.inputs.schedule.lr(plan.step)
    run.stragglers.start()
    update, layers = run.layers.measured(plan, step) if run.layers.is_due(plan.step) else (step(), {})
    run.guard.review(plan, update)
    if not update.applied and not layers and run.layers.wants_skipped(plan.step, run.guard.has_diverged):
        _, layers = run.layers.measured(plan, partial(_repeat_skipped_step, run, plan))
    stops, are_ready, seconds, loads = update.notes.T
    run.stragglers.review(seconds, loads)
    return StepResult(totals, update.grad_norm, lr, bool(stops.any()), bool(are_ready.all()), layers)


def _repeat_skipped_step(run: Run, plan: StepPlan, figures: LayerFigures) -> Update:
    """Computes the same gradient again, and applies nothing."""

    def loss_of(network: Transformer, batch: MicroBatch) -> Tensor:
        return run.objective.forward(network, batch).total / max(plan.free_tokens, 1)

    _seed_dropout(run, plan)
    return run.engine.step(plan.batches, loss_of, 0, -math.inf, show_gradients=figures.add_gradients)


def _seed_dropout(run: Run, plan: StepPlan) -> None:
    """Seeding each step afresh leaves no generator state for a checkpoint to hold."""
    device = run.world.device
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(derive_seed(run.recipe.run.seed, "dropout", plan.step, run.mesh.dropout_key))


def measure(run: Run, plan: StepPlan, result: StepResult) -> Metrics:
    share = torch.cat([result.loss_and_metric, torch.full_like(result.loss_and_metric[:1], plan.load)])
    losses, nats, loads = run.world.gather(share).T
    metrics = {"loss": float(losses.sum()), run.objective.metric: float(nats.sum()), "grad_norm": result.grad_norm}
    metrics |= {"lr": result.lr, "skipped_steps": run.guard.health.skipped_steps}
    return metrics | {"imbalance": float(loads.max() / loads.double().mean() - 1)} | run.meter.read() | result.layers


@contextlib.contextmanager
def _profiled(run: Run, step: int) -> Iterator[None]:
    """For a step of `log.profile_steps`, saves a trace and prints where the time went."""
    if step not in run.recipe.log.profile_steps:
        yield
        return
    with profiling(run.world.device) as result:
        yield
    with run.meter.paused():
        shares = ", ".join(f"{kind} {seconds / result.seconds:.0%}" for kind, seconds in result.kinds().items())
        run.log.say(f"step {step} took {1000 * result.seconds:,.1f} ms: {shares}")
        path = run.inputs.folder / "profiles" / f"step-{step:08d}-rank-{run.world.rank}.json.gz"
        try:
            path.parent.mkdir(exist_ok=True)
            result.trace.export_chrome_trace(str(path))
            run.log.say(f"wrote {path}")
        except OSError as error:  # a lost trace must not end the run
            run.log.say(f"warning: the trace of step {step} is not saved: {describe(error)}")
