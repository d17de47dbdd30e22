"""Reads a recipe and its `key=value` overrides.

Values stay text until the schema gives them a type, so `1e-4` is a number and a folder called `0012` keeps its name.
"""

import difflib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import yaml
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from did_megatron import configs
from did_megatron.errors import InputError
from did_megatron.recipes.layouts import check_layout
from did_megatron.recipes.migrations import todays_name
from did_megatron.recipes.schema import ALTERNATIVES, KEYS, NULLS, Recipe

SHIPPED = Path(configs.__file__).parent
MAX_YAML_BYTES = 2**16

Entries = list[tuple[yaml.Node, yaml.Node]]


class RecipeText(NamedTuple):
    path: Path
    values: dict[str, str]
    own: set[str]  # the keys that the user set, on the command line or in a file that is not shipped


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def load_recipe(name: str, overrides: Sequence[str] = (), defaults: dict[str, str] | None = None) -> Recipe:
    return build_recipe(read_recipe(name, overrides, defaults).values)


def read_recipe(name: str, overrides: Sequence[str] = (), defaults: dict[str, str] | None = None) -> RecipeText:
    path, own = find_recipe(name, Path()), set[str]()
    values = {"run.dir": f"runs/{path.stem}", **(defaults or {})}
    for file, layer in _layers(path, ()):
        values |= layer
        own.update(layer if file.resolve().parent != SHIPPED.resolve() else ())
    for key, value in map(split_override, overrides):
        values |= _clearing_alternatives({known_key(key, KEYS): value}, "")
        own.add(todays_name(key))
    return RecipeText(path, values, own)


def or_null(key: str, text: str) -> str | None:
    return None if type(None) in get_args(KEYS[key].annotation) and text.lower() in NULLS else text


def as_typed(value: Any) -> str:
    """A key's value as an override would give it."""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "null"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def build_recipe(values: dict[str, str]) -> Recipe:
    sections: dict[str, dict[str, str | None]] = {section: {} for section in Recipe.model_fields}
    for key, value in values.items():
        section, leaf = key.split(".")
        sections[section][leaf] = or_null(key, value)
    try:
        recipe = Recipe.model_validate(sections)
    except ValidationError as error:
        raise InputError(explain(error, KEYS)) from None
    for group in ALTERNATIVES:
        if all(recipe.flat()[key] is None for key in group):
            raise InputError(f"one of {', '.join(group)} must be set")
    check_layout(recipe)
    return recipe


def split_override(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"{override!r} is not an override: write key=value, as in train.steps=100")
    return key, value


def _clearing_alternatives(values: dict[str, str], place: str) -> dict[str, str]:
    for group in ALTERNATIVES:
        given = [key for key in group if values.get(key, "").lower() not in NULLS]
        if len(given) > 1:
            raise InputError(f"{place}{' and '.join(given)} say the same thing: keep one")
        if given:
            values = dict.fromkeys(group, "null") | values
    return values


def find_recipe(name: str, beside: Path) -> Path:
    if name in shipped_names():
        return SHIPPED / f"{name}.yaml"
    path = beside / Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"no recipe {name!r}: give a YAML file, or one of {', '.join(shipped_names())}")
    return path


def compose_yaml(path: Path) -> yaml.Node | None:
    if path.stat().st_size > MAX_YAML_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_YAML_BYTES:,} bytes for a file of settings")
    try:
        with path.open("rb") as file:
            return yaml.compose(file)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None


def _layers(path: Path, extended_by: tuple[Path, ...]) -> Iterator[tuple[Path, dict[str, str]]]:
    """The file and those that it extends, deepest first."""
    if path.resolve() in extended_by:
        raise InputError(f"{path} extends itself")
    root = compose_yaml(path)
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} is not a recipe: expected sections such as `train:`")
    values = read_keys(path, root.value, KEYS, ("extends",))
    if "extends" in values:
        yield from _layers(find_recipe(values.pop("extends"), path.parent), (*extended_by, path.resolve()))
    yield path, values


def read_keys(path: Path, entries: Entries, keys: dict[str, FieldInfo], others: Sequence[str] = ()) -> dict[str, str]:
    """Dotted keys and their text. Each must be one of `keys` or `others`."""
    values: dict[str, str] = {}
    for name, node, line in _leaves(entries, {key.partition(".")[0] for key in keys}):
        place = f"{path}, line {line}: "
        key = name if name in others else known_key(name, keys, place)
        if key in values:
            raise InputError(f"{place}{key} is set twice")
        takes_list = key in keys and get_origin(keys[key].annotation) is tuple
        items = node.value if takes_list and isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise InputError(f"{place}{key} takes {'a list of values' if takes_list else 'a single value'}")
        values[key] = ",".join(item.value for item in items)
    return _clearing_alternatives(values, f"{path}: ")


def _leaves(entries: Entries, sections: set[str]) -> Iterator[tuple[str, yaml.Node, int]]:
    for name, node in entries:
        if isinstance(node, yaml.MappingNode):
            yield from ((f"{name.value}.{leaf.value}", value, leaf.start_mark.line + 1) for leaf, value in node.value)
        elif not (str(name.value) in sections and node.value == ""):  # an empty section is harmless
            yield str(name.value), node, name.start_mark.line + 1


def known_key(key: str, keys: dict[str, FieldInfo], place: str = "") -> str:
    if todays_name(key) in keys:
        return todays_name(key)

    def likeness(known: str) -> float:
        """The name within the section counts too, so that `train.lr` finds `optimizer.lr`."""
        pairs = ((key, known), (key.rpartition(".")[2], known.rpartition(".")[2]))
        return sum(difflib.SequenceMatcher(None, typed.lower(), real).ratio() ** 2 for typed, real in pairs)

    raise InputError(f"{place}unknown key {key}; the nearest is {max(keys, key=likeness)}")


def explain(error: ValidationError, keys: dict[str, FieldInfo], prefix: str = "") -> str:
    def one(problem: Any) -> str:
        if problem["type"] == "value_error":
            return str(problem["ctx"]["error"])
        path = prefix + ".".join(map(str, problem["loc"]))
        key = ".".join(path.split(".")[:2])
        if problem["type"] == "missing":
            return f"{key} is required. {keys[key].description}"
        return f"{path}={problem['input']}: {problem['msg'].removeprefix('Input ')}. {keys[key].description}"

    return "\n".join(map(one, error.errors()))
