"""Reads the rows of a CSV or TSV file as numbered records. Every cell stays text."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

from did_megatron.data_pipeline import readers
from did_megatron.data_pipeline.readers import BadRecord, ReadOptions, Record, fault_in, is_blank, place_of
from did_megatron.data_pipeline.sources import Source
from did_megatron.errors import InputError

_CELL = re.compile(r'(?!").*|"(?:[^"]|"")*+"')  # one that either way of reading leaves whole


def read_table(file: IO[bytes], source: Source, options: ReadOptions) -> readers.Records:
    csv.field_size_limit(readers.MAX_DOCUMENT_CHARACTERS)
    has_quoting = options.quotes and not _has_stray_quotes(file, options)
    file.seek(0)
    numbered = itertools.dropwhile(lambda line: is_blank(line[1]), readers.numbered_lines(file, options))
    if not (first := next(numbered, None)):
        return
    if hint := re.fullmatch(r"sep=(.)\n", first[1]):  # Excel's
        first = next(numbered, first)
    start, held = first[0], []  # the row's first line, and its lines so far

    def lines() -> Iterator[str]:
        for number, line in itertools.chain([first], numbered):
            if len(line) > readers.MAX_DOCUMENT_CHARACTERS:
                raise InputError(f"{place_of(source, number)}: {readers.over_the_limit()}")
            held.append(line)
            yield line

    delimiter = options.delimiter or ("\t" if source.format == "tsv" and "\t" in first[1] else _delimiter_of(first[1]))
    delimiter = hint[1] if hint and not options.delimiter else delimiter
    is_spaced = delimiter not in "\t " and f"{delimiter} " in first[1]
    header: list[str] = []
    named = 0  # its cells, without the empty ones at its end
    quoting: Any = csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE
    try:
        for row in csv.reader(lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True):
            fault = fault_in("".join(held), options)
            if not header:
                if fault:
                    raise InputError(f"{place_of(source, start)}: {fault}")
                header = _header([name.strip() for name in row], options)
                _check_columns(header, f"{place_of(source, start)}, which must be the header", options)
                named = max(
                    (place for place, name in enumerate(header, 1) if name or name in options.fields), default=0
                )
            elif is_blank(held[0]) or (len(row) > 1 and not any(row)):
                pass  # a spreadsheet's empty row
            else:
                if len(row) != len(header) and len(row) >= named and not "".join(row[named:]).strip():
                    del row[named:], header[named:]  # in this file, delimiters at the end of a line make no columns
                yield start, fault or _row(row, header, delimiter)
            start += len(held)
            held.clear()
    except csv.Error as error:
        raise InputError(
            f"{place_of(source, start)}: the row is broken ({error}). If quotes in this file are text, add --no-quotes"
        ) from None


def _has_stray_quotes(file: IO[bytes], options: ReadOptions) -> bool:
    """Whether a TSV's quotes are text. A spreadsheet leaves a quote open only before a line that is no whole row."""
    lines = (line for _, line in readers.numbered_lines(file, options) if line.strip())
    header = next(lines, "")
    if not (tabs := header.count("\t")) or header.startswith('"'):
        return False
    strays = partial_rows = 0
    for line in lines:
        if line.count("\t") != tabs:
            partial_rows += 1
        elif '"' in line and line.endswith("\n"):  # a last line that lacks its end may be cut off
            strays += not all(map(_CELL.fullmatch, line[:-1].split("\t")))
    return strays > partial_rows


def _row(cells: list[str], header: list[str], delimiter: str) -> Record:
    if len(cells) == len(header):
        return dict(zip(header, cells, strict=True))
    cause = "a cell that holds one" if len(cells) > len(header) else "some are missing, or a cell with a line break"
    counts = f"{len(cells)} cells, where the header has {len(header)} that are split at {delimiter!r}"
    return BadRecord(f"{counts}; {cause} needs quotes. See --delimiter")


def _delimiter_of(header: str) -> str:
    """Guesses a table's delimiter from its header alone, since the prose under it is full of commas."""
    with contextlib.suppress(csv.Error):
        return csv.Sniffer().sniff(header[:1000], ",;\t|").delimiter
    return "\0"  # one column


def _header(names: list[str], options: ReadOptions) -> list[str]:
    """The column names, with any that differs from a missing field only in case (`Text`, `text`) renamed to it."""
    absent = {field.lower(): field for field in options.fields if field not in names}
    return [name if name in options.fields else absent.get(name.lower(), name) for name in names]


def _check_columns(columns: list[str], place: str, options: ReadOptions) -> None:
    for field in options.fields or filter(None, columns):
        if field not in columns and field not in options.optional:
            raise InputError(f"{place}: {readers.missing_field(field, columns, options)}")
        if columns.count(field) > 1:
            raise InputError(f"{place}: {columns.count(field)} columns are called {field!r}")
