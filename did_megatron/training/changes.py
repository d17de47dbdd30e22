"""Finds the differences between a recipe and stored weights or a checkpoint that forbid starting from them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from did_megatron.checkpoints.loading import has_tensor
from did_megatron.checkpoints.store import Checkpoint, CheckpointInfo
from did_megatron.checkpoints.weights import PretrainedWeights, Weights
from did_megatron.data_pipeline.locations import absolute_mix
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.objectives import objective_for
from did_megatron.recipes.keys import changed_keys, was_and_is
from did_megatron.recipes.plugin_code import changed_modules, plugin_digests
from did_megatron.recipes.schema import Recipe
from did_megatron.training.inputs import Inputs
from did_megatron.training.origins import SHAPE_KEYS

# If one of these changed, the saved weights would mean something else.
_MODEL_KEYS = (*SHAPE_KEYS, "objective.name")
# If one of these changed, so would the optimizer's state or the saved position in the data.
_RUN_KEYS = ("optimizer.name", "run.seed", "data.seq_len", "data.long_documents", "train.batch_ramp")


def edited_plugins(recipe: Recipe, saved: CheckpointInfo) -> dict[str, str]:
    """A sentence on each outside class whose code is not what the checkpoint was trained with."""
    return {
        name: f"the code of {name} has changed since step {saved.progress.step}, in {' and '.join(modules)}"
        for name, digests in plugin_digests(recipe).items()
        if (modules := changed_modules(saved.plugins.get(name, {}), digests))
    }


def weight_problems(inputs: Inputs, source: Weights, converts: bool) -> Iterator[str]:
    """The reasons why a new run cannot start from these weights."""
    recipe = inputs.recipe
    tokenizer = inputs.train.tokenizer
    if isinstance(source, PretrainedWeights):
        if not tokenizer.has_ids_of(source.tokenizer):
            advice = f"prepare it with --tokenizer {recipe.run.init_from}"
            yield f"data.train has another tokenizer ({tokenizer.info.name}): {advice}"
        if (window := source.info.window) and window < recipe.data.seq_len:
            yield f"their sliding_window={window} is shorter than data.seq_len={recipe.data.seq_len}, and we have none"
        return
    keys = [key for key in SHAPE_KEYS if not (converts and key in ("data.mode", "model.norm_bias"))]
    theirs = source.recipe
    if converts:  # no key of their objective holds
        theirs = theirs.model_copy(update={"objective": recipe.objective})
    elif "length_fraction" in dict(theirs.objective):  # a new run may add or drop the tensors for lengths
        theirs = theirs.changed({"objective.length_fraction": inputs.objective.config.length_fraction})
    yield from _model_problems(inputs, theirs, source.tokenizer, keys)
    for leaf in ("right_token", "neighbour_gates") if converts else ():
        is_kept_or_given_up = getattr(inputs.architecture.spec, leaf) or dict(recipe.objective).get(leaf) is False
        if not is_kept_or_given_up and has_tensor(source, f"{leaf}.weight"):
            yield (
                f"their logits depend on objective.{leaf}, a path that {recipe.objective.name} has no place for "
                f"(objective.{leaf}=false starts without it)"
            )


def checkpoint_problems(inputs: Inputs, checkpoint: Checkpoint, origins: Sequence[str]) -> Iterator[str]:
    """The reasons why a run cannot continue from a checkpoint. `origins` are the origin keys that may not change."""
    recipe = inputs.recipe
    saved = checkpoint.info
    tokenizer = Tokenizer.stored_in(checkpoint.folder, saved.tokenizer)
    yield from _model_problems(inputs, saved.recipe, tokenizer, [*_MODEL_KEYS, *_RUN_KEYS])
    old_base, new_base = (one.model.base_width for one in (saved.recipe, recipe))
    if (old_base or saved.recipe.model.width) != (new_base or saved.recipe.model.width):
        yield was_and_is("model.base_width", old_base, new_base)
    for key in origins:
        before, now = (one.flat()[key] for one in (saved.recipe, recipe))
        # Paths are compared resolved, since `did submit` makes them absolute.
        if now and not (before and Path(before).expanduser().resolve() == Path(now).expanduser().resolve()):
            yield f"{was_and_is(key, before, now)} (a run starts only once: {key}=null goes on)"
    if tokenizer.same_as(inputs.train.tokenizer):
        yield from _data_problems(inputs, saved)
    if recipe.train.steps and recipe.train.steps < saved.progress.step:
        yield f"train.steps is {recipe.train.steps} and the run is at step {saved.progress.step}"


def _model_problems(inputs: Inputs, saved: Recipe, tokenizer: Tokenizer, fixed_keys: list[str]) -> Iterator[str]:
    changes = changed_keys(saved, inputs.recipe)
    if "objective.name" not in changes:
        fixed_keys = fixed_keys + [f"objective.{leaf}" for leaf in inputs.objective.weight_keys]
    yield from (text for key, text in changes.items() if key in fixed_keys)
    old_settings = {
        key: value for key, value in saved.flat().items() if key in changes and key.startswith("objective.")
    }
    if old_settings and changes.keys().isdisjoint(_MODEL_KEYS):
        old = objective_for(inputs.recipe.changed(old_settings), tokenizer.info.vocab_size, tokenizer.info.separator)
        if old.backbone() != inputs.objective.backbone():
            yield f"{' and '.join(changes[key] for key in old_settings)}, for which the objective needs another network"
    if not inputs.train.tokenizer.same_as(tokenizer):
        names = f"{inputs.train.tokenizer.info.name}, not {tokenizer.info.name}"
        yield f"data.train has another tokenizer ({names}; `did prepare --tokenizer` also takes a run or a checkpoint)"


def _data_problems(inputs: Inputs, saved: CheckpointInfo) -> Iterator[str]:
    data = inputs.recipe.data
    before = saved.recipe.data
    step = saved.progress.step
    if saved.data_fingerprint != inputs.train.fingerprint:
        # `data.new_mix` stays in a job's recipe, so it must not let in files that were replaced in place.
        if absolute_mix(data.train) == absolute_mix(before.train):
            yield f"data.train holds other data than {before.train} did (a new mix needs a new name)"
        elif not data.new_mix:
            yield f"data.train holds other data than {before.train} did (data.new_mix=true goes on with it)"
    # With a larger batch, a run reaches a range's examples before the range's first step.
    reached = [skipped.steps for skipped in saved.skipped if skipped.start < saved.progress.position]
    changed = [skip.start for skip in set(data.skips) ^ set(before.skips) if skip.start <= step or skip in reached]
    if changed:
        yield (
            f"{was_and_is('data.skip_steps', before.skip_steps, data.skip_steps)}, and the run is at step {step} "
            f"(branch from a checkpoint before step {min(step, *changed)})"
        )
