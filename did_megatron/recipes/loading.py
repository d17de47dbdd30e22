"""Reads a recipe and its `key=value` overrides, and types it with the keys of the plug-ins that it names."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from did_megatron.errors import InputError
from did_megatron.recipes.constraints import check_layout
from did_megatron.recipes.keys import explain, from_text, known_key, split_override, takes_list
from did_megatron.recipes.migrations import todays_name
from did_megatron.recipes.places import check_local
from did_megatron.recipes.plugins import (
    PLUGIN_KINDS,
    is_outside,
    keys_of,
    outside_names,
    plugin_classes,
    settings_for,
    untrusted,
)
from did_megatron.recipes.schema import ALTERNATIVES, KEYS, NULLS, ORIGIN_KEYS, Recipe
from did_megatron.recipes.yaml_files import SHIPPED, YamlValue, find_yaml, read_yaml


class FileKeys(NamedTuple):
    """The keys that one file sets."""

    values: dict[str, str]
    places: dict[str, str]  # their lines, for messages


class RecipeText(NamedTuple):
    """A recipe's values as text, before they are typed."""

    path: Path
    values: dict[str, str]
    own: dict[str, str]  # the keys that the user set, and not a shipped file; each with its place, for messages


def load_recipe(
    name: str, overrides: Sequence[str] = (), defaults: dict[str, str] | None = None, trust: bool = False
) -> Recipe:
    """Reads and types a recipe. Outside code is imported only if an override names it, or with `trust`."""
    text = read_recipe(name, overrides, defaults)
    check_trust(text, overrides, trust)
    return build_recipe(text)


def read_recipe(name: str, overrides: Sequence[str] = (), defaults: dict[str, str] | None = None) -> RecipeText:
    path, own = find_yaml(name, "recipe"), dict[str, str]()
    values = {"run.dir": f"runs/{path.stem}", **(defaults or {})}
    for file, (layer, places) in _layers(path, ()):
        values |= layer
        own |= places if file.resolve().parent != SHIPPED.resolve() else {}
    for key, value in map(split_override, overrides):
        values |= _clearing_alternatives({recipe_key(key): value}, "")
        own[todays_name(key)] = ""
    values |= cleared_origins({todays_name(key): value for key, value in map(split_override, overrides)})
    return RecipeText(path, values, own)


def check_trust(text: RecipeText, typed: Sequence[str], trust: bool) -> None:
    """Refuses outside code that only a file names, and none of the overrides that the user typed."""
    overrides = {todays_name(key): value for key, value in map(split_override, typed)}
    for key in (kind.key for kind in PLUGIN_KINDS if not trust and kind.key not in overrides):
        for name in filter(is_outside, text.values.get(key, "").split(",")):
            raise InputError(f"{text.own.get(key, '')}{untrusted(key, name.strip())}")


def build_recipe(text: RecipeText) -> Recipe:
    """Types a recipe that has passed `check_trust`, which imports its plug-ins."""
    recipe = _without_plugins(text.values)
    # Not in the schema, which also types the recipes that runs have stored.
    check_local("run.dir", recipe.run.dir)
    check_local("data.cache_dir", recipe.data.cache_dir)
    recipe = recipe.trusted() if outside_names(recipe) else recipe
    keys = keys_of(recipe)
    # A shipped recipe's keys for another plug-in, such as AdamW's betas, are dropped. The user's own are refused.
    for key in filter(text.own.__contains__, text.values):
        known_key(key, keys, text.own[key])
    given = {key: from_text(value, keys[key]) for key, value in text.values.items() if key in keys}
    own: dict[str, Any] = {}
    for kind in PLUGIN_KINDS:
        prefix = f"{kind.section}."
        section = {key.removeprefix(prefix): value for key, value in given.items() if key.startswith(prefix)}
        for cls in plugin_classes(recipe, kind):
            settings = settings_for(cls, kind, section).model_dump(mode="json")
            own |= {prefix + leaf: value for leaf, value in settings.items()}
    for key, value in own.items():
        if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(x, list | dict) for x in value)):
            raise InputError(f"{key}: a plug-in's key must hold a number, a text, a boolean or a list of those")
    recipe = recipe.changed(own)
    for group in ALTERNATIVES:
        if all(recipe.flat()[key] is None for key in group):
            raise InputError(f"one of {', '.join(group)} must be set")
    check_layout(recipe)
    return recipe


