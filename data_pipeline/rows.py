"""Reads a file of prompts or of texts to score, and keeps every field of each record."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from did_megatron.data_pipeline.documents import open_source, read_records
from did_megatron.data_pipeline.readers import BadRecord, ReadOptions, checked_string, path_to, place_of, value_of
from did_megatron.data_pipeline.sources import FORMATS_WITHOUT_FIELDS, FindOptions, Source, find_sources
from did_megatron.errors import InputError, Say

MAX_ROWS = 10**6
_NO_FLAGS = ReadOptions(has_flags=False)


class Row(NamedTuple):
    """One record, and its file and line."""

    place: str
    fields: dict[str, Any]

    def name_of(self, *names: str) -> str | None:
        """The first of these fields that has a value, or else the first that exists. An exact case is preferred."""
        by_lower_case = {key.lower(): key for key in self.fields}
        spellings = [name if path_to(name, self.fields) else by_lower_case.get(name.lower()) for name in names]
        present = [name for name in spellings if name is not None]
        with_values = (name for name in present if value_of(self.fields, name, _NO_FLAGS) not in (None, ""))
        return next(with_values, present[0] if present else None)

    def text(self, *names: str) -> str:
        name = self.name_of(*names) or names[0]
        try:
            return checked_string(value_of(self.fields, name, _NO_FLAGS), f"field {name!r}")
        except BadRecord as fault:
            raise InputError(f"{self.place}: {fault}") from None

    def joined(self, results: dict[str, Any]) -> dict[str, Any]:
        """The fields and then the results. A field that has a result's name is kept as `input_NAME`."""
        renamed = {}
        for key in filter(None, self.fields):
            name = key
            while name in results or name in renamed or (name != key and name in self.fields):
                name = f"input_{name}"
            renamed[name] = self.fields[key]
        return renamed | results


def sources_of_rows(name: str, say: Say, format: str | None = None) -> list[Source]:
    if not format and (path := Path(name).expanduser()).is_file() and not path.suffix:
        with path.open("rb") as file:
            format = "jsonl" if file.read(2) == b'{"' else "text"
    return find_sources([name], FindOptions(format, "line"), say)


def read_rows(file: str, field: str, say: Say, format: str | None = None) -> Sequence[Row]:
    """Reads any format that `did prepare` does. Where a format names no fields, the text is put in `field`."""
    rows = []
    for source in sources_of_rows(file, say, format):
        options = ReadOptions((field,) if source.format in FORMATS_WITHOUT_FIELDS else (), has_flags=False)
        with open_source(source) as opened:
            for place, record in read_records(opened, source, options):
                if isinstance(record, BadRecord):
                    raise InputError(f"{place_of(source, place)}: {record}")
                rows.append(Row(place_of(source, place), record))
                if len(rows) > MAX_ROWS:
                    raise InputError(f"{file} has more than the limit of {MAX_ROWS:,} {field}s")
    if not rows:
        raise InputError(f"{file} holds no {field}")
    return rows
