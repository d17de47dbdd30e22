"""Prints the page of recipe and cluster keys: `python -m did_megatron.launchers.key_reference`."""

import json
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from did_megatron.launchers.slurm.cluster import CLUSTER_KEYS
from did_megatron.launchers.studies.reading import STUDY_KEYS
from did_megatron.recipes.loading import default_keys
from did_megatron.recipes.schema import Recipe

_INTRODUCTION = """# Recipe keys

<!-- Generated from the settings classes by `make docs`. -->

Set a key in a recipe file or as `key=value` on the command line; [training](training.md#recipes) shows both.
The defaults below apply where the recipe is silent. The `cluster` keys belong to `did submit`, and in a
[profile](cluster.md#2-describe-the-cluster) they are written without `cluster.`. The `study` keys belong to
[`did study`](comparing.md#studies). An objective, optimizer or callback [of your own](extending.md) brings keys
of its own, in place of `objective.schedule`, `objective.weighting` and AdamW's betas and epsilon.
"""
_TYPES: dict[object, str] = {
    int: "integer",
    float: "number",
    str: "text",
    bool: "`true`, `false`",
    type(None): "`null`",
}
_COLLECTIONS: dict[object, str] = {list: "list of text", dict: "table of text", tuple: "list"}
_LIMITS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def _values(field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(field.annotation))
    if collection := _COLLECTIONS.get(get_origin(field.annotation)):
        return collection
    first, *others = (_TYPES[kind] for kind in get_args(field.annotation) or [field.annotation])
    limits = [
        f"{sign} {getattr(rule, name)}"
        for rule in field.metadata
        for name, sign in _LIMITS.items()
        if hasattr(rule, name)
    ]
    return ", ".join([f"{first} {' and '.join(limits)}".strip(), *others])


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
