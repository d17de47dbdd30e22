"""Imports the objective, optimizer and callbacks that a recipe names. Built-in ones have short names."""

import importlib
import inspect
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from did_megatron.errors import InputError, first_line
from did_megatron.recipes.keys import explain
from did_megatron.recipes.schema import KEYS, Recipe, section_keys

_DOTTED = r"(?!\d)\w+(\.(?!\d)\w+)*"
_OUTSIDE_NAME = re.compile(f"{_DOTTED}:{_DOTTED}")


class PluginKind(NamedTuple):
    """Where a recipe names one kind of plug-in, and where the built-in ones are."""

    key: str  # the key that names the classes
    section: str  # the section that holds the classes' settings
    package: str  # defines `BASE`, the name of the base class, and `BUILT_IN`, the classes by short name


OBJECTIVE = PluginKind("objective.name", "objective", "did_megatron.objectives")
OPTIMIZER = PluginKind("optimizer.name", "optimizer", "did_megatron.optim")
CALLBACK = PluginKind("train.callbacks", "callbacks", "did_megatron.training.trackers")
PLUGIN_KINDS = (OBJECTIVE, OPTIMIZER, CALLBACK)


def is_outside(name: str) -> bool:
    return ":" in name


def plugin_names(recipe: Recipe, kind: PluginKind) -> list[str]:
    named = recipe.flat()[kind.key]
    return [named] if isinstance(named, str) else list(named)


def outside_names(recipe: Recipe) -> list[str]:
    return [name for kind in PLUGIN_KINDS for name in plugin_names(recipe, kind) if is_outside(name)]


def trust_flag(recipe: Recipe) -> list[str]:
    """The arguments that pass the user's trust in this recipe on to another process."""
    return ["--trust"] if recipe.is_trusted else []


def untrusted(key: str, name: str) -> InputError:
    return InputError(
        f"{key}={name} names code from outside did-megatron, and importing it would run it. "
        "If you trust that code, add --trust (in Python, trust=True)"
    )


def plugin_classes(recipe: Recipe, kind: PluginKind) -> list[Any]:
    return [_plugin_class(kind, name, recipe.is_trusted) for name in plugin_names(recipe, kind)]


def keys_of(recipe: Recipe) -> dict[str, FieldInfo]:
    """Every key that this recipe takes, including those of its plug-ins."""
    keys = dict(KEYS)
    for kind in PLUGIN_KINDS:
        for cls in plugin_classes(recipe, kind):
            keys |= section_keys(kind.section, cls.Settings)
    return keys


def settings_for(cls: Any, kind: PluginKind, values: Mapping[str, Any]) -> Any:
    """Types a plug-in's settings from the values of its section. All callbacks share one section."""
    fields = cls.Settings.model_fields
    if kind != CALLBACK and (lost := [leaf for leaf in values if leaf not in fields and values[leaf] is not None]):
        raise InputError(f"{kind.section}.{lost[0]} is set, and {cls.__module__}:{cls.__name__} has no such key")
    try:
        return cls.Settings.model_validate({leaf: value for leaf, value in values.items() if leaf in fields})
    except ValidationError as error:
        raise InputError(explain(error, section_keys(kind.section, cls.Settings), f"{kind.section}.")) from None


def _plugin_class(kind: PluginKind, name: str, is_trusted: bool) -> Any:
    package = importlib.import_module(kind.package)
    label = f"{kind.key}={name}"
    if name not in package.BUILT_IN and not is_trusted and _OUTSIDE_NAME.fullmatch(name):
        raise untrusted(kind.key, name)
    base = imported_class(package.BASE, label)
    found = checked_class(package.BUILT_IN.get(name, name), base, label, f"{', '.join(package.BUILT_IN)} or ")
    if not _is_subclass(found.Settings, base.Settings):
        raise InputError(f"{label} needs Settings that are a subclass of did_megatron.extend.{base.Settings.__name__}")
    return found


def checked_class(wanted: str | type, base: type, label: str, short_names: str = "") -> Any:
    """Imports `module:Class`, which the caller trusts, and checks that it is a complete subclass of `base`."""
    if isinstance(wanted, str) and not _OUTSIDE_NAME.fullmatch(wanted):
        raise InputError(f"{label}: should be {short_names}module:Class, as in my_idea:MyClass for my_idea.py")
    found: Any = imported_class(wanted, label) if isinstance(wanted, str) else wanted
    if not _is_subclass(found, base):
        raise InputError(f"{label} is not a subclass of did_megatron.extend.{base.__name__}")
    if inspect.isabstract(found):
        raise InputError(f"{label} does not define {', '.join(sorted(found.__abstractmethods__))}")
    return found


def imported_class(name: str, label: str) -> Any:
    # The working folder goes last, so that no file of the user's can shadow an installed package.
    if not name.startswith("did_megatron.") and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    module_name, _, attribute = name.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        is_the_module = f"{module_name}.".startswith(f"{error.name}.")
        advice = ". Install it, put it in the working folder or add its folder to PYTHONPATH" * is_the_module
        raise InputError(f"{label}: {first_line(error)}{advice}") from None
    found: Any = module
    for part in attribute.split("."):
        if not (found := getattr(found, part, None)):
            raise InputError(f"{label}: {getattr(module, '__file__', None) or module_name} has no {attribute}")
    return found


def _is_subclass(found: Any, base: type) -> bool:
    return inspect.isclass(found) and issubclass(found, base)
