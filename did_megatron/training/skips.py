"""Finds the examples that `data.skip_steps` stands for, when the batch differs from the one that those steps had.

With an unchanged batch, the planner finds the examples as it gets there.
"""

import math
from typing import NamedTuple

from did_megatron.checkpoints.progress import Phase, Skipped
from did_megatron.checkpoints.store import Checkpoint, newest_readable, run_dir_of
from did_megatron.errors import InputError
from did_megatron.recipes.schema import MAX_SKIPPED_STEPS, Recipe, TrainSettings
from did_megatron.training.batches import Batches
from did_megatron.training.inputs import Inputs, step_on
from did_megatron.training.run_folder import holds_run, read_facts
from did_megatron.training.schedule import Schedule

_OTHER_MIX = (
    "data.skip_steps names steps whose examples came from another mix than this data.train. "
    "Start from a checkpoint of the mix that those steps had, and change the mix after them; or leave them out"
)


class _History(NamedTuple):
    """How a checkpoint's run went, including after that checkpoint."""

    stages: list[Phase]
    skipped: list[Skipped]
    steps: int
    data_fingerprint: str


def skipped_examples(inputs: Inputs, checkpoint: Checkpoint) -> list[Skipped]:
    """The ranges of `data.skip_steps` whose examples the planner cannot find by itself, from this checkpoint on."""
    saved = checkpoint.info
    progress = saved.progress
    skips = inputs.recipe.data.skips
    history = _history_of(checkpoint)
    known = {one.steps: one for one in (*history.skipped, *saved.skipped) if one.steps in skips}
    # Steps past the end of the run never had a batch.
    unknown = [skip for skip in skips if progress.step < skip.start <= history.steps and skip not in known]
    is_any_ahead = unknown or any(one.end > progress.position for one in known.values())
    if is_any_ahead and inputs.train.fingerprint not in (saved.data_fingerprint, history.data_fingerprint):
        raise InputError(_OTHER_MIX)
    if not unknown:
        return list(known.values())

    last = max(skip[-1] for skip in unknown)
    phases = [phase for phase in history.stages if progress.step < phase.start.steps < last]
    phases.insert(0, [phase for phase in history.stages if phase.start.steps <= progress.step][-1])
    batches = [(phase.start.steps, _batch_in(phase, inputs, saved.recipe)) for phase in phases]
    if all(batch == inputs.recipe.train for _, batch in batches):
        return list(known.values())
    if last - progress.step > 2 * MAX_SKIPPED_STEPS and not all(batch.batch_size for _, batch in batches):
        raise InputError(
            f"data.skip_steps: the batch has changed, so {last - progress.step:,} batches of tokens would have to be "
            "read to find those steps' examples. Change the batch at a later checkpoint, or leave those steps out"
        )

    def position_after(steps: range, position: int) -> int:
        for step in steps:
            batch = next(batch for start, batch in reversed(batches) if start < step)
            position = Batches(inputs.train, list(known.values())).end_of(batch, step, position)
        return position

    step = progress.step + 1
    position = progress.position
    for skip in sorted(unknown, key=lambda skip: skip.start):
        start = position_after(range(step, skip.start), position)
        position = position_after(skip, start)
        step = skip.start  # the skipped steps are then taken again, on the examples that follow
        known[skip] = Skipped(first_step=skip.start, last_step=skip[-1], start=start, end=position)
    return list(known.values())


def _history_of(checkpoint: Checkpoint) -> _History:
    """The run's latest start knows best, since it may have changed the batch and failed before any save."""
    info = checkpoint.info
    folder = run_dir_of(checkpoint.folder)
    if folder and holds_run(folder, info.run_id):
        if (facts := read_facts(folder)) and facts.stages and facts.steps:
            return _History(facts.stages, facts.skipped, facts.steps, facts.train_fingerprint)
        if (newest := newest_readable(folder)) and newest.info.stages:
            info = newest.info
    return _History(info.stages, info.skipped, Schedule(info.recipe, info.stages).steps, info.data_fingerprint)


def _batch_in(phase: Phase, inputs: Inputs, saved: Recipe) -> TrainSettings:
    """Recovers a phase's batch size from its mean amount per step, which is all that the phase records."""
    amount = phase.per_step
    candidates = [(recipe.train.batch_size, recipe.train.batch_tokens) for recipe in (saved, inputs.recipe)]
    for size, tokens in [*candidates, (max(1, round(amount.sequences)), None), (None, round(amount.tokens))]:
        recipe = inputs.recipe.changed({"train.batch_size": size, "train.batch_tokens": tokens})
        found = step_on(inputs.train, recipe)
        if all(math.isclose(getattr(found, unit), getattr(amount, unit)) for unit in ("sequences", "tokens", "epochs")):
            return recipe.train
    raise InputError(_OTHER_MIX)
