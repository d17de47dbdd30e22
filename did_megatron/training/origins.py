"""Completes a recipe with the shape of the model that its run starts from: `run.init_from` or `run.branch_from`."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from did_megatron.checkpoints.authors import AuthorsInfo
from did_megatron.checkpoints.huggingface.config import PretrainedInfo
from did_megatron.checkpoints.huggingface.tokenizer import resolve_tokenizer
from did_megatron.checkpoints.mirror.cache import CachedCheckpoint
from did_megatron.checkpoints.mirror.store import Mirror
from did_megatron.checkpoints.store import Checkpoint, CheckpointInfo, checkpoint_meant_by, newest_readable
from did_megatron.checkpoints.weights import ModelInfo, Weights, find_model
from did_megatron.data_pipeline.locations import is_url
from did_megatron.errors import InputError, Say
from did_megatron.objectives import BUILT_IN, family_of, in_blocks, objective_class, objective_for
from did_megatron.recipes.keys import as_text, from_text, was_and_is
from did_megatron.recipes.loading import RecipeText, build_recipe, check_trust, read_recipe
from did_megatron.recipes.places import check_no_login
from did_megatron.recipes.schema import KEYS, NULLS, ORIGIN_KEYS, Recipe, section_keys
from did_megatron.training.run_folder import home_of

T = TypeVar("T")
# The keys that decide which tensors a model has and what they compute, besides its objective and its tokenizer.
_ONLY_FOR_TRAINING = ("model.dropout", "model.base_width")
SHAPE_KEYS = (*(key for key in KEYS if key.startswith("model.") and key not in _ONLY_FOR_TRAINING), "data.mode")
NO_DATA = "\0"  # as `data.train`: assume a vocabulary, and sequences of the full length


class _Source(NamedTuple):
    """The model whose shape a run takes."""

    label: str  # for messages
    info: ModelInfo
    may_convert: bool = False  # whether the run may have another objective


def resolve_recipe(
    name: str,
    overrides: Sequence[str] = (),
    defaults: dict[str, str] | None = None,
    if_missing: Say | None = None,
    trust: bool = False,
) -> Recipe:
    """Loads a recipe with its origin's shape. With `if_missing`, an origin that cannot be read is only a warning."""
    text = read_in_place(name, overrides, defaults)
    check_trust(text, overrides, trust)
    return with_origins_shape(text, if_missing)


def read_in_place(name: str, overrides: Sequence[str], defaults: dict[str, str] | None = None) -> RecipeText:
    """Reads a recipe. If it lies in a run's folder, its `run.dir` follows that folder through a copy or a move."""
    text = read_recipe(name, overrides, defaults)
    if not any(override.startswith("run.dir=") for override in overrides):
        text.values["run.dir"] = home_of(text.path, text.values["run.dir"])
    return text


def with_origins_shape(text: RecipeText, if_missing: Say | None = None) -> Recipe:
    """Types a recipe that has passed `check_trust`, with the shape of the model that the run starts from."""
    source = None
    try:
        source = _find_source(text.values)
    except InputError as error:
        if not if_missing:
            raise
        if_missing(f"warning: {error}; assuming the recipe's own shape")
    if source is None:
        return build_recipe(text)
    info = source.info
    if text.values.get("data.train") == NO_DATA:
        text.values["data.assumed_vocab_size"] = str(_vocab_size_of(info, text.values.get("run.init_from", "")))
    # A run that goes on keeps its rates. A new run's own base width belongs with its own optimizer.lr.
    if "model.base_width" not in (text.values if source.may_convert else text.user_keys):
        text.values["model.base_width"] = as_text(info.recipe.model.base_width)
    objective = text.values.get("objective.name", KEYS["objective.name"].default)
    renamed = info.recipe.changed({"objective.name": objective}).trusted()
    inherited = {key: KEYS[key] for key in SHAPE_KEYS}
    if isinstance(info, PretrainedInfo):  # transformers has no counterpart of these
        del inherited["data.mode"], inherited["model.time_width"]
    if _is_of_family(renamed, info):
        _inherit_unset(text, info.recipe, "block")
    wants_blocks = text.values.get("objective.block", "").lower() not in (*NULLS, "0")
    if _is_of_family(renamed, info) and wants_blocks == in_blocks(info.recipe):
        cls = objective_class(renamed)
        keys = section_keys("objective", cls.Settings)
        inherited |= {f"objective.{leaf}": keys[f"objective.{leaf}"] for leaf in cls.weight_keys}
        _inherit_unset(text, info.recipe, "length_fraction", "lean")  # or fine-tuning would forget them
    elif source.may_convert:
        if "data.mode" in text.user_keys:
            inherited.pop("data.mode", None)
        if not info.recipe.model.norm_bias:
            del inherited["model.norm_bias"]
        return _for_conversion(_inheriting(text, source, inherited), source)
    return _inheriting(text, source, inherited)


def _vocab_size_of(info: ModelInfo, name: str) -> int:
    if isinstance(info, PretrainedInfo):
        return resolve_tokenizer(name).info.vocab_size
    return info.vocab_size if isinstance(info, AuthorsInfo) else info.tokenizer.vocab_size


def needs_no_conversion(recipe: Recipe, source: Weights | ModelInfo) -> bool:
    """Whether the recipe's objective takes the source's weights as they are."""
    return _is_of_family(recipe, source) and in_blocks(recipe) == in_blocks(source.recipe)


