"""Prints a comparison's tables and warnings, and writes its page."""

import json
from pathlib import Path

from did_megatron.comparison.comparison import Comparison
from did_megatron.comparison.mismatches import warnings_for
from did_megatron.comparison.page import write_page
from did_megatron.comparison.tables import tables_of
from did_megatron.console import format_table, printable, say
from did_megatron.errors import InputError


def compare(folders: list[Path], page: Path, as_json: bool, target: str | None) -> None:
    comparison = Comparison(folders, target)
    tables = tables_of(comparison)
    if target is not None and "speedrun" not in tables:
        raise InputError(f"the target {target!r} names no run that has a validation bound")
    write_page(comparison, page)
    warnings = list(warnings_for(comparison))
    for warning in warnings:
        say(f"warning: {warning}")
    if as_json:
        print(json.dumps({name: table.records() for name, table in tables.items()} | {"warnings": warnings}))
    else:
        for name, table in tables.items():
            columns = table.columns()
            rows = [[column.title for column in columns], *([one.text(row) for one in columns] for row in table.rows)]
            print(printable(f"{name}: {table.note}"))
            print(format_table(rows, [bool(column.number_format) for column in columns]), end="\n\n")
    say(f"wrote {page}")
