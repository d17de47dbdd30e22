"""Reads JSON and plain text as numbered records, and holds what all the readers share."""

import bz2
import contextlib
import gzip
import io
import itertools
import json
import lzma
import re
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
_CHUNK = 2**16
_DECODER = json.JSONDecoder()
_AFTER_ITEM = re.compile(r"\s*(?:(\])|,\s*)")


@dataclass(frozen=True)
class ReadOptions:
    """Which fields to read from each record, and how to decode and parse the files."""

    fields: tuple[str, ...] = ("text",)  # the text's, or the prompt's and then the response's; with none, all are read
    encoding: str = "utf-8"
    delimiter: str | None = None
    quotes: bool = True
    has_flags: bool = True  # whether the command that reads can be told otherwise, as `did prepare` can
    optional: tuple[str, ...] = ()  # fields that are read where a record has them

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
    flag = "text" if len(options.fields) == 1 else "response" if field == options.fields[-1] else "prompt"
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


@contextlib.contextmanager
def _as_text(file: IO[bytes], options: ReadOptions) -> Iterator[IO[str]]:
    # A bad byte is kept for `fault_in`, so that it spoils one record and not the file.
    text = io.TextIOWrapper(file, options.encoding, errors="surrogateescape")
    try:
        yield text
    finally:
        if not file.closed:
            text.detach()  # or it would close the file, which may be read again


def fault_in(text: str, options: ReadOptions, advice: str = "") -> BadRecord | None:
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
    return fault_in(whole, options) or whole


def numbered_lines(file: IO[bytes], options: ReadOptions) -> Iterator[tuple[int, str]]:
    """Yields a file's numbered lines. One that is over the limit is cut just past it."""
    with _as_text(file, options) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARACTERS + 2), ""), 1):
            # On any line, because files that were joined with `cat` keep their byte-order marks.
            yield number, line.removeprefix("\ufeff")
            while line and not line.endswith("\n"):
                line = text.readline(MAX_DOCUMENT_CHARACTERS)


def is_blank(line: str) -> bool:
    return not line or (line.isspace() and len(line) <= MAX_DOCUMENT_CHARACTERS)


def read_json(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
    """Reads an object from each line, or else the objects of an array."""
    if not source.share and is_json_array(file, options):
        yield from _array_items(file, source, options)
        return
    for number, line in numbered_lines(file, options):
        if not is_blank(line):
            yield number, json_object(line.removesuffix("\n"), options)


def is_json_array(file: IO[bytes], options: ReadOptions) -> bool:
    start = file.read(_CHUNK).decode(options.encoding, "ignore")
    file.seek(0)
    return bool(re.match(r"\ufeff?\s*\[\s*[{\]]", start))


def _array_items(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
    """Holds little more than one item at a time. Each is numbered by the line on which it starts."""
    with _as_text(file, options) as text:
        held, start, line = text.read(_CHUNK).removeprefix("\ufeff"), 0, 1
        pattern = re.compile(r"\s*(?:\[\s*(\])|\[\s*)")
        while True:
            between = pattern.match(held, start)
            first = between.end() if between else start
            number = line + held.count("\n", start, first)
            try:
                if not between:
                    raise json.JSONDecodeError("a comma or the closing bracket is missing", held, start)
                end = first if between[1] else _DECODER.raw_decode(held, first)[1]
                problem = None
            except (ValueError, RecursionError) as error:
                end, problem = len(held), getattr(error, "msg", error)
            if end == len(held):  # what looks whole or broken may only be cut off
                if len(held) - start > MAX_DOCUMENT_CHARACTERS:
                    problem = f"{problem}, or it is {over_the_limit()}"
                elif more := text.read(max(_CHUNK, len(held) - start)):
                    held, start = held[start:] + more, 0
                    continue
            if problem:
                fault = fault_in(held[first : first + _CHUNK], options) or f"the JSON array is broken here ({problem})"
                raise InputError(f"{place_of(source, number)}: {fault}")
            if between and between[1]:
                break
            yield number, json_object(held[first:end], options)
            line, start, pattern = number + held.count("\n", first, end), end, _AFTER_ITEM
        if (held[end:] + text.read(_CHUNK)).strip():
            raise InputError(f"{place_of(source, number)}: more text follows the end of the JSON array")


def json_object(text: str, options: ReadOptions) -> Record:
    if fault := fault_in(text, options):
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
    lines, unit = numbered_lines(file, options), source.text_unit
    runs: Iterator[Iterator[tuple[int, str]]] = iter([lines])
    if unit == "line":
        runs = (iter([line]) for line in lines)
    elif unit == "paragraph":
        runs = (run for _, run in itertools.groupby(lines, key=lambda line: is_blank(line[1])))
    advice = "" if unit == "line" else "; --text-unit line or paragraph makes smaller documents"
    for run in runs:
        text, number = io.StringIO(), 1
        for number, line in run:  # noqa: B007
            text.write(line)
            if text.tell() > MAX_DOCUMENT_CHARACTERS + 1 or fault_in(line.removesuffix("\n"), options):
                break
        document = text.getvalue() if unit == "file" else text.getvalue().removesuffix("\n")
        if not is_blank(document):
            yield number, fault_in(document, options, advice) or {options.fields[0]: document}


DECOMPRESSORS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda file: file,
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    # The widest window, which `zstd --long=31` writes.
    "zstd": lambda file: zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}),
}
