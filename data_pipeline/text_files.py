"""Decodes text files, and reads plain text and JSON as numbered records."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import IO

from did_megatron.data_pipeline import readers
from did_megatron.data_pipeline.readers import BadRecord, ReadOptions, Record, Records, over_the_limit, place_of
from did_megatron.data_pipeline.sources import Source
from did_megatron.errors import InputError

_ARRAY_START = re.compile(r"\s*\[\s*(?=[{\]])")
_ARRAY_COMMA = re.compile(r"\s*,\s*")
_ARRAY_END = re.compile(r"\s*\]\s*")


def decoded(file: IO[bytes], options: ReadOptions) -> IO[str]:
    """Opens bytes as text. A bad byte is kept for `fault_in`, so that it spoils one record and not the whole file."""
    return io.TextIOWrapper(file, "utf-8-sig" if options.encoding == "utf-8" else options.encoding, "surrogateescape")


def fault_in(text: str, options: ReadOptions, advice: str = "") -> BadRecord | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return wrong_encoding(options, f"it holds the byte {ord(text[error.start]) % 256:#x}")
    if "\0" in text:  # valid UTF-8, but a file in a wider encoding would otherwise be misread
        return wrong_encoding(options, "it holds the byte 0x00")
    return over_the_limit(advice) if len(text) > readers.MAX_DOCUMENT_CHARACTERS else None


def wrong_encoding(options: ReadOptions, reason: object) -> BadRecord:
    advice = "name its encoding with --encoding" if options.has_flags else "save it as UTF-8"
    return BadRecord(f"not {options.encoding} text ({reason}): {advice}")


def numbered_lines(text: IO[str]) -> Iterator[tuple[int, str]]:
    """Yields each line with its number. A line over the limit is cut just past the limit, to bound memory."""
    for number, line in enumerate(iter(lambda: text.readline(readers.MAX_DOCUMENT_CHARACTERS + 2), ""), 1):
        yield number, line.removeprefix("\ufeff")  # files that were joined with `cat` keep their byte-order marks
        while line and not line.endswith("\n"):
            line = text.readline(readers.MAX_DOCUMENT_CHARACTERS)


def is_blank(line: str) -> bool:
    return not line or (line.isspace() and len(line) <= readers.MAX_DOCUMENT_CHARACTERS)


def read_text(text: IO[str], source: Source, options: ReadOptions) -> Records:
    if len(options.fields) > 1:
        raise InputError(f"{source.name} is plain text, which has no prompt and response fields")
    group_key = {"file": lambda line: 0, "line": lambda line: line[0], "paragraph": lambda line: is_blank(line[1])}
    advice = "" if source.text_unit == "line" else "; --text-unit line or paragraph makes smaller documents"
    for _, lines in itertools.groupby(numbered_lines(text), group_key[source.text_unit]):
        joined = io.StringIO()
        for number, line in lines:  # noqa: B007
            joined.write(line)
            if joined.tell() > readers.MAX_DOCUMENT_CHARACTERS + 1 or fault_in(line.removesuffix("\n"), options):
                break
        document = joined.getvalue().removesuffix("" if source.text_unit == "file" else "\n")
        if not is_blank(document):
            yield number, fault_in(document, options, advice) or {options.fields[0]: document}


def read_json(text: IO[str], source: Source, options: ReadOptions) -> Records:
    """Reads an object from each line, or the objects of one array."""
    if not source.share and is_json_array(text):
        return _array_items(text, source, options)
    return ((number, json_object(line, options)) for number, line in numbered_lines(text) if not is_blank(line))


def is_json_array(text: IO[str]) -> bool:
    start = text.read(2**12)
    text.seek(0)
    return bool(_ARRAY_START.match(start))


def _array_items(text: IO[str], source: Source, options: ReadOptions) -> Records:
    """Yields each item with the line on which it starts. The buffer always has room for the largest item allowed."""
    buffer = ""
    end = 0  # of the previous item
    line = 1
    separator = _ARRAY_START
    while True:
        if len(buffer) - end < readers.MAX_DOCUMENT_CHARACTERS and (more := text.read(readers.MAX_DOCUMENT_CHARACTERS)):
            buffer = buffer[end:] + more
            end = 0
        gap = separator.match(buffer, end)
        start = gap.end() if gap else end
        line += buffer.count("\n", end, start)
        if _ARRAY_END.fullmatch(buffer, start):
            return
        try:
            if not gap:
                raise ValueError("expected a comma, or a closing bracket that ends the file")
            end = json.JSONDecoder().raw_decode(buffer, start)[1]
        except (ValueError, RecursionError) as error:
            problem = f"the JSON array is broken here ({getattr(error, 'msg', error)})"
            raise InputError(f"{place_of(source, line)}: {problem}, or an item is {over_the_limit()}") from None
        yield line, json_object(buffer[start:end], options)
        line += buffer.count("\n", start, end)
        separator = _ARRAY_COMMA


def json_object(text: str, options: ReadOptions) -> Record:
    text = text.removesuffix("\n")
    try:
        record = fault_in(text, options) or json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        return BadRecord(f"not JSON ({reason}); JSON Lines has one whole object on each line")
    if not isinstance(record, dict | BadRecord):
        return BadRecord(f"expected one JSON object on the line, found {type(record).__name__}")
    return record
