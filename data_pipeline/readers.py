"""Each file format to numbered records."""

import bz2
import contextlib
import csv
import errno
import gzip
import io
import itertools
import json
import lzma
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from data_pipeline.errors import InputError, OutageError, first_line
from data_pipeline.fields import names_in, path_to
from data_pipeline.lfs import POINTER_BYTES, refuse_pointer
from data_pipeline.sources import Source
from data_pipeline.tars import Member, Tar

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_DOCUMENT_CHARACTERS = 2**24
_ARROW_ROWS = 128


@dataclass(frozen=True)
class ReadOptions:
    fields: tuple[str, ...] = ("text",)  # the text's, or the prompt's and the response's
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
_Files = dict[str, str | BadRecord]  # of a sample in a tar, by name; those that are not read are empty


def read_records(raw: IO[bytes], source: Source, options: ReadOptions) -> Records:
    try:
        decompress = _DECOMPRESSORS[source.compression]
        if source.size < POINTER_BYTES:
            for opened in (_DECOMPRESSORS[None], decompress):
                refuse_pointer(opened(raw).read(POINTER_BYTES), source.name)
                raw.seek(0)
        yield from _READERS[source.format](decompress(raw), source, options)
    except UnicodeError as error:
        raise InputError(f"{source.name}: {_wrong_encoding(options, getattr(error, 'reason', error))}") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT):
            raise OutageError(f"{source.name} could not be read: {error.strerror}") from None
        raise _damaged(source, error) from None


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


def _damaged(source: Source, error: Exception) -> InputError:
    kind = " ".join(filter(None, [source.compression, source.format]))
    return InputError(f"{source.name} is cut short, damaged or not {kind}: {first_line(error)}")


def _wrong_encoding(options: ReadOptions, reason: object) -> BadRecord:
    advice = "name its encoding with --encoding" if options.has_flags else "save it as UTF-8"
    return BadRecord(f"not {options.encoding} text ({reason}): {advice}")


def _as_text(file: IO[bytes], options: ReadOptions) -> IO[str]:
    # A bad byte is kept for `_fault_in`, so that it spoils one record and not the file.
    return io.TextIOWrapper(file, options.encoding, errors="surrogateescape")


def _fault_in(text: str, options: ReadOptions, advice: str = "") -> BadRecord | None:
    if "\0" in text:
        return _wrong_encoding(options, "it holds NUL characters, as UTF-16 does")
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        return over_the_limit(advice)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return _wrong_encoding(options, f"it holds the byte {ord(text[error.start]) % 256:#x}")
    return None


def _lines(file: IO[bytes], options: ReadOptions) -> Iterator[tuple[int, str]]:
    """A line that is over the limit is cut just past it."""
    with _as_text(file, options) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_DOCUMENT_CHARACTERS + 2), ""), 1):
            # On any line, because files that were joined with `cat` keep their byte-order marks.
            yield number, line.removeprefix("\ufeff")
            while line and not line.endswith("\n"):
                line = text.readline(MAX_DOCUMENT_CHARACTERS)


def _is_blank(line: str) -> bool:
    return not line or (line.isspace() and len(line) <= MAX_DOCUMENT_CHARACTERS)


