"""Keys and their values as users type them, for recipes, cluster profiles and studies alike."""

import difflib
import json
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from did_megatron.errors import InputError
from did_megatron.recipes.schema import NULLS, Recipe

# Prefixes of the keys that change what a run learns.
LEARNING_KEYS = (
    *("model.", "objective.", "optimizer.", "train.batch_", "train.precision", "train.ema_decay"),
    *("data.skip_steps", "data.new_mix", "kernels.fp8"),
)


def split_override(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"{override!r} is not an override: write key=value, as in train.steps=100")
    return key, value


def takes_list(field: FieldInfo) -> bool:
    return get_origin(field.annotation) in (tuple, list)


def from_text(text: str, field: FieldInfo) -> Any:
    """Reads a null or a list where the key takes one. Any other value stays text until the schema types it."""
    if type(None) in get_args(field.annotation) and text.lower() in NULLS:
        return None
    if not takes_list(field):
        return text
    return [] if text.lower() in NULLS else [item.strip() for item in text.split(",")]


def as_text(value: Any) -> str:
    """A key's value as an override would give it."""
    if isinstance(value, tuple | list):
        return ",".join(map(as_text, value)) or "null"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)


def was_and_is(key: str, before: Any, now: Any) -> str:
    return f"{key} was {as_text(before)} and is now {as_text(now)}"


def changed_keys(old: Recipe, new: Recipe) -> dict[str, str]:
    """A sentence on each key whose value has changed."""
    before = old.flat()
    return {key: was_and_is(key, before.get(key), now) for key, now in new.flat().items() if before.get(key) != now}


def known_key(key: str, keys: dict[str, FieldInfo], place: str = "") -> str:
    """Returns a key that is in `keys`. Any other is refused, with the nearest known key."""
    if key in keys:
        return key

    def likeness(known: str) -> float:
        """Scores the name within the section too, so that `train.lr` finds `optimizer.lr`."""
        pairs = ((key, known), (key.rpartition(".")[2], known.rpartition(".")[2]))
        return sum(difflib.SequenceMatcher(None, typed.lower(), real).ratio() ** 2 for typed, real in pairs)

    raise InputError(f"{place}unknown key {key}; the nearest is {max(keys, key=likeness)}")


def explain(error: ValidationError, keys: dict[str, FieldInfo], prefix: str = "") -> str:
    """Describes pydantic's errors in terms of keys, each with its documented meaning."""

    def one(problem: Any) -> str:
        if problem["type"] == "value_error":
            return str(problem["ctx"]["error"])
        path = prefix + ".".join(map(str, problem["loc"]))
        key = ".".join(path.split(".")[:2])
        meaning = f". {keys[key].description}" if key in keys and keys[key].description else ""
        if problem["type"] == "missing":
            return f"{key} is required{meaning}"
        return f"{path}={problem['input']}: {problem['msg'].removeprefix('Input ')}{meaning}"

    return "\n".join(map(one, error.errors()))
