"""How long a run is and how far along, in the unit that its length is given in, through any change of batch or mix."""

import bisect
import math
from dataclasses import dataclass

from did_megatron.checkpoints.store import Amount, Phase, Progress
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


def tokens_per_step(recipe: Recipe, mean_length: float) -> float:
    """The mean number of clean tokens in a step."""
    tokens = recipe.train.batch_tokens or mean_length * (recipe.train.batch_size or 0)
    whole_sequences = round(tokens / mean_length) * mean_length if recipe.data.mode == "fixed" else tokens
    return max(whole_sequences, mean_length)


def amount_per_step(recipe: Recipe, objective: Objective, mean_length: float, examples: int | None) -> Amount:
    """The mean amount of training in a step. `examples` are those of an epoch, if there is data to count."""
    if recipe.train.epochs and examples is None:
        raise InputError("train.epochs needs data.train, to count its examples")
    tokens = tokens_per_step(recipe, mean_length)
    sequences, flops = (
        tokens / mean_length,
        tokens * objective.architecture.paper_flops(objective.read_share(mean_length)),
    )
    return Amount(steps=1, sequences=sequences, tokens=tokens, epochs=sequences / (examples or math.inf), flops=flops)


def _done_by(progress: Progress, phase: Phase) -> Amount:
    """The amount of training so far, from the run's own counts where a phase has only averages."""
    start, rate = phase.start, phase.per_step
    return Amount(
        steps=progress.step,
        sequences=progress.sequences,
        tokens=progress.clean_tokens,
        epochs=start.epochs + (progress.sequences - start.sequences) * rate.epochs / rate.sequences,
        flops=start.flops + (progress.clean_tokens - start.tokens) * rate.flops / rate.tokens,
    )


@dataclass(frozen=True)
class Schedule:
    """A run's length and its learning rate, which is one curve over tokens, epochs or FLOPs whatever the batches."""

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
        """The run's last step. A phase that has begun gets a step, even if the counts are a little ahead of it."""
        last = self.stages[-1]
        steps = self._last_step(last)
        return steps if self.done_by(int(last.start.steps)) >= self.length else max(steps, int(last.start.steps) + 1)

    def lr(self, step: int) -> float:
        first, end = self.stages[0], math.ceil(self._left(self.stages[0])) or 1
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
        """The schedule from `progress` on under a new recipe. A run that is complete stays so under another batch."""
        past = Schedule(recipe, [phase for phase in self.stages if phase.start.steps < progress.step])
        if per_step == past.per_step or past.steps <= progress.step:
            return past
        phase = Phase(start=_done_by(progress, past.stages[-1]), per_step=per_step)
        return Schedule(recipe, [*past.stages, phase])

    def as_counted(self, progress: Progress) -> "Schedule":
        """Corrects the schedule of a version 1 checkpoint, which knows only its last batch, by the mean batch."""
        train, step = self.recipe.train, progress.step
        is_even = abs(progress.clean_tokens / step - self.per_step.tokens) <= self.recipe.data.seq_len / 2
        if progress.sequences == step * train.batch_size if train.batch_size else is_even:
            return self
        mean = {unit: done / step for unit, done in _done_by(progress, self.stages[0])}
        return Schedule.starting(self.recipe, Amount(**mean))

    def _batches(self, phase: Phase, step: int) -> float:
        """The batches of a phase up to that step. Unless the length is in steps, the ramp's count for less."""
        if self.unit == "steps":
            return step - phase.start.steps
        return full_batches(self.recipe.train, step) - full_batches(self.recipe.train, phase.start.steps)

    def _left(self, phase: Phase) -> float:
        left = (self.length - getattr(phase.start, self.unit)) / getattr(phase.per_step, self.unit)
        if left > 2**53:
            raise InputError(f"train.{self.unit}={self.length:g} is more steps than can be counted")
        return round(left, 6)  # or a float's last bit could add a step

    def _last_step(self, phase: Phase) -> int:
        left, ramp = self._left(phase), self.recipe.train.batch_ramp
        soonest = int(phase.start.steps) + math.ceil(left)
        later = bisect.bisect_left(range(ramp), left, key=lambda more: self._batches(phase, soonest + more))
        return max(1, soonest + later)