def load_resolved_recipe(path: Path) -> Recipe:
    """Reads the recipe that a run wrote for itself, and imports nothing. YAML types its plug-ins' keys."""
    recipe = _without_plugins(read_recipe(str(path.absolute())).values)
    leaves = _leaves(read_yaml(path).entries(), set(Recipe.model_fields))
    stored = {recipe_key(name): value for name, value in leaves if name != "extends"}
    return recipe.changed({key: value.typed() for key, value in stored.items() if key not in KEYS})


def default_keys() -> dict[str, FieldInfo]:
    """The keys of a recipe with the default objective and optimizer."""
    return keys_of(_without_plugins({"run.dir": ".", "data.train": "."}))


def _without_plugins(values: dict[str, str]) -> Recipe:
    sections: dict[str, dict[str, Any]] = {section: {} for section in Recipe.model_fields}
    for key in filter(KEYS.__contains__, values):
        section, leaf = key.split(".")
        sections[section][leaf] = from_text(values[key], KEYS[key])
    try:
        return Recipe.model_validate(sections)
    except ValidationError as error:
        raise InputError(explain(error, KEYS)) from None


def recipe_key(key: str, more: dict[str, FieldInfo] | None = None, place: str = "") -> str:
    """Today's name of a key. One that may be a plug-in's is let through, to be checked when that has been imported."""
    section, _, leaf = (name := todays_name(key)).partition(".")
    if name in KEYS | (more or {}) or (leaf.isidentifier() and any(kind.section == section for kind in PLUGIN_KINDS)):
        return name
    return known_key(key, default_keys() | (more or {}), place)


def cleared_origins(layer: dict[str, str]) -> dict[str, str]:
    """A null for the origin that a file or a command would inherit, if it names the other.

    A branch's own recipe may hold both, as a record of where its source came from.
    """
    given = [key for key in ORIGIN_KEYS if layer.get(key, "").lower() not in NULLS]
    return {key: "null" for key in ORIGIN_KEYS if given and key not in given}


def _clearing_alternatives(values: dict[str, str], place: str) -> dict[str, str]:
    for group in ALTERNATIVES:
        given = [key for key in group if values.get(key, "").lower() not in NULLS]
        if len(given) > 1:
            raise InputError(f"{place}{' and '.join(given)} say the same thing: keep one")
        if given:
            values = dict.fromkeys(group, "null") | values
    return values


def _layers(path: Path, extended_by: tuple[Path, ...]) -> Iterator[tuple[Path, FileKeys]]:
    """The file and those that it extends, deepest first."""
    if path.resolve() in extended_by:
        raise InputError(f"{path} extends itself")
    if not (root := read_yaml(path)).is_table:
        raise InputError(f"{path} is not a recipe: expected sections such as `train:`")
    keys = read_keys(path, root.entries(), others=("extends",))
    if "extends" in keys.values:
        base = find_yaml(keys.values.pop("extends"), "recipe", beside=path.parent)
        yield from _layers(base, (*extended_by, path.resolve()))
    yield path, keys


def read_keys(
    path: Path,
    entries: Iterable[tuple[str, YamlValue]],
    more: dict[str, FieldInfo] | None = None,
    others: Sequence[str] = (),
) -> FileKeys:
    """Reads dotted keys and their text: recipe keys, those in `more`, and the untyped `others`."""
    values, places = dict[str, str](), dict[str, str]()
    keys = KEYS | (more or {})
    for name, value in _leaves(entries, {*Recipe.model_fields, *(key.partition(".")[0] for key in keys)}):
        key = name if name in others else recipe_key(name, more, value.place)
        if key in values:
            raise InputError(f"{value.place}{key} is set twice")
        may_be_list = takes_list(keys[key]) if key in keys else key not in others
        values[key] = ",".join(value.texts(key)) if may_be_list else value.text(key)
        places[key] = value.place
    return FileKeys(_clearing_alternatives(values, f"{path}: ") | cleared_origins(values), places)


def _leaves(entries: Iterable[tuple[str, YamlValue]], sections: set[str]) -> Iterator[tuple[str, YamlValue]]:
    for name, value in entries:
        if value.is_table:
            yield from ((f"{name}.{leaf}", inner) for leaf, inner in value.entries())
        elif not (name in sections and value.scalar == ""):  # an empty section is harmless
            yield name, value
