"""Keeps count of skipped steps, sets the limit for a gradient spike, and stops a run that has diverged."""

import math

from did_megatron.checkpoints.progress import Health
from did_megatron.errors import InputError, Say
from did_megatron.parallel.engine import Update
from did_megatron.recipes.schema import Recipe
from did_megatron.training.batch_planner import StepPlan

_UPDATES_BEFORE_SPIKES = 20
_MEAN_DECAY = 0.95


class GradientGuard:
    """Judges each step by its gradient's norm. Every rank sees the same norms, so all agree."""

    def __init__(self, recipe: Recipe, start: Health, say: Say) -> None:
        self.health = start.model_copy()
        self._recipe = recipe
        self._say = say

    def norm_limit(self, step: int) -> float:
        limit = (self._recipe.optimizer.spike_ratio or 0) * self.health.mean_grad_norm
        return limit if limit and step - self.health.skipped_steps > _UPDATES_BEFORE_SPIKES else math.inf

    @property
    def has_diverged(self) -> bool:
        return self.health.bad_streak >= self._recipe.train.max_bad_steps

    def divergence(self, plan: StepPlan, cause: str) -> InputError:
        """The error that stops a run that has diverged. `cause` has whole sentences."""
        advice = "A lower optimizer.lr or a longer warm-up may help"
        if self.health.skipped_steps == plan.step:
            advice = "No update was ever made, so look for the cause in the objective's loss or the first weights"
        return InputError(
            f"the loss or gradient was not finite in steps {plan.step - self.health.bad_streak + 1} to {plan.step} "
            f"(train.max_bad_steps), so the run stops; the last batch was {_batch_of(plan)} from "
            f"{self._recipe.data.train}. The checkpoints are untouched. {cause}{advice}"
        )

    def review(self, plan: StepPlan, update: Update) -> None:
        health = self.health
        limit = self.norm_limit(plan.step)
        norm = update.grad_norm
        health.skipped_steps += not update.applied
        health.bad_streak = health.bad_streak + 1 if math.isnan(norm) else 0
        batch = _batch_of(plan)
        if self.has_diverged:
            return
        if health.bad_streak:
            self._say(f"warning: step {plan.step} skipped: its loss or gradient is not finite ({batch})")
            return
        if not update.applied:
            self._say(f"warning: step {plan.step} skipped: its gradient norm {norm:.3g} is over {limit:.3g} ({batch})")
        # A spike counts only up to the limit. So it cannot hide the next spike, and a lasting rise is soon accepted.
        mean = health.mean_grad_norm or norm
        health.mean_grad_norm = _MEAN_DECAY * mean + (1 - _MEAN_DECAY) * min(norm, limit)


def _batch_of(plan: StepPlan) -> str:
    return f"examples {plan.position:,} to {plan.end - 1:,} of the stream"
