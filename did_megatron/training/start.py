"""Works out how a run starts: from scratch, from weights, or from a checkpoint."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from did_megatron.checkpoints.migrations import migrate_with_data
from did_megatron.checkpoints.mirror.cache import CachedCheckpoint
from did_megatron.checkpoints.mirror.store import Mirror
from did_megatron.checkpoints.progress import Progress
from did_megatron.checkpoints.store import Checkpoint, CheckpointInfo, newest_readable, run_dir_of
from did_megatron.checkpoints.weights import PretrainedWeights, Weights, find_weights
from did_megatron.console import say
from did_megatron.errors import InputError
from did_megatron.objectives import in_blocks
from did_megatron.recipes.keys import as_text, changed_keys
from did_megatron.recipes.schema import ORIGIN_KEYS, Recipe
from did_megatron.training.changes import checkpoint_problems, edited_plugins, weight_problems
from did_megatron.training.inputs import Inputs, open_training_data
from did_megatron.training.mirroring import mirrored_after
from did_megatron.training.origins import SHAPE_KEYS, find_branch_point, needs_no_conversion, open_origin
from did_megatron.training.schedule import Schedule
from did_megatron.training.skips import skipped_examples

_JUMP = 0.02  # a relative change of the learning rate above this gets a warning


@dataclass(frozen=True)
class Start:
    """How a run starts."""

    inputs: Inputs  # with the schedule and the stream as they continue from here
    checkpoint: Checkpoint | None = None
    is_branch: bool = False  # whether the checkpoint is another run's
    weights: Weights | None = None
    converts: bool = False  # whether the weights are another objective's
    notes: list[str] = field(default_factory=list)  # for the user
    rate_jumps: bool = False  # whether the new schedule has another learning rate at the checkpoint's step
    kept: Sequence[int] = ()  # the steps whose checkpoints in the run's folder are kept for good
    mirrored_step: int = 0  # the newest in the run's mirror, if the run's folder was behind it
    is_elsewhere: bool = False  # whether the checkpoint has yet to be fetched from the run's mirror

    @property
    def progress(self) -> Progress:
        return self.checkpoint.info.progress if self.checkpoint else Progress()

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def is_complete(self) -> bool:
        return self.step == self.inputs.steps and not self.is_elsewhere

    @property
    def history_folder(self) -> Path:
        """The run folder with the records of the steps so far."""
        return (run_dir_of(self.checkpoint.folder) if self.checkpoint else None) or self.inputs.folder


def expected_start(inputs: Inputs) -> Start:
    """Works out how a job would start, and refuses what the job would, as far as is known without its GPUs."""
    inputs.check_present()
    newest = newest_readable(inputs.folder)  # if its tensors are damaged, the job falls back, and says so
    if inputs.recipe.checkpoint.mirror and (later := mirrored_after(inputs.recipe, newest, say)):
        cached = CachedCheckpoint(Mirror(inputs.recipe.checkpoint.mirror), later[0])
        return replace(start_from(inputs, Checkpoint(cached.folder, cached.info), is_resume=True), is_elsewhere=True)
    return start_from(inputs, newest or find_origin(inputs.recipe), is_resume=bool(newest))


def find_origin(recipe: Recipe) -> Checkpoint | Weights | None:
    if recipe.run.branch_from:
        return open_origin("run.branch_from", recipe.run.branch_from, find_branch_point)
    return open_origin("run.init_from", recipe.run.init_from, find_weights) if recipe.run.init_from else None


def start_from(inputs: Inputs, source: Checkpoint | Weights | None, is_resume: bool) -> Start:
    """Each key that differs from the source's takes effect, or is refused by name."""
    if source is None:
        return Start(inputs)
    if isinstance(source, Checkpoint):
        return _from_checkpoint(inputs, source, is_branch=not is_resume)
    converts = not needs_no_conversion(inputs.recipe, source)
    if problems := "; ".join(weight_problems(inputs, source, converts)):
        raise InputError(f"run.init_from: the weights of {inputs.recipe.run.init_from} do not fit: {problems}")
    return Start(inputs, weights=source, converts=converts, notes=list(_weight_notes(inputs, source, converts)))


