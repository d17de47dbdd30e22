"""Resolves field names, which may lead into nested objects as `question.stem` does."""

from collections.abc import Iterator
from typing import Any

_LISTED_DEPTH = 8


def path_to(field: str, record: Any) -> list[str]:
    """The keys that lead to a field, or an empty list. Keys may hold dots, and the longest is tried first."""
    if not isinstance(record, dict):
        return []
    if field in record:
        return [field]
    key = field
    while key := key.rpartition(".")[0]:
        if rest := path_to(field[len(key) + 1 :], record.get(key)):
            return [key, *rest]
    return []


def names_in(record: dict[str, Any], depth: int = _LISTED_DEPTH) -> Iterator[str]:
    for key, value in record.items():
        if value and isinstance(value, dict) and depth:
            yield from (f"{key}.{name}" for name in names_in(value, depth - 1))
        else:
            yield key
