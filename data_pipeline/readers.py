"""What the readers of all formats share: their options, records, field names and error messages."""

import bz2
import gzip
import lzma
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

from did_megatron.data_pipeline.sources import Source
from did_megatron.errors import InputError, first_line

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_DOCUMENT_CHARACTERS = 2**24
DECOMPRESSORS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda file: file,
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    # The widest window, which `zstd --long=31` writes.
    "zstd": lambda file: zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}),
}


@dataclass(frozen=True)
class ReadOptions:
    """Which fields to read from each record, and how to decode and parse the files."""

    fields: tuple[str, ...] = ("text",)  # one text field, or prompt fields and then a response field; () reads all
    encoding: str = "utf-8"
    delimiter: str | None = None
    quotes: bool = True
    has_flags: bool = True  # whether error messages may suggest the flags of `did prepare`
    optional: tuple[str, ...] = ()  # fields that a record may lack
    is_peek: bool = False  # only the first records are wanted, so no reader scans a whole file

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            raise InputError(f"--encoding {self.encoding} is not a known text encoding") from None
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise InputError(f"--delimiter {self.delimiter!r} must be one character, and no quote or line break")


class BadRecord(Exception):
    """A fault in one record. Readers yield it in the record's place, so that they can continue."""


Record = dict[str, Any] | BadRecord
Records = Iterator[tuple[int | str, Record]]  # each record with its line, its row or its name in a tar


def path_to(field: str, record: Any) -> list[str]:
    """The keys that lead to a field such as `question.stem`, or []. A key may hold dots, and the longest key wins."""
    if not isinstance(record, dict):
        return []
    if field in record:
        return [field]
    key = field
    while key := key.rpartition(".")[0]:
        if rest := path_to(field[len(key) + 1 :], record.get(key)):
            return [key, *rest]
    return []


def field_names(record: dict[str, Any], depth: int = 8) -> Iterator[str]:
    for key, value in record.items():
        if value and isinstance(value, dict) and depth:
            yield from (f"{key}.{name}" for name in field_names(value, depth - 1))
        else:
            yield key


def value_of(record: dict[str, Any], field: str, options: ReadOptions) -> Any:
    if not (path := path_to(field, record)):
        raise missing_field(field, record, options)
    return reduce(getitem, path, record)


def sequence_field(source: Source, options: ReadOptions) -> str:
    """The field that holds the sequence of a SMILES or FASTA record."""
    if len(options.fields) > 1:
        raise InputError(f"{source.name} holds sequences, which have no prompt and response fields")
    if options.fields[0] in ("name", "extension"):
        raise InputError(f"only the sequences of {source.name} can be read as text, and not {options.fields[0]!r}")
    return options.fields[0]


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


def place_of(source: Source, place: int | str) -> str:
    unit = {"webdataset": "sample", "parquet": "row", "arrow": "row"}.get(source.format, "line")
    return f"{source.name}, {unit} {place}"


def missing_field(field: str, record: dict[str, Any], options: ReadOptions) -> BadRecord:
    return BadRecord(f"no field {field!r}; {suggest_fields(field, record, options)}")


def suggest_fields(field: str, record: dict[str, Any], options: ReadOptions) -> str:
    flag = "text" if len(options.fields) == 1 else "response" if field == options.fields[-1] else "prompt"
    names = str(list(field_names(record))[:50])[:2000]
    return f"choose one of {names} with --{flag}-field" if options.has_flags else f"it has {names}"


def over_the_limit(advice: str = "") -> BadRecord:
    return BadRecord(f"over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters{advice}")


def damaged(source: Source, error: Exception) -> InputError:
    kind = " ".join(filter(None, [source.compression, source.format]))
    return InputError(f"{source.name} is cut short, damaged or not {kind}: {first_line(error)}")