def _jsonl(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
    for number, line in _lines(file, options):
        if not _is_blank(line):
            yield number, _json_object(line.removesuffix("\n"), options)


def _json_object(text: str, options: ReadOptions) -> Record:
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


def _text(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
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


def _table(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
    """Every cell stays text."""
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
                named = max(number for number, name in enumerate(header, 1) if name or name in options.fields)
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
    """From the header alone: the prose under it is full of commas."""
    with contextlib.suppress(csv.Error):
        return csv.Sniffer().sniff(header[:1000], ",;\t|").delimiter
    return "\0"  # one column


def _header(names: list[str], options: ReadOptions) -> list[str]:
    """People type `Text` for `text`."""
    absent = {field.lower(): field for field in options.fields if field not in names}
    return [name if name in options.fields else absent.get(name.lower(), name) for name in names]


def _check_columns(columns: list[str], place: str, options: ReadOptions) -> None:
    for field in options.fields:
        if field not in columns:
            raise InputError(f"{place}: {missing_field(field, columns, options)}")
        if columns.count(field) > 1:
            raise InputError(f"{place}: {columns.count(field)} columns are called {field!r}")


def _columnar(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
    import pyarrow
    import pyarrow.parquet

    fields = list(dict.fromkeys(options.fields))
    try:
        if source.format == "parquet":
            table = pyarrow.parquet.ParquetFile(
                file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            schema, batches = table.schema_arrow, table.iter_batches(_ARROW_ROWS, columns=fields, use_threads=False)
        else:
            is_stream = file.read(6) != b"ARROW1"
            file.seek(0)
            table = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
            schema, batches = (
                table.schema,
                table if is_stream else map(table.get_batch, range(table.num_record_batches)),
            )
        paths = _paths_in(schema, source, options)
        yield from enumerate((row for batch in batches for row in _rows_of(batch, paths)), 1)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise _damaged(source, error) from None


def _paths_in(schema: Any, source: Source, options: ReadOptions) -> dict[str, list[str]]:
    """Each field's column, and the way from there through its structs."""
    import pyarrow

    def layout(columns: Any) -> dict[str, Any]:
        return {column.name: pyarrow.types.is_struct(column.type) and layout(column.type) for column in columns}

    columns = layout(schema)
    paths = {field: path_to(field, columns) for field in options.fields}
    for field, path in paths.items():
        if not path:
            raise InputError(f"{source.name}: {missing_field(field, list(names_in(columns)), options)}")
        if (count := schema.names.count(path[0])) > 1:
            raise InputError(f"{source.name}: {count} columns are called {path[0]!r}")
    return paths


def _rows_of(batch: Any, paths: dict[str, list[str]]) -> Iterator[dict[str, Any]]:
    import pyarrow.compute

    columns = {}
    for field, (name, *inner) in paths.items():
        batch[name].validate(full=True)  # Arrow trusts a file's offsets
        columns[field] = pyarrow.compute.struct_field(batch[name], inner) if inner else batch[name]
    for start in range(0, len(batch), _ARROW_ROWS):
        yield from pyarrow.record_batch(columns).slice(start, _ARROW_ROWS).to_pylist()


def _webdataset(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
    tar, usual = Tar(file, options.fields), None
    for key, files in _samples(tar, source, options):
        record, as_files = _sample(files, options), [field in files for field in options.fields]
        found = [bool(path_to(field, record)) for field in options.fields]
        if all(found):
            usual = usual or as_files
        # Only a sample that lacks a field, or is unlike the first, is worth a search for more of it.
        is_odd = as_files != usual if all(found) else not all(as_files)
        if not (is_odd and any(tar.has(key, name) for name in tar.wanted if name not in files)):
            yield key, record
        elif any(found + as_files):  # otherwise it only goes with a text that is read elsewhere
            yield key, BadRecord("its files lie apart, or one of them comes twice: pack them with `tar --sort=name`")


def _samples(tar: Tar, source: Source, options: ReadOptions) -> Iterator[tuple[str, _Files]]:
    """A file that would take another's place starts a new sample."""
    for stem, members in itertools.groupby(tar, key=lambda member: member.stem):
        key, files, has_dots, spare = stem, _Files(), set[bool](), None
        for member in members:
            name = tar.name_of(member)
            if name not in tar.wanted:
                files[member.ending] = ""
                continue
            own, content = stem if member.ending == name else member.key, _member_text(tar, member, source, options)
            if name == "json" and own != stem and not _holds_a_field(content, options):
                spare = spare or (own, {name: content})  # such as 0.boxes.json
                continue
            if has_dots and (name in files or own != key):
                yield key, files
                files = {}
            key, files[name] = own, content
            has_dots.add(own != stem)
            if len(has_dots) > 1:
                raise InputError(
                    f"{place_of(source, stem)}: WebDataset divides a name at its first dot, so it is not clear whether "
                    f"{stem}.* are one document or several. Unpack the tar to read them all"
                    + ", or choose one ending, as with --text-field txt"
                    * options.has_flags
                )
        if spare and False not in has_dots and not any(tar.has(stem, field) for field in options.fields):
            yield spare  # it goes with no text, so it is a bad record
        if has_dots or not spare:
            yield key, files


def _member_text(tar: Tar, member: Member, source: Source, options: ReadOptions) -> str | BadRecord:
    if not member.info.isfile():
        return BadRecord(f"it is a link to {member.info.linkname}: pack it with `tar --dereference --hard-dereference`")
    if member.info.size < POINTER_BYTES:
        content = tar.open(member).read()
        refuse_pointer(content, f"{member.info.name} in {source.name}")
        file: IO[bytes] = io.BytesIO(content)
    else:
        file = tar.open(member)
    with _as_text(file, options) as text:
        whole = text.read(MAX_DOCUMENT_CHARACTERS + 2).removeprefix("\ufeff")
    return _fault_in(whole, options) or whole


def _holds_a_field(content: str | BadRecord, options: ReadOptions) -> bool:
    record = _json_object(content, options) if isinstance(content, str) else content
    return any(path_to(field, record) for field in options.fields)


def _sample(files: _Files, options: ReadOptions) -> Record:
    """A field is the sample's file with that ending or, if it has none, that key of its `.json`."""
    own = {field: files[field] for field in options.fields if field in files}
    described = files.get("json", "{}") if len(own) < len(set(options.fields)) else "{}"
    for content in (*own.values(), described):
        if isinstance(content, BadRecord):
            return content
    record = _json_object(str(described), options)
    return record if isinstance(record, BadRecord) else dict.fromkeys(files, "") | record | own


_READERS: dict[str, Callable[[IO[bytes], Source, ReadOptions], Records]] = {
    "jsonl": _jsonl,
    "csv": _table,
    "tsv": _table,
    "parquet": _columnar,
    "arrow": _columnar,
    "text": _text,
    "webdataset": _webdataset,
}
_DECOMPRESSORS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda file: file,
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    # The widest window, which `zstd --long=31` writes.
    "zstd": lambda file: zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31}),
}
