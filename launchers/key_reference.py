"""Prints the page of recipe and cluster keys: `python -m did_megatron.launchers.key_reference`."""

import json
from dataclasses import asdict
from types import NoneType
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from did_megatron.launchers.slurm.cluster import CLUSTER_KEYS
from did_megatron.launchers.studies.reading import STUDY_KEYS
from did_megatron.recipes.loading import default_keys
from did_megatron.recipes.schema import Recipe

_INTRODUCTION = """# Recipe keys

<!-- Generated from the settings classes by `make docs`. -->

Set a key in a [recipe file](training.md#recipes), or as `key=value` on the command line.
A default applies where the recipe sets nothing. A [plug-in](extending.md) may add keys, or replace a built-in one's.
The `study` keys belong to [`did study`](comparing.md#studies). The `cluster` keys belong to `did submit`.
A [profile](cluster.md#2-describe-the-cluster) writes them without the prefix `cluster.`.
"""
_TYPES: dict[object, str] = {int: "integer", float: "number", str: "text", bool: "`true`, `false`", NoneType: "`null`"}
_COLLECTIONS: dict[object, str] = {list: "list of text", dict: "table of text", tuple: "list"}
_LIMITS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def _values(field: FieldInfo) -> str:
    if collection := _COLLECTIONS.get(get_origin(field.annotation)):
        return collection
    kinds = [field.annotation] if get_origin(field.annotation) in (Literal, None) else get_args(field.annotation)
    first, *others = (_TYPES.get(kind) or ", ".join(f"`{choice}`" for choice in get_args(kind)) for kind in kinds)
    rules = {name: value for rule in field.metadata for name, value in asdict(rule).items()}
    limits = " and ".join(f"{sign} {rules[name]}" for name, sign in _LIMITS.items() if name in rules)
    return ", ".join([f"{first} {limits}".strip(), *others])


def reference_page() -> str:
    lines = [_INTRODUCTION]
    for section in [*(name for name in Recipe.model_fields if name != "callbacks"), "cluster", "study"]:
        lines += [f"## {section}\n", "| key | values | default | meaning |", "|---|---|---|---|"]
        for key, field in (default_keys() | CLUSTER_KEYS | STUDY_KEYS).items():
            if key.startswith(f"{section}."):
                default = "" if field.is_required() else f"`{json.dumps(field.default)}`".replace('"', "")
                lines.append(f"| `{key}` | {_values(field)} | {default} | {field.description} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(reference_page(), end="")
