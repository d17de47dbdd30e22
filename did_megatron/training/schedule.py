"""A run's length and learning rate, in steps, tokens, epochs or FLOPs, through any change of its batch or mix."""

import bisect
import math
from dataclasses import dataclass

from did_megatron.checkpoints.progress import Amount, Phase, Progress
from did_megatron.errors import InputError
from did_megatron.objectives.base import Objective
from did_megatron.optim.lr_schedule import learning_rate
from did_megatron.recipes.schema import Recipe, TrainSettings

_UNITS = ("steps", "tokens", "epochs", "flops")
_RAMP_START = 1 / 8


def ramp_share(train: TrainSettings, step: int) -> float:
    """The share of a full batch that a step takes."""
    return full_batches(train, step) - full_batches(train, step - 1) if step <= train.batch_ramp else 1


def full_batches(train: TrainSettings, steps: float) -> float:
    """How many full batches the first steps add up to."""
    ramped = min(steps, train.batch_ramp)
    return steps - (1 - _RAMP_START) * ramped * (1 - (ramped - 1) / (2 * train.batch_ramp or 1))


def amount_per_step(recipe: Recipe, objective: Objective, mean_length: float, examples: int | None) -> Amount:
    """The mean amount of training in a step. `examples` is the size of an epoch, if there is data to count."""
    if recipe.train.epochs and examples is None:
        raise InputError("train.epochs needs data.train, to count its examples")
    tokens = recipe.train.batch_tokens or mean_length * (recipe.train.batch_size or 0)
    if recipe.data.mode == "fixed":
        tokens = round(tokens / mean_length) * mean_length
    tokens = max(tokens, mean_length)
    sequences = tokens / mean_length
    flops = tokens * objective.architecture.paper_flops(objective.read_share(mean_length))
    return Amount(steps=1, sequences=sequences, tokens=tokens, epochs=sequences / (examples or math.inf), flops=flops)


@dataclass(frozen=True)
class Schedule:
    """The learning rate is one curve over the unit of the run's length, whatever the batches."""

    recipe: Recipe
    stages: list[Phase]

    @classmethod
    def starting(cls, recipe: Recipe, per_step: Amount) -> "Schedule":
        return cls(recipe, [Phase(start=Amount(), per_step=per_step)])

    @property
    def unit(self) -> str:
        return next(unit for unit in _UNITS if getattr(self.recipe.train, unit))

    @property
    def length(self) -> float:
        return getattr(self.recipe.train, self.unit)

    @property
    def per_step(self) -> Amount:
        return self.stages[-1].per_step

    @property
    def steps(self) -> int:
        """The run's last step. A phase that has begun gets a step, even if the exact counts are past the end."""
        last = self.stages[-1]
        left = self._left(last)
        start = int(last.start.steps)
        soonest = start + math.ceil(left)
        ramp = range(self.recipe.train.batch_ramp)  # its smaller batches delay the end by at most its length
        steps = soonest + bisect.bisect_left(ramp, left, key=lambda more: self._batches(last, soonest + more))
        return max(steps, 1 if self.done_by(start) >= self.length else start + 1)

    def lr(self, step: int) -> float:
        first = self.stages[0]
        end = math.ceil(self._left(first)) or 1
        done = round(self.done_by(step) / getattr(first.per_step, self.unit), 6)
        return learning_rate(self.recipe.optimizer, end if step == self.steps else min(done, end), end)

    def done_by(self, step: int) -> float:
        """How much training is done by that step, in the unit of the run's length."""
        phase = next((phase for phase in reversed(self.stages) if phase.start.steps < step), self.stages[0])
        return getattr(phase.start, self.unit) + self._batches(phase, step) * getattr(phase.per_step, self.unit)

    @property
    def total(self) -> Amount:
        """The amount of training in the whole run."""
        last = self.stages[-1]
        batches = full_batches(self.recipe.train, self.steps) - full_batches(self.recipe.train, last.start.steps)
        amounts = {unit: getattr(last.start, unit) + batches * each for unit, each in last.per_step}
        return Amount(**amounts | {"steps": self.steps})

    def going_on(self, recipe: Recipe, per_step: Amount, progress: Progress) -> "Schedule":
        """The schedule from `progress` on under a new recipe. A complete run stays complete under another batch."""
        past = Schedule(recipe, [phase for phase in self.stages if phase.start.steps < progress.step])
        if per_step == past.per_step or past.steps <= progress.step:
            return past
        return Schedule(recipe, [*past.stages, Phase(start=past.stages[-1].done_at(progress), per_step=per_step)])

    def _batches(self, phase: Phase, step: int) -> float:
        """The batches of a phase up to that step. Unless the length is in steps, a ramp's batches count for less."""
        if self.unit == "steps":
            return step - phase.start.steps
        return full_batches(self.recipe.train, step) - full_batches(self.recipe.train, phase.start.steps)

    def _left(self, phase: Phase) -> float:
        """The full batches from the start of a phase to the end of the run."""
        left = (self.length - getattr(phase.start, self.unit)) / getattr(phase.per_step, self.unit)
        if left > 2**53:
            raise InputError(f"train.{self.unit}={self.length:g} is more steps than can be counted")
        return round(left, 6)  # or a float's last bit could add a step
