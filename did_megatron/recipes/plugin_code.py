"""Digests of a plug-in's source code, by which a resume detects that the code has changed."""

import ast
import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from did_megatron.recipes.plugins import PLUGIN_KINDS, is_outside, plugin_classes, plugin_names
from did_megatron.recipes.schema import Recipe

Digests = dict[str, str]  # by module
_SCRIPT = "__main__"


def plugin_digests(recipe: Recipe) -> dict[str, Digests]:
    """The digests of each outside class that the recipe names."""
    return {
        name: _digests(sys.modules[name.partition(":")[0]], cls)
        for kind in PLUGIN_KINDS
        for name, cls in zip(plugin_names(recipe, kind), plugin_classes(recipe, kind), strict=True)
        if is_outside(name)
    }


def changed_modules(before: Digests, now: Digests) -> list[str]:
    """Names the modules that differ. An added or removed module shows as a change of the module that imports it."""
    changed = (name for name in now if before.get(name, now[name]) != now[name])
    return ["the script" if name == _SCRIPT else name for name in changed]


@functools.cache  # a process goes on with the code that it imported, even if the file is edited
def _digests(module: ModuleType, cls: type) -> Digests:
    """Covers the class's module, and the user's modules that it imports, directly or not."""
    digests = Digests()
    waiting = [module.__name__, *(base.__module__ for base in cls.__mro__)]
    if module.__name__ == _SCRIPT:
        digests[_SCRIPT] = _digest("\n".join(_serialise(cls, set(), waiting)).encode(errors="backslashreplace"))
    while waiting:
        name = waiting.pop()
        if name not in digests and (path := _user_file(name, module.__name__.partition(".")[0])):
            content = path.read_bytes()
            with contextlib.suppress(SyntaxError, ValueError):  # a file that is never imported may be broken
                tree = ast.parse(content)
                content = ast.unparse(tree).encode(errors="backslashreplace")  # comments and layout do not count
                waiting += _imports(tree, name if path.name == "__init__.py" else name.rpartition(".")[0])
            digests[name] = _digest(content)
    return digests


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _user_file(module: str, plugins_package: str) -> Path | None:
    """Finds a module's file without importing it. Installed packages are left out, except the plug-in's."""
    top, *rest = module.split(".")
    if top in (_SCRIPT, "did_megatron", *sys.stdlib_module_names):
        return None
    try:
        spec = importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    stems = [Path(folder, *rest) for folder in spec.submodule_search_locations or []]
    files = [path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py"))]
    found = next(filter(Path.is_file, files if rest else [Path(spec.origin or "")]), None)
    is_installed = found and not {"site-packages", "dist-packages"}.isdisjoint(found.parts)
    return None if is_installed and top != plugins_package else found


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Every imported name that may be a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield source
                yield from (f"{source}.{alias.name}" for alias in node.names)


def _serialise(value: Any, seen: set[int], modules: list[str]) -> Iterator[str]:
    """Serialises a definition in a script or a notebook, and those that it uses. Modules used are added to `modules`.

    The file cannot be hashed: a notebook has none, and a script's also holds the call of `fit`, which may well change.
    """
    value = value.fget if isinstance(value, property) else value
    value = value.__func__ if isinstance(value, classmethod | staticmethod) else value
    parts: list[Any] = []
    if isinstance(value, int | float | str | bytes | None):
        yield repr(value)
    elif isinstance(value, tuple | frozenset):
        parts = sorted(value, key=repr) if isinstance(value, frozenset) else list(value)
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, ModuleType):
        modules.append(value.__name__)
    elif (inspect.isclass(value) or inspect.isroutine(value)) and id(value) not in seen:
        seen.add(id(value))
        if value.__module__ != _SCRIPT:
            modules.append(value.__module__ or _SCRIPT)
        elif inspect.isclass(value):
            members = vars(value).items()
            parts = [*value.__bases__, *(item for item in members if callable(item[1]) or item[0][:2] != "__")]
        elif inspect.isfunction(function := inspect.unwrap(value)):
            used = map(function.__globals__.get, _names_in(function.__code__))
            parts = [function.__code__, function.__defaults__, *filter(lambda one: one is not None, used)]
    for part in parts:
        yield from _serialise(part, seen, modules)


def _names_in(code: CodeType) -> Iterator[str]:
    """The global names that a function reads."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_in(inner)
