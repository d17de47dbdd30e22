"""Copies our own model and sampler into an export, as flat files that need only what transformers does.

A definition that needs any other part of did-megatron, such as recipes or the N-ratio, is left out.
"""

import ast
import importlib.util
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

_ENTRY = "did_megatron.exporting.modeling"
_COPIED = re.compile(
    r"did_megatron\.((model|objectives)\.\w+|ops\.(?!n_ratio)\w+|generation\.(inference|sampler|templates)"
    r"|data_pipeline\.(sequences|tokenizer)|recipes\.grids|errors|seeds)"
)
_INSTALLED = {*sys.stdlib_module_names, "huggingface_hub", "numpy", "tokenizers", "torch", "transformers"}
_HEADER = "# From did-megatron's {}, under the Apache 2.0 licence, less what only that package can run.\n"


def flat_name(module: str) -> str:
    return "modeling_did" if module == _ENTRY else module.replace("did_megatron", "did").replace(".", "_")


ENTRY_NAME = flat_name(_ENTRY)


@dataclass
class CopiedModule:
    """A module's lines, and the names that its copy lacks."""

    lines: list[str]
    missing: set[str] = field(default_factory=set)  # a class's members are there as Class.member

    def replace(self, node: ast.stmt, text: str = "") -> None:
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        last = node.end_lineno or node.lineno
        self.lines[first:last] = [text and f"{' ' * node.col_offset}{text}\n", *[""] * (last - first - 1)]


def copied_modules() -> dict[str, CopiedModule]:
    copies: dict[str, CopiedModule] = {}
    _copy(_ENTRY, copies)
    return copies


def write_remote_code(folder: Path) -> None:
    for module, copy in copied_modules().items():
        text = re.sub(r"\n{4,}(?=\S)|\n{3,}(?= )", lambda gap: gap[0][:2], "".join(copy.lines).rstrip()) + "\n"
        # In a process that also has did-megatron, a second operator of one name would replace the first.
        text = _HEADER.format(module) + text.replace('"did::', '"did_export::')
        (folder / f"{flat_name(module)}.py").write_text(text, encoding="utf-8")


def _copy(module: str, copies: dict[str, CopiedModule]) -> CopiedModule:
    if module in copies:
        return copies[module]
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    source = Path(spec.origin).read_text(encoding="utf-8")
    tree, copy = ast.parse(source), CopiedModule(source.splitlines(keepends=True))
    copies[module] = copy
    copy.lines[(tree.body[0].end_lineno or 1) - 1] += "\nfrom __future__ import annotations\n"
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            _rewrite_import(node, copy, copies, is_lazy=node not in tree.body)
    count = -1
    while count != (count := len(copy.missing)):
        _drop_unrunnable(tree.body, copy)
    return copy


def _rewrite_import(
    node: ast.Import | ast.ImportFrom, copy: CopiedModule, copies: dict[str, CopiedModule], is_lazy: bool
) -> None:
    module = getattr(node, "module", None) or node.names[0].name
    if module.partition(".")[0] in _INSTALLED:
        return
    if is_lazy:  # transformers refuses a file that so much as mentions an import that would fail
        copy.replace(node, 'raise ImportError("this needs did-megatron")')
        return
    kept = []
    if _COPIED.fullmatch(module):
        missing = _copy(module, copies).missing
        kept = [alias for alias in node.names if alias.name not in missing]
    copy.missing |= {alias.asname or alias.name for alias in node.names if alias not in kept}
    copy.replace(node, f"from .{flat_name(module)} import {', '.join(map(ast.unparse, kept))}" if kept else "")


def _drop_unrunnable(body: list[ast.stmt], copy: CopiedModule, prefix: str = "") -> None:
    for node in body:
        parts = [*node.bases, *node.decorator_list] if isinstance(node, ast.ClassDef) else [node]
        if any(name in copy.missing for part in parts for name in _names_read(part)):
            copy.replace(node)
            copy.missing |= {prefix + name for name in _names_bound(node)}
        elif isinstance(node, ast.ClassDef):
            _drop_unrunnable(node.body, copy, f"{node.name}.")


def _names_read(node: ast.AST) -> Iterator[str]:
    """The names that running a node looks up, which leaves out annotations."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    annotations = getattr(node, "annotation", None), getattr(node, "returns", None)
    for child in ast.iter_child_nodes(node):
        if child not in annotations:
            yield from _names_read(child)


def _names_bound(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        return [node.name]
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