def _is_of_family(recipe: Recipe, source: Weights | ModelInfo) -> bool:
    return recipe.objective.name == source.recipe.objective.name or family_of(recipe) == source.objective_family


def _inherit_unset(text: RecipeText, theirs: Recipe, *leaves: str) -> None:
    for leaf in leaves:
        if (value := dict(theirs.objective).get(leaf)) and text.values.get(f"objective.{leaf}", "").lower() in NULLS:
            text.values[f"objective.{leaf}"] = as_text(value)


def open_origin(key: str, name: str, find: Callable[[str], T]) -> T:
    """Calls `find` on the value of an origin's key, and names the key in any error."""
    check_no_login(key, name)
    try:
        return find(name)
    except InputError as error:
        raise type(error)(f"{key}: {error}") from None


def find_branch_point(name: str) -> Checkpoint:
    if is_url(name):
        return CachedCheckpoint.at(name).whole()
    path = Path(name).expanduser()
    if (folder := checkpoint_meant_by(path)) is None:
        found = "is not a checkpoint, or a run folder with one" if path.exists() else "does not exist"
        raise InputError(f"{path} {found}. For weights alone, such as an export, set run.init_from")
    return Checkpoint.at(folder)


def _find_source(values: dict[str, str]) -> _Source | None:
    """Once a run has a checkpoint, that gives the shape, and the origin is never read again."""
    init_from, branch_from = (from_text(values.get(key, ""), KEYS[key]) for key in ORIGIN_KEYS)
    if newest := newest_readable(Path(values["run.dir"]).expanduser()):
        run = newest.info.recipe.run
        return _Source(f"the weights in {newest.folder}", newest.info) if run.init_from or run.branch_from else None
    if (init_from or branch_from) and (mirrored := _newest_mirrored(values)):  # the origin may be lost with the run
        return _Source(f"the weights in {values['checkpoint.mirror']}", mirrored)
    if branch_from:
        point = open_origin("run.branch_from", branch_from, find_branch_point)
        return _Source(f"run.branch_from: the weights in {point.folder}", point.info)
    if init_from:
        _, info, _ = open_origin("run.init_from", init_from, find_model)
        return _Source(f"run.init_from: the weights of {init_from}", info, may_convert=True)
    return None


def mirror_in(values: dict[str, str]) -> str | None:
    return from_text(values.get("checkpoint.mirror", ""), KEYS["checkpoint.mirror"])


def _newest_mirrored(values: dict[str, str]) -> CheckpointInfo | None:
    """The newest checkpoint in the run's mirror, if that is of a run with an origin."""
    if url := mirror_in(values):
        info = open_origin("checkpoint.mirror", url, lambda url: next(Mirror(url).indexes(), None))
        return info if info and (info.recipe.run.init_from or info.recipe.run.branch_from) else None
    return None


def _inheriting(text: RecipeText, source: _Source, keys: dict[str, FieldInfo]) -> Recipe:
    """Builds the recipe with the source's values of `keys`. They replace a shipped file's and must match the user's."""
    theirs = {key: source.info.recipe.flat().get(key) for key in keys}
    model = source.info.recipe.model
    implied = {
        "model.mlp_width": model.inner_width,
        "model.kv_heads": model.query_groups,
        "model.head_dim": model.head_size,
    }
    problems = []
    for key in filter(text.user_keys.__contains__, keys):
        given = from_text(text.values[key], keys[key])
        with contextlib.suppress(ValidationError):
            given = TypeAdapter(keys[key].annotation or str).validate_python(given)
        if given not in (theirs[key], implied.get(key, theirs[key])):
            problems.append(was_and_is(key, theirs[key], given))
    if problems:
        raise InputError(f"{source.label} do not fit: {'; '.join(problems)}. Leave the shape unset to take theirs")
    return build_recipe(text._replace(values=text.values | {key: as_text(value) for key, value in theirs.items()}))


def _for_conversion(recipe: Recipe, source: _Source) -> Recipe:
    """Sets the keys that a conversion from another objective needs, where the user has not."""
    theirs = None  # an outside objective cannot be asked, since the user has not trusted its code
    if source.info.objective_family in BUILT_IN:
        stored = source.info.recipe.changed({"objective.name": source.info.objective_family})
        cls = objective_class(stored)
        shared = {leaf: value for leaf, value in stored.objective if leaf in cls.Settings.model_fields}
        theirs = cls(cls.Settings.model_construct(**shared), stored, 1, 0).arranged(stored)
    settings = objective_class(recipe).settings_after_conversion(recipe, bool(theirs and theirs.predicts_next))
    unset = (leaf for leaf in settings if dict(recipe.objective)[leaf] is None)
    recipe = recipe.changed({f"objective.{leaf}": settings[leaf] for leaf in unset})

    # If the source's adaLN is folded into the norms, they need a bias. A bias that was not needed stays at zero.
    ours = objective_for(recipe, 1, 0).architecture
    if ours.has_norm_bias or ours.spec.time_input or (theirs and not theirs.backbone().time_input):
        return recipe
    if recipe.model.norm_bias is False:
        raise InputError(f"{source.label} do not fit: model.norm_bias=false leaves no place for their adaLN's shift")
    return recipe.changed({"model.norm_bias": True})
