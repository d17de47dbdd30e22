"""Reads the documents of a list of files, with bad records refused, or skipped and counted."""

import errno
import itertools
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import IO, Any

from did_megatron.data_pipeline.columnar import read_columnar
from did_megatron.data_pipeline.fields import names_in, path_to
from did_megatron.data_pipeline.lfs import POINTER_BYTES, refuse_pointer
from did_megatron.data_pipeline.line_ranges import LineRange
from did_megatron.data_pipeline.readers import (
    DECOMPRESSORS,
    BadRecord,
    ReadOptions,
    Records,
    checked_string,
    choices,
    damaged,
    missing_field,
    place_of,
    read_json,
    read_text,
    wrong_encoding,
    zstd,
)
from did_megatron.data_pipeline.sources import Source
from did_megatron.data_pipeline.tables import read_table
from did_megatron.data_pipeline.tars import read_webdataset
from did_megatron.errors import InputError, OutageError

SHOWN_SKIPS = 3
_READERS: dict[str, Callable[[IO[bytes], Source, ReadOptions], Records]] = {
    "jsonl": read_json,
    "csv": read_table,
    "tsv": read_table,
    "parquet": read_columnar,
    "arrow": read_columnar,
    "text": read_text,
    "webdataset": read_webdataset,
}

Document = tuple[Any, ...]  # a text, or a prompt and its response; each a string, or its ids
Parse = Callable[[dict[str, Any]], list[Document]]  # a record's documents; it may raise BadRecord
# A message. A range of lines does not know how many precede it, so it gives a line's number in it, and the fault.
Skip = str | tuple[int, str]


class Documents:
    """An iterable over the documents of several files, which counts the bytes read and the records skipped."""

    def __init__(
        self,
        sources: Sequence[Source],
        options: ReadOptions,
        skips_bad_records: bool,
        while_waiting: Callable[[], None] = lambda: None,  # called in long waits, and may raise to give up
        parse: Parse | None = None,  # if not given, the fields are read as text
    ) -> None:
        self._parse = parse or (lambda record: texts_of(record, options))
        self._sources, self._options, self._skips = sources, options, skips_bad_records
        self._while_waiting = while_waiting
        self.skipped = 0
        self.first_skips: list[Skip] = []
        self._finished_bytes = 0
        self._bytes_of_file: Callable[[], int] = lambda: 0
        self._range: LineRange | None = None

    @property
    def bytes_read(self) -> int:
        """The bytes read so far, counted as stored (before decompression)."""
        return self._finished_bytes + self._bytes_of_file()

    @property
    def lines_read(self) -> int:
        """Counted only in a range of lines."""
        return self._range.line_ends if self._range else 0

    def __iter__(self) -> Iterator[Document]:
        return itertools.chain.from_iterable(self.by_record())

    def by_record(self) -> Iterator[list[Document]]:
        for source in self._sources:
            with open_source(source, self._while_waiting) as file:
                yield from self._documents_in(file, source)
            self._finished_bytes, self._bytes_of_file = self._finished_bytes + source.size_to_read, lambda: 0

    def _documents_in(self, file: IO[bytes], source: Source) -> Iterator[list[Document]]:
        self._range = None
        origin = None if source.share else 0  # a share's progress counts from its first record

        def narrowed(content: IO[bytes]) -> Any:
            if source.share and source.format != "parquet":
                self._range = LineRange(content, source.share.start, source.share.stop, self._while_waiting)
            return self._range or content

        def bytes_of_file() -> int:
            return 0 if origin is None or file.closed else min(max(file.tell() - origin, 0), source.size_to_read)

        self._bytes_of_file = bytes_of_file
        for place, record in read_records(file, source, self._options, narrowed):
            origin = file.tell() if origin is None else origin
            try:
                if isinstance(record, BadRecord):
                    raise record
                yield self._parse(record)
            except BadRecord as fault:
                skip = (int(place), str(fault)) if self._range else f"{place_of(source, place)}: {fault}"
                self._refuse_or_skip(skip, source)

    def _refuse_or_skip(self, skip: Skip, source: Source) -> None:
        if not self._skips:
            message = describe_skip(skip, source, self._lines_before(source))
            advice = " (or leave such records out with --skip-bad-records)" * self._options.has_flags
            raise InputError(message + advice) from None
        self.skipped += 1
        if len(self.first_skips) < SHOWN_SKIPS:
            self.first_skips.append(skip)

    def _lines_before(self, source: Source) -> int:
        """Reads all that precedes a range of lines, which only an error is worth."""
        if not (self._range and source.share):
            return 0
        with open_source(source, self._while_waiting) as file:
            content = DECOMPRESSORS[source.compression](file)
            return LineRange(content, 0, source.share.start, self._while_waiting).count_line_ends()


def value_of(record: dict[str, Any], field: str, options: ReadOptions) -> Any:
    if not (path := path_to(field, record)):
        raise BadRecord(missing_field(field, list(names_in(record)), options))
    return reduce(getitem, path, record)


def texts_of(record: dict[str, Any], options: ReadOptions) -> list[Document]:
    """A text, or a prompt and its response. The parts of a prompt have a blank line between them."""

    def text_of(field: str) -> str:
        if field in options.optional and (not path_to(field, record) or value_of(record, field, options) is None):
            return ""
        if (text := value_of(record, field, options)) and isinstance(text, dict):
            inner = [f"{field}.{name}" for name in names_in(text)]
            raise BadRecord(f"field {field!r} must be a string, and is an object; {choices(field, inner, options)}")
        return checked_string(text, f"field {field!r}")

    *parts, last = map(text_of, options.fields)
    return [("\n\n".join(filter(None, parts)), last) if parts else (last,)]


def describe_skip(skip: Skip, source: Source, lines_before: int) -> str:
    return skip if isinstance(skip, str) else f"{place_of(source, lines_before + skip[0])}: {skip[1]}"


def skipped_warning(count: int, first: Sequence[str]) -> str:
    return "\n  ".join([f"warning: skipped {count:,} bad record{'s' * (count > 1)}, such as", *first])


def read_records(
    raw: IO[bytes], source: Source, options: ReadOptions, narrowed: Callable[[IO[bytes]], IO[bytes]] = lambda file: file
) -> Records:
    try:
        decompress = DECOMPRESSORS[source.compression]
        if source.size < POINTER_BYTES:
            for opened in (DECOMPRESSORS[None], decompress):
                refuse_pointer(opened(raw).read(POINTER_BYTES), source.name)
                raw.seek(0)
        yield from _READERS[source.format](narrowed(decompress(raw)), source, options)
    except UnicodeError as error:
        raise InputError(f"{source.name}: {wrong_encoding(options, getattr(error, 'reason', error))}") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT):
            raise OutageError(f"{source.name} could not be read: {error.strerror}") from None
        raise damaged(source, error) from None


def open_source(source: Source, while_waiting: Callable[[], None] = lambda: None) -> IO[bytes]:
    if Path(location := source.location).is_absolute():
        return Path(location).open("rb")
    if location.startswith("hf://"):
        from did_megatron.data_pipeline.hub import HubFile

        return HubFile(location, source.size, while_waiting)
    import fsspec

    system, path = fsspec.url_to_fs(location)
    return system.open(path, "rb")
