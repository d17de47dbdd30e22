"""What a run starts from (`run.init_from`, `run.branch_from`), and what that adds to its recipe."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from did_megatron.checkpoints.store import Checkpoint, CheckpointInfo, checkpoint_meant_by, newest_readable
from did_megatron.checkpoints.weights import PretrainedWeights, Weights, find_weights
from did_megatron.errors import InputError, Say
from did_megatron.objectives import BUILT_IN, family_of, objective_class, objective_for
from did_megatron.objectives.base import Objective
from did_megatron.recipes.keys import as_text, from_text
from did_megatron.recipes.loading import RecipeText, build_recipe, check_trust, read_recipe
from did_megatron.recipes.places import check_local
from did_megatron.recipes.plugins import keys_of
from did_megatron.recipes.schema import KEYS, ORIGIN_KEYS, Recipe
from did_megatron.training.run_folder import home_of

# What decides which tensors a model has and what they compute, besides its objective and its tokenizer.
SHAPE_KEYS = (*(key for key in KEYS if key.startswith("model.") and key != "model.dropout"), "data.mode")
NO_DATA = "\0"  # as `data.train`: assume a vocabulary, and sequences of the full length


def resolve_recipe(
    name: str,
    overrides: Sequence[str] = (),
    defaults: dict[str, str] | None = None,
    if_missing: Say | None = None,
    trust: bool = False,
) -> Recipe:
    """Loads a recipe with the shape of the model that the run starts from. `if_missing` makes that optional."""
    text = read_in_place(name, overrides, defaults)
    check_trust(text, overrides, trust)
    return with_origins_shape(text, if_missing)


def with_origins_shape(text: RecipeText, if_missing: Say | None = None) -> Recipe:
    """Types a recipe that has passed `check_trust`, with the shape of the model that the run starts from."""
    try:
        source = _source_of_shape(text.values)
    except InputError as error:
        if not if_missing:
            raise
        if_missing(f"warning: {error}; assuming the recipe's own shape")
        source = None
    if source is None:
        return build_recipe(text)
    if text.values.get("data.train") == NO_DATA:
        text = text._replace(values=text.values | {"data.assumed_vocab_size": str(source.model.tokenizer.vocab_size)})
    named = source.recipe.changed({"objective.name": text.values.get("objective.name", KEYS["objective.name"].default)})
    is_same = takes_weights_as_they_are(named.trusted(), source.model)
    free = set(source.free_keys)
    if source.may_convert and not is_same:
        free |= {"data.mode"} & text.own.keys()
        free |= set() if source.recipe.model.norm_bias else {"model.norm_bias"}
    text = _with_values_of(source, [key for key in SHAPE_KEYS if key not in free], text, KEYS)
    recipe = build_recipe(text)
    kind = objective_class(recipe)
    if is_same:
        return build_recipe(
            _with_values_of(source, [f"objective.{leaf}" for leaf in kind.weight_keys], text, keys_of(recipe))
        )
    theirs = source.built_in_objective()
    settings = (
        kind.settings_after_conversion(recipe, bool(theirs and theirs.predicts_next)) if source.may_convert else {}
    )
    unset = {leaf: value for leaf, value in settings.items() if dict(recipe.objective)[leaf] is None}
    recipe = recipe.changed({f"objective.{leaf}": value for leaf, value in unset.items()})
    return _with_room_for_the_shift(recipe, source) if source.may_convert else recipe


def takes_weights_as_they_are(recipe: Recipe, source: Weights | CheckpointInfo) -> bool:
    """Whether the recipe's objective needs no conversion of the source's weights."""
    return recipe.objective.name == source.recipe.objective.name or family_of(recipe) == source.objective_family


def read_in_place(name: str, overrides: Sequence[str], defaults: dict[str, str] | None = None) -> RecipeText:
    """Reads a recipe with `run.dir` following a run's own recipe through a copy or a move."""
    text = read_recipe(name, overrides, defaults)
    if not any(override.startswith("run.dir=") for override in overrides):
        text.values["run.dir"] = home_of(text.path, text.values["run.dir"])
    return text


