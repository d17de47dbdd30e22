"""Reads a recipe and its `key=value` overrides, and types it with the keys of the plug-ins that it names."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from did_megatron.errors import InputError
from did_megatron.recipes import plugins
from did_megatron.recipes.constraints import check_layout
from did_megatron.recipes.keys import explain, from_text, known_key, split_override, takes_list
from did_megatron.recipes.places import check_local, check_no_login
from did_megatron.recipes.schema import KEYS, NULLS, ORIGIN_KEYS, Recipe
from did_megatron.recipes.yaml_files import SHIPPED, YamlValue, find_yaml, read_yaml

# The keys of a group are ways to say one thing. Setting one of them clears the others.
_ALTERNATIVES = (
    ("train.steps", "train.tokens", "train.epochs", "train.flops"),
    ("train.batch_size", "train.batch_tokens"),
    ("optimizer.warmup_steps", "optimizer.warmup_fraction"),
)


class FileKeys(NamedTuple):
    """The keys that one file sets."""

    values: dict[str, str]
    places: dict[str, str]  # each key's file and line, for messages


class RecipeText(NamedTuple):
    """A recipe's values as text, before they are typed."""

    path: Path
    values: dict[str, str]
    user_keys: dict[str, str]  # the keys that come from the user and not from a shipped file, with their places


def load_recipe(
    name: str, overrides: Sequence[str] = (), defaults: dict[str, str] | None = None, trust: bool = False
) -> Recipe:
    """Reads and types a recipe. Outside code is imported only if an override names it, or with `trust`."""
    text = read_recipe(name, overrides, defaults)
    check_trust(text, overrides, trust)
    return build_recipe(text)


def read_recipe(name: str, overrides: Sequence[str] = (), defaults: dict[str, str] | None = None) -> RecipeText:
    path = find_yaml(name, "recipe")
    text = RecipeText(path, {"run.dir": f"runs/{path.stem}", **(defaults or {})}, {})
    _add_file(text, path, ())
    for key, value in map(split_override, overrides):
        text.values.update(_clearing_alternatives({recipe_key(key): value}, ""))
        text.user_keys[key] = ""
    text.values.update(cleared_origins(dict(map(split_override, overrides))))
    return text


def _add_file(text: RecipeText, path: Path, extended_by: tuple[Path, ...]) -> None:
    """Adds a file's keys to `text`, after those of the file that it extends."""
    if path.resolve() in extended_by:
        raise InputError(f"{path} extends itself")
    if not (root := read_yaml(path)).is_table:
        raise InputError(f"{path} is not a recipe: expected sections such as `train:`")
    values, places = read_keys(path, root.entries(), others=("extends",))
    if "extends" in values:
        _add_file(text, find_yaml(values.pop("extends"), "recipe", beside=path.parent), (*extended_by, path.resolve()))
    text.values.update(values)
    if path.resolve().parent != SHIPPED.resolve():
        text.user_keys.update(places)


def check_trust(text: RecipeText, overrides: Sequence[str], trust: bool) -> None:
    """Refuses outside code that a file names. Code that the user named in an override is trusted."""
    typed = dict(map(split_override, overrides))
    for key in (kind.key for kind in plugins.PLUGIN_KINDS if not trust and kind.key not in typed):
        for name in filter(plugins.is_outside, text.values.get(key, "").split(",")):
            raise InputError(f"{text.user_keys.get(key, '')}{plugins.untrusted(key, name.strip())}")


