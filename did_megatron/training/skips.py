"""Finds the examples that `data.skip_steps` means, when the run no longer takes the batches that those steps took.

With the batch unchanged, the planner finds them as it gets there.
"""

import math
from dataclasses import dataclass

from did_megatron.checkpoints.store import Checkpoint, Phase, Skipped, newest_readable, run_dir_of
from did_megatron.errors import InputError
from did_megatron.recipes.schema import MAX_SKIPPED_STEPS, Recipe, TrainSettings
from did_megatron.training.batches import Batches
from did_megatron.training.inputs import Inputs, step_on
from did_megatron.training.run_folder import holds_run, read_facts
from did_megatron.training.schedule import Schedule


@dataclass(frozen=True)
class _Course:
    """How a checkpoint's run went, also after that checkpoint."""

    stages: list[Phase]
    skipped: list[Skipped]
    steps: int
    data_fingerprint: str


def skipped_examples(inputs: Inputs, checkpoint: Checkpoint, before: Schedule) -> list[Skipped]:
    """The ranges of `data.skip_steps` whose examples a run that goes on from the checkpoint must be told."""
    saved, skips, progress = checkpoint.info, inputs.recipe.data.skips, checkpoint.info.progress
    course = _course_of(checkpoint, before)
    known = {one.steps: one for one in (*course.skipped, *saved.skipped) if one.steps in skips}
    # No batch was ever meant for the steps past the run's end.
    unknown = [skip for skip in skips if progress.step < skip.start <= course.steps and skip not in known]
    ahead = unknown + [skip for skip, one in known.items() if one.end > progress.position]
    if ahead and inputs.train.fingerprint not in (saved.data_fingerprint, course.data_fingerprint):
        raise _of_another_mix()
    if not unknown:
        return list(known.values())

    last = max(skip[-1] for skip in unknown)
    phases = [phase for phase in course.stages if progress.step < phase.start.steps < last]
    phases.insert(0, [phase for phase in course.stages if phase.start.steps <= progress.step][-1])
    batches = [(phase.start.steps, _batch_in(phase, inputs, saved.recipe)) for phase in phases]
    if all(batch == inputs.recipe.train for _, batch in batches):
        return list(known.values())
    if last - progress.step > 2 * MAX_SKIPPED_STEPS and not all(batch.batch_size for _, batch in batches):
        raise InputError(
            f"data.skip_steps: the batch has changed, so {last - progress.step:,} batches of tokens would have to be "
            "read to find those steps' examples. Change the batch at a later checkpoint, or leave those steps out"
        )

    def end_of(step: int, position: int) -> int:
        batch = next(batch for start, batch in reversed(batches) if start < step)
        return Batches(inputs.train, list(known.values())).end_of(batch, step, position)

    step, position = progress.step, progress.position
    for skip in sorted(unknown, key=lambda skip: skip.start):
        for earlier in range(step + 1, skip.start):
            position = end_of(earlier, position)
        step, start = skip.start - 1, position
        for skipped in skip:
            position = end_of(skipped, position)
        known[skip] = Skipped(first_step=skip.start, last_step=skip[-1], start=start, end=position)
    return list(known.values())


def _course_of(checkpoint: Checkpoint, before: Schedule) -> _Course:
    """The run's latest start knows best, since it may have changed the batch and failed before any save."""
    saved, folder = checkpoint.info, run_dir_of(checkpoint.folder)
    if folder and holds_run(folder, saved.run_id):
        if (facts := read_facts(folder)) and facts.stages and facts.steps:
            return _Course(facts.stages, facts.skipped, facts.steps, facts.train_fingerprint)
        if (newest := newest_readable(folder)) and (info := newest.info).stages:
            return _Course(info.stages, info.skipped, Schedule(info.recipe, info.stages).steps, info.data_fingerprint)
    return _Course(before.stages, saved.skipped, before.steps, saved.data_fingerprint)


def _batch_in(phase: Phase, inputs: Inputs, saved: Recipe) -> TrainSettings:
    """Today's settings with a phase's batch, of which the phase records only the mean amount."""
    amount = phase.per_step
    candidates = [(recipe.train.batch_size, recipe.train.batch_tokens) for recipe in (saved, inputs.recipe)]
    for size, tokens in [*candidates, (max(1, round(amount.sequences)), None), (None, round(amount.tokens))]:
        recipe = inputs.recipe.changed({"train.batch_size": size, "train.batch_tokens": tokens})
        own = step_on(inputs.train, recipe)
        if all(math.isclose(getattr(own, unit), getattr(amount, unit)) for unit in ("sequences", "tokens", "epochs")):
            return recipe.train
    raise _of_another_mix()


def _of_another_mix() -> InputError:
    return InputError(
        "data.skip_steps names steps whose examples came from another mix than this data.train. "
        "Start from a checkpoint of the mix that those steps had, and change the mix after them; or leave them out"
    )
