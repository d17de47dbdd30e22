"""Reads JSON Lines, plain text and tables as numbered records, and holds what all the readers share."""

import bz2
import contextlib
import csv
import gzip
import io
import itertools
import json
import lzma
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from did_megatron.data_pipeline.sources import Source
from did_megatron.errors import InputError, first_line

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_DOCUMENT_CHARACTERS = 2**24


@dataclass(frozen=True)
class ReadOptions:
    """Which fields to read from each record, and how to decode and parse the files."""

    fields: tuple[str, ...] = ("text",)  # the text's, or the prompt's and the response's; with none, all are read
    encoding: str = "utf-8"
    delimiter: str | None = None
    quotes: bool = True
    has_flags: bool = True  # whether the command that reads can be told otherwise, as `did prepare` can

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            raise InputError(f"--encoding {self.encoding} is not a known text encoding") from None
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(f"--delimiter {self.delimiter!r} must be one character, and no quote or line break")


class BadRecord(Exception):
    """A fault that leaves the records after it readable. Readers yield it, so that they can go on."""


Record = dict[str, Any] | BadRecord
Records = Iterator[tuple[int | str, Record]]  # each with its line, its row or its name


def place_of(source: Source, place: int | str) -> str:
    unit = "sample" if isinstance(place, str) else "row" if source.format in ("parquet", "arrow") else "line"
    return f"{source.name}, {unit} {place}"


def missing_field(field: str, present: list[str], options: ReadOptions) -> str:
    return f"no field {field!r}; {choices(field, present, options)}"


def choices(field: str, present: list[str], options: ReadOptions) -> str:
    flag = "text" if len(options.fields) == 1 else "prompt" if field == options.fields[0] else "response"
    names = str(present[:50])[:2000]
    return f"choose one of {names} with --{flag}-field" if options.has_flags else f"it has {names}"


def over_the_limit(advice: str = "") -> BadRecord:
    return BadRecord(f"over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters{advice}")


def checked_string(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"{what} must be a string, and is {'null' if value is None else repr(value)[:40]}")
    if len(value) > MAX_DOCUMENT_CHARACTERS:
        raise over_the_limit()
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(f"{value[error.start]!a} is half of a character (a lone surrogate)") from None
    return value


def damaged(source: Source, error: Exception) -> InputError:
    kind = " ".join(filter(None, [source.compression, source.format]))
    return InputError(f"{source.name} is cut short, damaged or not {kind}: {first_line(error)}")


def wrong_encoding(options: ReadOptions, reason: object) -> BadRecord:
    advice = "name its encoding with --encoding" if options.has_flags else "save it as UTF-8"
    return BadRecord(f"not {options.encoding} text ({reason}): {advice}")


def _as_text(file: IO[bytes], options: ReadOptions) -> IO[str]:
    # A bad byte is kept for `_fault_in`, so that it spoils one record and not the file.
    return io.TextIOWrapper(file, options.encoding, errors="surrogateescape")


def _fault_in(text: str, options: ReadOptions, advice: str = "") -> BadRecord | None:
    if "\0" in text:
        return wrong_encoding(options, "it holds NUL characters, as UTF-16 does")
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        return over_the_limit(advice)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return wrong_encoding(options, f"it holds the byte {ord(text[error.start]) % 256:#x}")
    return None


def whole_text(file: IO[bytes], options: ReadOptions) -> str | BadRecord:
    with _as_text(file, options) as text:
        whole = text.read(MAX_DOCUMENT_CHARACTERS + 2).removeprefix("\ufeff")
    return _fault_in(whole, options) or whole


def _lines(file: IO[bytes], options: ReadOptions) -> Iterator[tuple[int, str]]:
    """Yields a file's numbered lines. One that is over the limit is cut just past it."""
    with _as_text(file, options) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARACTERS + 2), ""), 1):
            # On any line, because files that were joined with `cat` keep their byte-order marks.
            yield number, line.removeprefix("\ufeff")
            while line and not line.endswith("\n"):
                line = text.readline(MAX_DOCUMENT_CHARACTERS)


def _is_blank(line: str) -> bool:
    return not line or (line.isspace() and len(line) <= MAX_DOCUMENT_CHARACTERS)


def read_jsonl(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
    for number, line in _lines(file, options):
        if not _is_blank(line):
            yield number, json_object(line.removesuffix("\n"), options)


def json_object(text: str, options: ReadOptions) -> Record:
    if fault := _fault_in(text, options):
        return fault
    try:
        record = json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return BadRecord(f"not JSON ({reason}); JSON Lines has one whole object on each line")
    if not isinstance(record, dict):
        return BadRecord(f"expected one JSON object on the line, found {type(record).__name__}")
    return record


def read_text(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
    if len(options.fields) > 1:
        raise InputError(f"{source.name} is plain text, which has no prompt and response fields")
    lines, unit = _lines(file, options), source.text_unit
    runs: Iterator[Iterator[tuple[int, str]]] = iter([lines])
    if unit == "line":
        runs = (iter([line]) for line in lines)
    elif unit == "paragraph":
        runs = (run for _, run in itertools.groupby(lines, key=lambda line: _is_blank(line[1])))
    advice = "" if unit == "line" else "; --text-unit line or paragraph makes smaller documents"
    for run in runs:
        text, number = io.StringIO(), 1
        for number, line in run:  # noqa: B007
            text.write(line)
            if text.tell() > MAX_DOCUMENT_CHARACTERS + 1 or _fault_in(line.removesuffix("\n"), options):
                break
        document = text.getvalue() if unit == "file" else text.getvalue().removesuffix("\n")
        if not _is_blank(document):
            yield number, _fault_in(document, options, advice) or {options.fields[0]: document}


def read_table(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
    """Yields the rows of a CSV or TSV file as records. Every cell stays text."""
    numbered = itertools.dropwhile(lambda line: _is_blank(line[1]), _lines(file, options))
    if not (first := next(numbered, None)):
        return
    start, held = first[0], []  # the row's first line, and its lines so far

    def lines() -> Iterator[str]:
        for number, line in itertools.chain([first], numbered):
            if len(line) > MAX_DOCUMENT_CHARACTERS:
                raise InputError(f"{place_of(source, number)}: {over_the_limit()}")
            held.append(line)
            yield line

    csv.field_size_limit(MAX_DOCUMENT_CHARACTERS)
    delimiter = options.delimiter or ("\t" if source.format == "tsv" and "\t" in first[1] else _delimiter_of(first[1]))
    header: list[str] = []
    named = 0  # its cells, without the empty ones at its end
    quoting: Any = csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE
    try:
        for row in csv.reader(lines(), delimiter=delimiter, quoting=quoting, strict=True):
            fault = _fault_in("".join(held), options)
            if not header:
                if fault:
                    raise InputError(f"{place_of(source, start)}: {fault}")
                header = _header([name.strip() for name in row], options)
                _check_columns(header, f"{place_of(source, start)}, which must be the header", options)
                named = max(
                    (place for place, name in enumerate(header, 1) if name or name in options.fields), default=0
                )
            elif _is_blank(held[0]) or (len(row) > 1 and not any(row)):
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
        if field not in columns:
            raise InputError(f"{place}: {missing_field(field, columns, options)}")
        if columns.count(field) > 1:
            raise InputError(f"{place}: {columns.count(field)} columns are called {field!r}")


DECOMPRESSORS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda file: file,
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    # The widest window, which `zstd --long=31` writes.
    "zstd": lambda file: zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}),
}
