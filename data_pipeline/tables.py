"""Reads the rows of a CSV or TSV file as numbered records. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

from did_megatron.data_pipeline import readers
from did_megatron.data_pipeline.readers import BadRecord, ReadOptions, Record, Records, missing_field, place_of
from did_megatron.data_pipeline.sources import Source
from did_megatron.data_pipeline.text_files import fault_in, is_blank, numbered_lines
from did_megatron.errors import InputError

_WELL_QUOTED = re.compile(r'(?!").*|"(?:[^"]|"")*+"')  # a cell that is unquoted, or quoted as by a spreadsheet


def read_table(text: IO[str], source: Source, options: ReadOptions) -> Records:
    csv.field_size_limit(readers.MAX_DOCUMENT_CHARACTERS)
    quoting: Any = csv.QUOTE_MINIMAL if options.quotes and not _has_stray_quotes(text, options) else csv.QUOTE_NONE
    text.seek(0)
    numbered = itertools.dropwhile(lambda line: is_blank(line[1]), numbered_lines(text))
    if not (first := next(numbered, None)):
        return
    if hint := re.fullmatch(r"sep=(.)\n", first[1]):  # Excel's way to name the delimiter
        first = next(numbered, first)
    start, header_line = first  # `start` is the number of the current row's first line
    delimiter = options.delimiter or (hint[1] if hint else _delimiter_of(header_line, source))
    is_spaced = delimiter not in "\t " and f"{delimiter} " in header_line
    row_lines: list[str] = []

    def lines() -> Iterator[str]:
        for number, line in itertools.chain([first], numbered):
            if len(line) > readers.MAX_DOCUMENT_CHARACTERS:
                raise InputError(f"{place_of(source, number)}: {readers.over_the_limit()}")
            row_lines.append(line)
            yield line

    header: list[str] = []
    try:
        for row in csv.reader(lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True):
            fault = fault_in("".join(row_lines), options)
            if not header:
                if fault:
                    raise InputError(f"{place_of(source, start)}: {fault}")
                header = _header(row, place_of(source, start), options)
                named = max((at for at, name in enumerate(header, 1) if name or name in options.fields), default=0)
            elif not is_blank(row_lines[0]) and (len(row) == 1 or any(row)):  # spreadsheets write empty rows
                if len(row) != len(header) and len(row) >= named and not "".join(row[named:]).strip():
                    del row[named:], header[named:]  # in this file, delimiters at the end of a line make no columns
                yield start, fault or _record(row, header, delimiter)
            start += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        advice = "If quotes in this file are text, add --no-quotes"
        raise InputError(f"{place_of(source, start)}: the row is broken ({error}). {advice}") from None


def _has_stray_quotes(text: IO[str], options: ReadOptions) -> bool:
    """Whether a TSV's quotes are text. A spreadsheet leaves a quote open only in a row that spans several lines."""
    lines = (line for _, line in numbered_lines(text) if line.strip())
    header = next(lines, "")
    if not (tabs := header.count("\t")) or header.startswith('"'):
        return False
    strays = partial_rows = 0
    for line in itertools.islice(lines, 1000 if options.is_peek else None):
        if line.count("\t") != tabs:
            partial_rows += 1
        elif '"' in line and line.endswith("\n"):  # a last line with no line end may have been cut off
            strays += not all(map(_WELL_QUOTED.fullmatch, line[:-1].split("\t")))
    return strays > partial_rows


def _delimiter_of(header: str, source: Source) -> str:
    """Guesses the delimiter from the header alone, since the prose under it is full of commas."""
    if source.format == "tsv" and "\t" in header:
        return "\t"
    try:
        return csv.Sniffer().sniff(header[:1000], ",;\t|").delimiter
    except csv.Error:
        return "\0"  # the table has one column


def _header(cells: list[str], place: str, options: ReadOptions) -> list[str]:
    """The checked column names. A name that differs from a missing field only in case is renamed to that field."""
    names = [cell.strip() for cell in cells]
    missing = {field.lower(): field for field in options.fields if field not in names}
    names = [name if name in options.fields else missing.get(name.lower(), name) for name in names]
    for field in options.fields or filter(None, names):
        if field not in names and field not in options.optional:
            fault = missing_field(field, dict.fromkeys(names), options)
            raise InputError(f"{place}, which must be the header: {fault}")
        if names.count(field) > 1:
            raise InputError(f"{place}: {names.count(field)} columns are called {field!r}")
    return names


def _record(cells: list[str], header: list[str], delimiter: str) -> Record:
    if len(cells) == len(header):
        return dict(zip(header, cells, strict=True))
    cause = "a cell that holds one" if len(cells) > len(header) else "some are missing, or a cell with a line break"
    counts = f"{len(cells)} cells, where the header has {len(header)} that are split at {delimiter!r}"
    return BadRecord(f"{counts}; {cause} needs quotes. See --delimiter")