def build_recipe(text: RecipeText) -> Recipe:
    """Types a recipe that has passed `check_trust`. This imports its plug-ins."""
    recipe = _without_plugins(text.values)
    # These checks are not in the schema, since that must also accept what runs have stored.
    check_local("run.dir", recipe.run.dir)
    check_local("data.cache_dir", recipe.data.cache_dir)
    for key in ORIGIN_KEYS:
        check_no_login(key, recipe.flat()[key])
    recipe = recipe.trusted() if plugins.outside_names(recipe) else recipe
    keys = plugins.keys_of(recipe)
    # A shipped recipe's keys for another plug-in, such as AdamW's betas, are dropped. The user's are refused.
    for key in filter(text.user_keys.__contains__, text.values):
        known_key(key, keys, text.user_keys[key])
    sections = _sections(text.values, keys)
    for kind in plugins.PLUGIN_KINDS:
        for cls in plugins.plugin_classes(recipe, kind):
            settings = plugins.settings_for(cls, kind, sections[kind.section]).model_dump(mode="json")
            recipe = recipe.changed({f"{kind.section}.{leaf}": value for leaf, value in settings.items()})
    for key, value in recipe.flat().items():
        if any(isinstance(item, list | dict) for item in (value if isinstance(value, list) else [value])):
            raise InputError(f"{key}: a plug-in's key must hold a number, a text, a boolean or a list of those")
    for group in _ALTERNATIVES:
        if all(recipe.flat()[key] is None for key in group):
            raise InputError(f"one of {', '.join(group)} must be set")
    check_layout(recipe)
    return recipe


def load_resolved_recipe(path: Path) -> Recipe:
    """Reads the recipe that a run wrote for itself. No plug-in is imported, so YAML types the plug-ins' keys."""
    recipe = _without_plugins(read_recipe(str(path.absolute())).values)
    stored = _leaves(read_yaml(path).entries(), set(Recipe.model_fields))
    return recipe.changed({key: value.typed() for key, value in stored if key not in KEYS and key != "extends"})


def default_keys() -> dict[str, FieldInfo]:
    """The keys of a recipe with the default objective and optimizer."""
    return plugins.keys_of(_without_plugins({"run.dir": ".", "data.train": "."}))


def _sections(values: dict[str, str], keys: dict[str, FieldInfo]) -> dict[str, dict[str, Any]]:
    """Groups the values of `keys` by section, and drops the others."""
    sections: dict[str, dict[str, Any]] = {section: {} for section in Recipe.model_fields}
    for key in filter(keys.__contains__, values):
        section, leaf = key.split(".")
        sections[section][leaf] = from_text(values[key], keys[key])
    return sections


def _without_plugins(values: dict[str, str]) -> Recipe:
    try:
        return Recipe.model_validate(_sections(values, KEYS))
    except ValidationError as error:
        raise InputError(explain(error, KEYS)) from None


def recipe_key(key: str, more: dict[str, FieldInfo] | None = None, place: str = "") -> str:
    """Refuses an unknown key. A key that may be a plug-in's passes, and is checked once the plug-in is imported."""
    section, _, leaf = key.partition(".")
    may_be_a_plugins = leaf.isidentifier() and any(kind.section == section for kind in plugins.PLUGIN_KINDS)
    if may_be_a_plugins or key in KEYS | (more or {}):
        return key
    return known_key(key, default_keys() | (more or {}), place)


def cleared_origins(layer: dict[str, str]) -> dict[str, str]:
    """A file or a command that names one origin clears the inherited other. A branch's recipe may name both."""
    given = [key for key in ORIGIN_KEYS if layer.get(key, "").lower() not in NULLS]
    return {key: "null" for key in ORIGIN_KEYS if given and key not in given}


def _clearing_alternatives(values: dict[str, str], place: str) -> dict[str, str]:
    for group in _ALTERNATIVES:
        given = [key for key in group if values.get(key, "").lower() not in NULLS]
        if len(given) > 1:
            raise InputError(f"{place}{' and '.join(given)} say the same thing: keep one")
        if given:
            values = dict.fromkeys(group, "null") | values
    return values


def read_keys(
    path: Path,
    entries: Iterable[tuple[str, YamlValue]],
    more: dict[str, FieldInfo] | None = None,
    others: Sequence[str] = (),
) -> FileKeys:
    """Reads dotted keys and their text: recipe keys, the keys in `more`, and the untyped `others`."""
    values: dict[str, str] = {}
    places = {}
    keys = KEYS | (more or {})
    for key, value in _leaves(entries, {*Recipe.model_fields, *(key.partition(".")[0] for key in keys)}):
        if key not in others:
            recipe_key(key, more, value.place)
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
