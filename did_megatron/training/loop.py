"""The training loop: plan, step, log, evaluate, save."""

from typing import NamedTuple

import torch
from torch import Tensor

from data_pipeline.errors import InputError
from did_megatron.checkpoints.tensors import save_checkpoint
from did_megatron.objectives.interface import MicroBatch
from did_megatron.seeds import derive_seed
from did_megatron.training.learning_rate import learning_rate
from did_megatron.training.planning import Plan
from did_megatron.training.run import Run
from did_megatron.training.validation import sample_texts, validate


class StepResult(NamedTuple):
    loss_and_bound: Tensor  # this rank's share, still on its device
    grad_norm: Tensor
    lr: float


def train(run: Run) -> None:
    recipe = run.recipe
    if run.start.progress.step == recipe.train.steps:
        run.tracker.say("the run is already complete; raise train.steps to go on")
        return
    run.tracker.start_steps()
    for plan in run.planner.plans(run.train_data, run.start.progress):
        result = take_step(run, plan)
        run.meter.count(plan)
        run.tracker.advance()

        evaluation_due, log_due, save_due = (
            plan.step % every == 0 or plan.step == recipe.train.steps
            for every in (recipe.eval.every, recipe.log.every, recipe.checkpoint.every)
        )
        if log_due or evaluation_due:
            metrics = measure(run, plan, result)
            if evaluation_due:
                with run.meter.paused(), run.engine.evaluating():
                    metrics |= validate(run)
                    run.tracker.log_samples(plan.step, sample_texts(run))
            with run.world.together():
                run.tracker.log_metrics(metrics)
        if save_due:
            info = run.start.model_copy(update={"progress": run.meter.progress()})
            with run.meter.paused():
                save_checkpoint(run.folder, info, run.train_data.dataset.tokenizer, run.engine, run.world)
            run.tracker.say(f"step {plan.step}: saved")


def take_step(run: Run, plan: Plan) -> StepResult:
    device, tokens = run.world.device, max(int(plan.corrupted.scored_tokens.sum()), 1)
    totals = torch.zeros(2, device=device)

    def loss_of(batch: MicroBatch) -> Tensor:
        loss = run.objective.loss(run.engine.model, batch)
        totals.add_(torch.stack([loss.total.detach(), loss.bounds.sum()]), alpha=1 / tokens)
        return loss.total / tokens

    # Seeding each step afresh leaves no generator state for a checkpoint to hold.
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(derive_seed(run.recipe.run.seed, "dropout", plan.step, run.world.rank))
    lr = learning_rate(run.recipe.optimizer, plan.step, run.recipe.train.steps)
    grad_norm = run.engine.step(plan.batches, loss_of, lr)
    if grad_norm is None:
        raise InputError(
            f"the gradient of step {plan.step} is not finite, so the run stops; its checkpoints are untouched. "
            "A lower optimizer.lr or a longer optimizer.warmup_steps may help"
        )
    return StepResult(totals, grad_norm, lr)


def measure(run: Run, plan: Plan, result: StepResult) -> dict[str, float]:
    loss, bound = run.world.gather(result.loss_and_bound).sum(0).tolist()
    metrics = {"step": plan.step, "loss": loss, "bound": bound, "grad_norm": float(result.grad_norm), "lr": result.lr}
    return metrics | run.meter.read()
