"""Reads the documents of a list of files. A bad record is an error, or is skipped and counted."""

import contextlib
import errno
import itertools
import lzma
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from did_megatron.data_pipeline import readers, text_files
from did_megatron.data_pipeline.fasta import read_fasta
from did_megatron.data_pipeline.line_ranges import LineRange
from did_megatron.data_pipeline.readers import DECOMPRESSORS, BadRecord, ReadOptions, Records, path_to, place_of
from did_megatron.data_pipeline.smiles import read_smiles
from did_megatron.data_pipeline.sources import Source
from did_megatron.data_pipeline.tables import read_table
from did_megatron.data_pipeline.tars import read_webdataset
from did_megatron.errors import InputError, OutageError

SHOWN_SKIPS = 3
_TEXT_READERS = {
    "jsonl": text_files.read_json,
    "text": text_files.read_text,
    "csv": read_table,
    "tsv": read_table,
    "smiles": read_smiles,
    "fasta": read_fasta,
}

Document = tuple[Any, ...]  # a text, or a prompt and its response; each is a string or an array of ids


class Documents:
    """An iterable over the documents of several files, which counts the bytes read and the records skipped."""

    def __init__(
        self,
        sources: Sequence[Source],
        options: ReadOptions,
        skips_bad_records: bool,
        parse: Callable[[dict[str, Any]], list[Document]] | None = None,  # gives a record's documents; texts by default
    ) -> None:
        self._sources = sources
        self._options = options
        self._skips_bad_records = skips_bad_records
        self._parse = parse or (lambda record: texts_of(record, options))
        self.bytes_read = 0  # as stored, before decompression
        self.skipped = 0
        self.first_skips: list[str] = []

    def __iter__(self) -> Iterator[Document]:
        return itertools.chain.from_iterable(self.by_record())

    def by_record(self) -> Iterator[list[Document]]:
        for source in self._sources:
            before = self.bytes_read
            with open_source(source) as file:
                for count, (place, record) in enumerate(read_records(file, source, self._options)):
                    if count == 0:
                        origin = file.tell() if source.share else 0
                    if count % 16 == 0:
                        self.bytes_read = before + min(max(file.tell() - origin, 0), source.size_to_read)
                    try:
                        if isinstance(record, BadRecord):
                            raise record
                        yield self._parse(record)
                    except BadRecord as fault:
                        self._refuse_or_skip(source, place, fault)
            self.bytes_read = before + source.size_to_read

    def _refuse_or_skip(self, source: Source, place: int | str, fault: BadRecord) -> None:
        # A share of a file numbers its lines from its own start. Only an error is worth counting the lines before it.
        start = source.share.start if source.share and source.format != "parquet" else 0
        if not self._skips_bad_records:
            if start:
                with open_source(source) as file:
                    head = _range_of(DECOMPRESSORS[source.compression](file), source, 0, start)
                    lines_before = text_files.numbered_lines(text_files.decoded(head, self._options))
                    place = int(place) + sum(1 for _ in lines_before)
            advice = " (or leave such records out with --skip-bad-records)" if self._options.has_flags else ""
            raise InputError(f"{place_of(source, place)}: {fault}{advice}") from None
        self.skipped += 1
        if len(self.first_skips) < SHOWN_SKIPS:
            self.first_skips.append(f"{place_of(source, place)}{f' after byte {start:,}' if start else ''}: {fault}")


def skipped_warning(count: int, first: Sequence[str]) -> str:
    return "\n  ".join([f"warning: skipped {count:,} bad record{'s' * (count > 1)}, such as", *first[:SHOWN_SKIPS]])


def texts_of(record: dict[str, Any], options: ReadOptions) -> list[Document]:
    """A record's text, or its prompt and response. The parts of a prompt are joined by blank lines."""
    texts = []
    for field in options.fields:
        is_optional = field in options.optional
        value = None if is_optional and not path_to(field, record) else readers.value_of(record, field, options)
        if value and isinstance(value, dict):
            advice = readers.suggest_fields(field, {field: value}, options)
            raise BadRecord(f"field {field!r} must be a string, and is an object; {advice}")
        texts.append("" if is_optional and value is None else readers.checked_string(value, f"field {field!r}"))
    *prompt, last = texts
    return [("\n\n".join(filter(None, prompt)), last) if prompt else (last,)]


def read_records(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
    # A clone made without Git LFS has a few lines of text in place of each large file, which could pass for data.
    if source.size < 1024 and file.read().startswith(b"version https://git-lfs."):
        raise InputError(f"{source.name} is a Git LFS pointer: run `git lfs pull` in its repository")
    file.seek(0)
    content = DECOMPRESSORS[source.compression](file)
    if source.format in ("parquet", "arrow"):
        from did_megatron.data_pipeline.columnar import read_columnar

        yield from read_columnar(content, source, options)
        return
    try:
        if source.format == "webdataset":
            yield from read_webdataset(content, source, options)
            return
        if source.share:
            content = _range_of(content, source, source.share.start, source.share.stop)
        with text_files.decoded(content, options) as text:
            yield from _TEXT_READERS[source.format](text, source, options)
    except UnicodeError as error:
        reason = error.reason if isinstance(error, UnicodeDecodeError) else error  # its position is within a chunk
        raise InputError(f"{source.name}: {text_files.wrong_encoding(options, reason)}") from None


def _range_of(content: IO[bytes], source: Source, start: int, stop: int | None) -> Any:
    return LineRange(content, start, stop, b">" if source.format == "fasta" else b"")


@contextlib.contextmanager
def open_source(source: Source) -> Iterator[IO[bytes]]:
    """Opens a file's stored bytes. A failure to read or decompress them becomes an error that names the file."""
    with _open(source.location, source.size) as file:
        try:
            yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError, readers.zstd.ZstdError, tarfile.TarError) as error:
            if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT):
                raise OutageError(f"{source.name} could not be read: {error.strerror}") from None
            raise readers.damaged(source, error) from None


def _open(location: str, size: int) -> IO[bytes]:
    if Path(location).is_absolute():
        return Path(location).open("rb")
    if location.startswith("hf://"):
        from did_megatron.data_pipeline.hub import HubFile

        return HubFile(None, location, size=size)
    import fsspec

    return fsspec.open(location).open()
