"""Prints a comparison's tables and warnings, and writes its page."""

import json
from collections.abc import Iterator
from pathlib import Path

from did_megatron.comparison.comparison import Comparison
from did_megatron.comparison.mismatches import warnings_for
from did_megatron.comparison.page import write_page
from did_megatron.comparison.speedrun import target_of
from did_megatron.comparison.tables import Table, tables_of
from did_megatron.console import format_table, printable, say
from did_megatron.errors import InputError


def compare(folders: list[Path], page: Path, as_json: bool, target: str | None) -> None:
    comparison = Comparison.of(folders, target)
    if target is not None and not target_of(comparison):
        raise InputError(f"the target {target!r} names no run that has a validation bound")
    tables, warnings = tables_of(comparison), list(warnings_for(comparison))
    write_page(comparison, page)
    for warning in warnings:
        say(f"warning: {warning}")
    if as_json:
        print(json.dumps({table.name: table.records() for table in tables} | {"warnings": warnings}))
    else:
        print("\n\n".join("\n".join(_lines(table)) for table in tables))
    say(f"wrote {page}")


def _lines(table: Table) -> Iterator[str]:
    yield printable(f"{table.name}: {table.note}")
    yield format_table(table.texts(), [bool(column.form) for column in table.columns])
