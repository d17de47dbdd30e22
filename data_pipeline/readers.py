"""Users' files to documents."""

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from data_pipeline.errors import InputError

MAX_DOCUMENT_CHARACTERS = 2**24
JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".text", ".md")
TEXT_UNITS = ("file", "line", "paragraph")


@dataclass(frozen=True)
class ReadOptions:
    text_field: str = "text"
    text_unit: str = "file"
    encoding: str = "utf-8"


def check_inputs(paths: Iterable[Path], options: ReadOptions) -> None:
    """Refuses what can be seen to be wrong before hours go into the files ahead of it."""
    try:
        "a".encode(options.encoding)
    except LookupError:
        raise InputError(f"--encoding {options.encoding} is not a known text encoding") from None
    for path in paths:
        if path.is_dir():
            raise InputError(f"{path} is a folder: name the files in it, as in {path / '*.jsonl'}")
        if not path.exists():
            raise InputError(f"{path}: no such file")
        if path.suffix.lower() not in JSONL_SUFFIXES + TEXT_SUFFIXES:
            raise InputError(
                f"{path}: the name must end in {', '.join(JSONL_SUFFIXES)} for JSON Lines, "
                f"or in {', '.join(TEXT_SUFFIXES)} for plain text"
            )


def read_documents(path: Path, options: ReadOptions) -> Iterator[str]:
    with path.open(encoding=options.encoding) as file:
        lines = _lines(file, path, options.encoding)
        if path.suffix.lower() in JSONL_SUFFIXES:
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield _text_of_record(line, options.text_field, f"{path}, line {number}")
        elif options.text_unit == "line":
            yield from (line.removesuffix("\n") for line in lines if line.strip())
        elif options.text_unit == "paragraph":
            runs = itertools.groupby(lines, key=str.isspace)
            yield from (_joined(run, path).removesuffix("\n") for blank, run in runs if not blank)
        elif (text := _joined(lines, path)).strip():
            yield text


def _lines(file: TextIO, path: Path, encoding: str) -> Iterator[str]:
    try:
        for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_DOCUMENT_CHARACTERS:
                raise InputError(f"{path}, line {number}: over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters")
            if "\0" in line:
                raise UnicodeError("it holds NUL characters, as UTF-16 does")
            # On any line, because files that were joined with `cat` keep their byte-order marks.
            yield line.removeprefix("\ufeff")
    except UnicodeError as error:
        reason = error.reason if isinstance(error, UnicodeDecodeError) else error
        raise InputError(f"{path} is not {encoding} text ({reason}): name its encoding with --encoding") from None


def _joined(lines: Iterable[str], path: Path) -> str:
    parts, size = [], 0
    for line in lines:
        parts.append(line)
        size += len(line)
        if size > MAX_DOCUMENT_CHARACTERS:
            raise InputError(
                f"{path}: a document is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters; "
                "--text-unit line or paragraph makes smaller ones"
            )
    return "".join(parts)


def _text_of_record(line: str, field: str, place: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}, column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{place}: not JSON ({reason}); JSON Lines has one whole object on each line") from None
    if not isinstance(record, dict):
        raise InputError(f"{place}: expected one JSON object on the line, found {type(record).__name__}")
    if field not in record:
        raise InputError(f"{place}: no field {field!r}; choose one of {list(record)} with --text-field")
    text = record[field]
    if not isinstance(text, str):
        raise InputError(f"{place}: field {field!r} must be a string, and is {json.dumps(text)[:40]}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{place}: {text[error.start]!a} is half of a character (a lone surrogate)") from None
    return text
