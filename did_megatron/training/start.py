"""How a run starts: afresh, from weights, or from a checkpoint. There each changed key takes effect or is refused."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from did_megatron.checkpoints.loading import has_right_token
from did_megatron.checkpoints.store import Checkpoint, CheckpointInfo, newest_readable
from did_megatron.checkpoints.weights import PretrainedWeights, Weights
from did_megatron.data_pipeline.locations import absolute_mix, parse_mix
from did_megatron.data_pipeline.stream import Stream
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.objectives import objective_for
from did_megatron.recipes.keys import as_text
from did_megatron.recipes.plugin_code import changed_modules, plugin_digests
from did_megatron.recipes.schema import KEYS, ORIGIN_KEYS, Recipe
from did_megatron.training.inputs import Inputs, open_stream, step_on
from did_megatron.training.origins import (
    SHAPE_KEYS,
    find_branch_point,
    find_initial_weights,
    takes_weights_as_they_are,
    was_and_is,
)
from did_megatron.training.schedule import Schedule
from did_megatron.training.skips import skipped_examples

# With any of these changed, saved weights would mean something else; with the others, the saved place in the data.
_MODEL_KEYS = (*SHAPE_KEYS, "objective.name")
_RUN_KEYS = (*_MODEL_KEYS, "optimizer.name", "run.seed", "data.seq_len", "data.long_documents", "train.batch_ramp")
_ALWAYS_SHOWN = ("model.layers", "model.width", "model.heads", "model.style", "data.mode")
_JUMP = 0.02  # a change of the rate by more than this share of it


@dataclass(frozen=True)
class Start:
    """How a run starts, and what it says about that."""

    inputs: Inputs  # with the schedule and the stream as they go on from here
    checkpoint: Checkpoint | None = None
    is_branch: bool = False  # whether the checkpoint is another run's
    weights: Weights | None = None
    converts: bool = False  # whether those are another objective's
    notes: list[str] = field(default_factory=list)
    rate_jumps: bool = False  # whether the schedule gives another rate at the checkpoint's step than it had

    @property
    def step(self) -> int:
        return self.checkpoint.info.progress.step if self.checkpoint else 0

    @property
    def is_complete(self) -> bool:
        return self.step == self.inputs.steps


def expected_start(inputs: Inputs) -> Start:
    """Works out how a job would start, and refuses what it would, as far as is known without its GPUs."""
    inputs.check_present()
    own = newest_readable(inputs.folder)  # if it is damaged, the job falls back, and says so
    return resume(inputs, own) if own else first_start(inputs, find_origin(inputs.recipe))


def find_origin(recipe: Recipe) -> Checkpoint | Weights | None:
    if recipe.run.branch_from:
        return find_branch_point(recipe.run.branch_from)
    return find_initial_weights(recipe.run.init_from) if recipe.run.init_from else None


def first_start(inputs: Inputs, origin: Checkpoint | Weights | None) -> Start:
    """The start of a run that has no checkpoint of its own."""
    if isinstance(origin, Checkpoint):
        return _go_on(inputs, origin, is_branch=True)
    if origin is None:
        return Start(inputs)
    converts = not takes_weights_as_they_are(inputs.recipe, origin)
    label = f"of {origin.name}" if isinstance(origin, PretrainedWeights) else f"in {origin.folder}"
    keys = tuple(key for key in SHAPE_KEYS if not (converts and key in ("data.mode", "model.norm_bias")))
    misfits = (
        _misfits(inputs, origin)
        if isinstance(origin, PretrainedWeights)
        else _conflicts(inputs, origin.recipe, origin.open_tokenizer(), keys)
    )
    if problems := [*misfits, *(_lost_paths(inputs, origin) if converts else ())]:
        raise InputError(f"run.init_from: the weights {label} do not fit: {'; '.join(problems)}")
    return Start(inputs, weights=origin, converts=converts, notes=list(_origin_notes(inputs, origin, converts)))


def _misfits(inputs: Inputs, source: PretrainedWeights) -> Iterator[str]:
    ours, seq_len = inputs.train.tokenizer, inputs.recipe.data.seq_len
    if not ours.has_ids_of(source.open_tokenizer()):
        yield f"data.train has another tokenizer ({ours.info.name}): prepare it with --tokenizer {source.name}"
    if (window := source.family.window()) and window < seq_len:
        yield f"their sliding_window={window} is shorter than data.seq_len={seq_len}, and our attention has no window"


def _lost_paths(inputs: Inputs, source: Weights) -> Iterator[str]:
    is_given_up = inputs.recipe.flat().get("objective.right_token") is False
    if not inputs.architecture.spec.right_token and not is_given_up and has_right_token(source):
        yield (
            f"their logits depend on objective.right_token, a path that {inputs.recipe.objective.name} has no place "
            "for (objective.right_token=false starts without it)"
        )


def _origin_notes(inputs: Inputs, origin: Weights, converts: bool) -> Iterator[str]:
    values = inputs.recipe.flat()
    if isinstance(origin, PretrainedWeights):
        yield f"starting from the weights of {origin.name}"
        if not inputs.train.tokenizer.same_as(origin.open_tokenizer()):
            yield f"they will learn the BOS and separator of data.train; --tokenizer {origin.name} gives their own"
        if (longest := origin.family.longest()) < inputs.recipe.data.seq_len:
            yield f"warning: data.seq_len is more than the {longest:,} positions that they were made for"
    else:
        kind = "averaged (EMA)" if origin.kind == "ema" else "raw"
        yield f"starting from the weights of {origin.folder}: the {kind} ones of step {origin.progress.step}"
    shown = (key for key in SHAPE_KEYS if values[key] and (key in _ALWAYS_SHOWN or values[key] != KEYS[key].default))
    yield f"their shape: {' '.join(f'{key}={as_text(values[key])}' for key in shown)}"
    if converts:
        own = (key for leaf in inputs.objective.weight_keys if values[key := f"objective.{leaf}"] is not None)
        settings = "".join(f", {key}={as_text(values[key])}" for key in own)
        yield f"converting them from {origin.recipe.objective.name} to {values['objective.name']}{settings}"


def resume(inputs: Inputs, checkpoint: Checkpoint) -> Start:
    return _go_on(inputs, checkpoint, is_branch=False)


def changed_keys(old: Recipe, new: Recipe) -> dict[str, str]:
    before, now = old.flat(), new.flat()
    return {key: was_and_is(key, before.get(key), now[key]) for key in now if before.get(key) != now[key]}


def _go_on(inputs: Inputs, checkpoint: Checkpoint, is_branch: bool) -> Start:
    saved, progress = checkpoint.info, checkpoint.info.progress
    action = f"branch from {checkpoint.folder}" if is_branch else f"resume {inputs.recipe.run.dir}"

    def refuse(problems: list[str]) -> InputError:
        otherwise = "set run.init_from in place of run.branch_from" if is_branch else "choose another run.dir"
        return InputError(f"cannot {action}: {'; '.join(problems)}. For a new run, {otherwise}")

    fixed_origins = ("run.init_from",) if is_branch else ORIGIN_KEYS
    tokenizer = Tokenizer.stored_in(checkpoint.folder, saved.tokenizer)
    problems = [
        *_conflicts(inputs, saved.recipe, tokenizer, _RUN_KEYS),
        *_changed_origins(inputs.recipe, saved.recipe, fixed_origins),
        *(_changed_data(inputs, saved) if tokenizer.same_as(inputs.train.tokenizer) else ()),
    ]
    edits = _edited_plugins(inputs.recipe, saved)
    advice = f"restore it, or go on with the new code in a new run.dir, with run.branch_from={checkpoint.folder}"
    # A callback does not change what is learned, and a branch is the way to change what does.
    if not is_branch:
        problems += [f"{text} ({advice})" for name, text in edits.items() if name not in inputs.recipe.train.callbacks]
    if (steps := inputs.recipe.train.steps) and steps < progress.step:
        problems.append(f"train.steps is {steps} and the run is at step {progress.step}")
    if problems:
        raise refuse(problems)

    # The record of where the run came from stays, even if the command no longer says it.
    origins = {key: saved.recipe.flat()[key] for key in fixed_origins}
    recipe, before, bookmarks = inputs.recipe.changed(origins), Schedule(saved.recipe, saved.stages), saved.sources
    past = before
    if not (saved.stages and bookmarks):
        stream = _stream_of(saved, inputs)
        before = Schedule.starting(saved.recipe, step_on(stream, saved.recipe))
        past, bookmarks = before.as_counted(progress), stream.bookmarks(progress.position)
    schedule = past.going_on(recipe, inputs.schedule.per_step, progress)
    if schedule.steps < progress.step:
        done = schedule.done_by(progress.step)
        raise refuse([f"train.{schedule.unit} is {schedule.length:g} and the run is at {done:g}"])

    train = inputs.train.going_on_from(bookmarks, progress.position)
    inputs = replace(inputs, recipe=recipe, train=train, schedule=schedule)
    inputs = replace(inputs, skipped=tuple(skipped_examples(inputs, checkpoint, before)))
    notes = [f"{f'branching from {checkpoint.folder} at' if is_branch else 'resuming from'} step {progress.step}"]
    if schedule.steps > progress.step:
        changes = changed_keys(saved.recipe, recipe)
        notes += [text for key, text in changes.items() if not (is_branch and key in ("run.dir", "run.branch_from"))]
        notes += edits.values()
        notes += [
            f"steps {one.first_step} to {one.last_step} had another batch: "
            f"passing over their examples, {one.start:,} to {one.end - 1:,} of the stream"
            for one in inputs.skipped
            if one.end > progress.position
        ]
        notes += _new_mix(train, progress.position) if train.fingerprint != saved.data_fingerprint else []
        notes += _new_schedule(before, schedule, progress.step)
    rate_jumps = _rate_jumps(before, schedule, progress.step)
    return Start(inputs, checkpoint, is_branch, notes=notes, rate_jumps=rate_jumps)


def _edited_plugins(recipe: Recipe, saved: CheckpointInfo) -> dict[str, str]:
    """Says what has changed, for each outside class whose code is not what the checkpoint was trained with."""
    return {
        name: f"the code of {name} has changed since step {saved.progress.step}, in {' and '.join(modules)}"
        for name, digests in plugin_digests(recipe).items()
        if (modules := changed_modules(saved.plugins.get(name, {}), digests))
    }


def _conflicts(inputs: Inputs, saved: Recipe, tokenizer: Tokenizer, keys: tuple[str, ...]) -> Iterator[str]:
    ours, theirs = inputs.train.tokenizer.info, tokenizer.info
    changes = changed_keys(saved, inputs.recipe)
    if "objective.name" not in changes:
        keys += tuple(f"objective.{leaf}" for leaf in inputs.objective.weight_keys)
    yield from (text for key, text in changes.items() if key in keys)
    own = [key for key in changes if key.startswith("objective.") and key in saved.flat()]
    if own and not changes.keys() & set(_MODEL_KEYS):
        earlier = inputs.recipe.changed({key: saved.flat()[key] for key in own})
        if objective_for(earlier, theirs.vocab_size, theirs.separator).backbone() != inputs.objective.backbone():
            yield f"{' and '.join(map(changes.__getitem__, own))}, for which the objective needs another network"
    if not inputs.train.tokenizer.same_as(tokenizer):
        advice = "`did prepare --tokenizer` also takes a run or a checkpoint"
        yield f"data.train has another tokenizer ({ours.name}, not {theirs.name}; {advice})"


def _changed_origins(recipe: Recipe, saved: Recipe, keys: tuple[str, ...]) -> Iterator[str]:
    for key in keys:
        before, now = saved.flat()[key], recipe.flat()[key]
        # `did submit` makes a path absolute.
        if now and not (before and Path(before).expanduser().resolve() == Path(now).expanduser().resolve()):
            yield f"{was_and_is(key, before, now)} (a run starts only once: {key}=null goes on)"


def _changed_data(inputs: Inputs, saved: CheckpointInfo) -> Iterator[str]:
    data, before, step = inputs.recipe.data, saved.recipe.data, saved.progress.step
    if saved.data_fingerprint != inputs.train.fingerprint:
        # The key stays in a job's recipe, and must not let in files that were replaced behind its back.
        if absolute_mix(data.train) == absolute_mix(before.train):
            yield f"data.train holds other data than {before.train} did (a new mix needs a new name)"
        elif not data.new_mix:
            yield f"data.train holds other data than {before.train} did (data.new_mix=true goes on with it)"
    # A larger batch gets to a range's examples before its first step.
    early = [one.steps for one in saved.skipped if one.start < saved.progress.position]
    ours, theirs = ({skip for skip in one.skips if skip.start <= step or skip in early} for one in (data, before))
    if ours != theirs:
        yield (
            f"{was_and_is('data.skip_steps', before.skip_steps, data.skip_steps)}, and the run is at step {step} "
            f"(branch from a checkpoint before step {min(step, *(skip.start for skip in ours ^ theirs))})"
        )


def _stream_of(saved: CheckpointInfo, inputs: Inputs) -> Stream:
    """Finds the data of a checkpoint that does not say where its sources are, perhaps within the new mix."""
    if inputs.train.fingerprint == saved.data_fingerprint:
        return inputs.train
    for mix in (saved.recipe.data.train, *(location for _, location in parse_mix(inputs.recipe.data.train))):
        with contextlib.suppress(InputError):
            if (stream := open_stream(saved.recipe, "data.train", mix)).fingerprint == saved.data_fingerprint:
                return stream
    raise InputError(
        f"data.new_mix: the checkpoint is of an older format, and its data is no longer at {saved.recipe.data.train}. "
        "Resume or branch once with that data where it is now, and change the mix after the next checkpoint"
    )


def _new_mix(stream: Stream, position: int) -> Iterator[str]:
    for source, mark in zip(stream.sources, stream.bookmarks(position), strict=False):
        place = f"goes on after {mark.taken / source.examples.size:.3g} epochs" if mark.taken else "starts"
        yield f"the new mix: {source.examples.dataset.location} {place}"


def _rate_jumps(before: Schedule, now: Schedule, step: int) -> bool:
    """Compares them at one step, so that a curve's own slope is no jump."""
    return not math.isclose(before.lr(step), now.lr(step), rel_tol=_JUMP)


def _new_schedule(before: Schedule, now: Schedule, step: int) -> Iterator[str]:
    if now.steps != before.steps and now.unit != "steps":
        yield f"train.{now.unit}={now.length:g} is now reached at step {now.steps}, and not {before.steps}"
    if _rate_jumps(before, now, step):
        yield (
            f"warning: the learning rate jumps from {before.lr(step):.2e} to {now.lr(step + 1):.2e} at step "
            f"{step + 1}. If that is not meant, start a new run.dir, with run.branch_from at a checkpoint where the "
            "two schedules still agree"
        )