def _weight_notes(inputs: Inputs, source: Weights, converts: bool) -> Iterator[str]:
    recipe = inputs.recipe
    if isinstance(source, PretrainedWeights):
        yield f"starting from the weights of {recipe.run.init_from}"
        if not inputs.train.tokenizer.same_as(source.tokenizer):
            yield f"they will learn data.train's BOS and separator; --tokenizer {recipe.run.init_from} keeps theirs"
        if source.info.max_positions < recipe.data.seq_len:
            yield f"warning: data.seq_len is more than the {source.info.max_positions:,} positions they were made for"
    else:
        kind = "averaged (EMA)" if source.kind == "ema" else "raw"
        place = source.url or source.folder
        yield f"starting from the weights of {place}: the {kind} ones of step {source.progress.step}"
    values = recipe.flat()
    shape = (*SHAPE_KEYS, "model.base_width")
    yield "their shape: " + " ".join(f"{key}={as_text(values[key])}" for key in shape if values[key])
    if converts:
        keys = (f"objective.{leaf}" for leaf in inputs.objective.weight_keys)
        settings = "".join(f", {key}={as_text(values[key])}" for key in keys if values[key] is not None)
        theirs = source.recipe.objective.name + " in blocks" * in_blocks(source.recipe)
        yield f"converting them from {theirs} to {inputs.objective.config.name}{settings}"


def _from_checkpoint(inputs: Inputs, checkpoint: Checkpoint, is_branch: bool) -> Start:
    progress = checkpoint.info.progress
    action = f"branch from {checkpoint.folder}" if is_branch else f"resume {inputs.recipe.run.dir}"
    advice = "set run.init_from in place of run.branch_from" if is_branch else "choose another run.dir"
    origins = ("run.init_from",) if is_branch else ORIGIN_KEYS
    problems = list(checkpoint_problems(inputs, checkpoint, origins))
    for name, text in edited_plugins(inputs.recipe, checkpoint.info).items():
        if not is_branch and name not in inputs.recipe.train.callbacks:  # a callback does not change what is learned
            problems.append(f"{text} (restore it, or use a new run.dir with run.branch_from={checkpoint.folder})")
    if problems:
        raise InputError(f"cannot {action}: {'; '.join(problems)}. For a new run, {advice}")

    notes = [f"{f'branching from {checkpoint.folder} at' if is_branch else 'resuming from'} step {progress.step}"]
    saved = migrate_with_data(checkpoint.info, inputs.recipe.data.train, open_training_data, notes.append)
    checkpoint = Checkpoint(checkpoint.folder, saved)
    # The recipe keeps the record of where the run came from, even if the command no longer says it.
    recipe = inputs.recipe.changed({key: saved.recipe.flat()[key] for key in origins})
    before = Schedule(saved.recipe, saved.stages)
    schedule = before.going_on(recipe, inputs.schedule.per_step, progress)
    if schedule.steps < progress.step:
        length = f"train.{schedule.unit} is {schedule.length:g} and the run is at {schedule.done_by(progress.step):g}"
        raise InputError(f"cannot {action}: {length}. For a new run, {advice}")
    train = inputs.train.going_on_from(saved.sources, progress.position)
    inputs = replace(inputs, recipe=recipe, train=train, schedule=schedule)
    inputs = replace(inputs, skipped=tuple(skipped_examples(inputs, checkpoint)))

    # The rates are compared at one step, so that a curve's slope is not taken for a jump.
    rate_jumps = not math.isclose(before.lr(progress.step), schedule.lr(progress.step), rel_tol=_JUMP)
    if schedule.steps > progress.step:
        notes += _change_notes(inputs, saved, is_branch, rate_jumps)
    return Start(inputs, checkpoint, is_branch, notes=notes, rate_jumps=rate_jumps)


def _change_notes(inputs: Inputs, saved: CheckpointInfo, is_branch: bool, rate_jumps: bool) -> Iterator[str]:
    position = saved.progress.position
    for key, text in changed_keys(saved.recipe, inputs.recipe).items():
        if not (is_branch and key in ("run.dir", "run.branch_from")):
            yield text
    yield from edited_plugins(inputs.recipe, saved).values()
    for skipped in inputs.skipped:
        if skipped.end > position:
            examples = f"their examples, {skipped.start:,} to {skipped.end - 1:,} of the stream"
            yield f"steps {skipped.first_step} to {skipped.last_step} had another batch: passing over {examples}"
    if inputs.train.fingerprint != saved.data_fingerprint:
        for source, mark in zip(inputs.train.sources, inputs.train.bookmarks(position), strict=False):
            place = f"goes on after {mark.taken / source.examples.size:.3g} epochs" if mark.taken else "starts"
            yield f"the new mix: {source.examples.dataset.location} {place}"
    before = Schedule(saved.recipe, saved.stages)
    now = inputs.schedule
    if now.steps != before.steps and now.unit != "steps":
        yield f"train.{now.unit}={now.length:g} is now reached at step {now.steps}, and not {before.steps}"
    if rate_jumps:
        step = saved.progress.step
        yield (
            f"warning: the learning rate jumps from {before.lr(step):.2e} to {now.lr(step + 1):.2e} at step {step + 1}."
            " If that is not meant, use a new run.dir with run.branch_from at a checkpoint where the schedules agree"
        )