def find_branch_point(name: str) -> Checkpoint:
    check_local("run.branch_from", name)
    path = Path(name).expanduser()
    if (folder := checkpoint_meant_by(path)) is None:
        found = "is not a checkpoint, or a run folder with one" if path.exists() else "does not exist"
        raise InputError(f"run.branch_from: {path} {found}. For weights alone, such as an export, set run.init_from")
    return Checkpoint.at(folder)


def find_initial_weights(name: str, fetches_files: bool = True) -> Weights:
    check_local("run.init_from", name)
    try:
        return find_weights(name, fetches_files=fetches_files)
    except InputError as error:
        raise type(error)(f"run.init_from: {error}") from None


def was_and_is(key: str, before: Any, now: Any) -> str:
    return f"{key} was {as_text(before)} and is now {as_text(now)}"


class _ShapeSource(NamedTuple):
    label: str  # for messages
    model: Weights | CheckpointInfo
    may_convert: bool = False  # whether the run may have another objective
    free_keys: frozenset[str] = frozenset()  # those of the shape on which it has no say

    @property
    def recipe(self) -> Recipe:
        return self.model.recipe

    def built_in_objective(self) -> Objective | None:
        """The built-in objective of the source's family. Outside code that the user did not name cannot be asked."""
        if (name := self.model.objective_family) not in BUILT_IN:
            return None
        recipe = self.recipe.changed({"objective.name": name})
        kind = objective_class(recipe)
        shared = {leaf: value for leaf, value in recipe.objective if leaf in kind.Settings.model_fields}
        return kind(kind.Settings.model_construct(**shared), recipe, 1, 0)


def _source_of_shape(values: dict[str, str]) -> _ShapeSource | None:
    """Finds the recipe whose shape the run takes. Once it has a checkpoint, its origin is never read again."""
    init_from, branch_from = (from_text(values.get(key, ""), KEYS[key]) for key in ORIGIN_KEYS)
    if own := newest_readable(Path(values["run.dir"]).expanduser()):
        run = own.info.recipe.run
        return _ShapeSource(f"the weights in {own.folder}", own.info) if run.init_from or run.branch_from else None
    if branch_from:
        point = find_branch_point(branch_from)
        return _ShapeSource(f"run.branch_from: the weights in {point.folder}", point.info)
    if not init_from:
        return None
    weights = find_initial_weights(init_from, fetches_files=False)
    if isinstance(weights, PretrainedWeights):
        free = frozenset({"data.mode", "model.time_width"})
        return _ShapeSource(f"run.init_from: the weights of {weights.name}", weights, True, free)
    return _ShapeSource(f"run.init_from: the weights in {weights.folder}", weights, True)


def _with_values_of(
    source: _ShapeSource, keys: list[str], text: RecipeText, fields: dict[str, FieldInfo]
) -> RecipeText:
    """Adds the source's values of these keys, which win over a shipped recipe's and must agree with the user's."""
    theirs, model, problems = {key: source.recipe.flat().get(key) for key in keys}, source.recipe.model, []
    implied = {
        "model.mlp_width": model.inner_width,
        "model.kv_heads": model.query_groups,
        "model.head_dim": model.head_size,
    }
    for key in filter(text.own.__contains__, theirs):
        given = from_text(text.values[key], fields[key])
        with contextlib.suppress(ValidationError):
            given = TypeAdapter(fields[key].annotation or str).validate_python(given)
        if given not in (theirs[key], implied.get(key, theirs[key])):
            problems.append(was_and_is(key, theirs[key], given))
    if problems:
        raise InputError(
            f"{source.label} do not fit: {'; '.join(problems)}. Leave the shape unset, and they bring their own"
        )
    return text._replace(values=text.values | {key: as_text(value) for key, value in theirs.items()})


def _with_room_for_the_shift(recipe: Recipe, source: _ShapeSource) -> Recipe:
    """Gives RMSNorm a bias if the source's adaLN is to be folded into it."""
    theirs = source.built_in_objective()
    ours = objective_for(recipe, 1, 0).architecture
    may_have_time = theirs is None or theirs.backbone().time_input  # a bias that is not needed starts at zero
    if ours.has_norm_bias or ours.spec.time_input or not may_have_time:
        return recipe
    if recipe.model.norm_bias is False:
        raise InputError(f"{source.label} do not fit: model.norm_bias=false leaves no place for their adaLN's shift")
    return recipe.changed({"model.norm_bias": True})
