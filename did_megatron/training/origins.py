"""What a run starts from (`run.init_from`, `run.branch_from`), and what that adds to its recipe."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from did_megatron.checkpoints.store import Checkpoint, checkpoint_meant_by, newest_readable
from did_megatron.checkpoints.weights import Weights, find_weights
from did_megatron.errors import InputError, Say
from did_megatron.recipes.keys import as_text, from_text
from did_megatron.recipes.loading import RecipeText, build_recipe, check_trust, read_recipe
from did_megatron.recipes.schema import KEYS, Recipe
from did_megatron.training.run_folder import home_of

# What decides which tensors a model has, besides its objective and its tokenizer.
SHAPE_KEYS = (
    *("model.layers", "model.width", "model.heads", "model.style", "model.mlp_width", "model.time_width"),
    "data.mode",
)
ORIGIN_KEYS = ("run.init_from", "run.branch_from")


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
    return build_recipe(text._replace(values=text.values | (_shape_from(*source, text) if source else {})))


def read_in_place(name: str, overrides: Sequence[str], defaults: dict[str, str] | None = None) -> RecipeText:
    """Reads a recipe with `run.dir` following a run's own recipe through a copy or a move."""
    text = read_recipe(name, overrides, defaults)
    if not any(override.startswith("run.dir=") for override in overrides):
        text.values["run.dir"] = home_of(text.path, text.values["run.dir"])
    return text


def find_branch_point(name: str) -> Checkpoint:
    path = Path(name).expanduser()
    if (folder := checkpoint_meant_by(path)) is None:
        found = "is not a checkpoint, or a run folder with one" if path.exists() else "does not exist"
        raise InputError(f"run.branch_from: {path} {found}. For weights alone, such as an export, set run.init_from")
    return Checkpoint.at(folder)


def find_initial_weights(name: str, fetches_files: bool = True) -> Weights:
    try:
        return find_weights(name, fetches_files=fetches_files)
    except InputError as error:
        raise type(error)(f"run.init_from: {error}") from None


def was_and_is(key: str, before: Any, now: Any) -> str:
    return f"{key} was {as_text(before)} and is now {as_text(now)}"


def _source_of_shape(values: dict[str, str]) -> tuple[str, Recipe] | None:
    """Finds the recipe whose shape the run takes. Once it has a checkpoint, its origin is never read again."""
    init_from, branch_from = (from_text(values.get(key, ""), KEYS[key]) for key in ORIGIN_KEYS)
    if own := newest_readable(Path(values["run.dir"]).expanduser()):
        run = own.info.recipe.run
        return (f"the weights in {own.folder}", own.info.recipe) if run.init_from or run.branch_from else None
    if branch_from:
        point = find_branch_point(branch_from)
        return f"run.branch_from: the weights in {point.folder}", point.info.recipe
    if init_from:
        weights = find_initial_weights(init_from, fetches_files=False)
        return f"run.init_from: the weights in {weights.folder}", weights.recipe
    return None


def _shape_from(source: str, recipe: Recipe, text: RecipeText) -> dict[str, str]:
    """The source's shape keys, which win over a shipped recipe's and must agree with the user's."""
    shape, problems = {key: recipe.flat()[key] for key in SHAPE_KEYS}, []
    for key in filter(text.own.__contains__, shape):
        given = from_text(text.values[key], KEYS[key])
        with contextlib.suppress(ValidationError):
            given = TypeAdapter(KEYS[key].annotation).validate_python(given)
        if given != shape[key]:
            problems.append(was_and_is(key, shape[key], given))
    if problems:
        raise InputError(f"{source} do not fit: {'; '.join(problems)}. Leave the shape unset, and they bring their own")
    return {key: as_text(value) for key, value in shape.items()}
