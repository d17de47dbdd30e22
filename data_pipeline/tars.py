"""Reads a tar as WebDataset samples. A sample is a run of files whose names differ only in their endings."""

import tarfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

from did_megatron.data_pipeline import readers
from did_megatron.data_pipeline.readers import BadRecord, ReadOptions, Record, Records, field_names, path_to, place_of
from did_megatron.data_pipeline.sources import Source
from did_megatron.data_pipeline.text_files import decoded, fault_in, json_object
from did_megatron.errors import InputError

_APART = "its files lie apart, or one of them is missing or comes twice: pack them with `tar --sort=name`"


class _Sample(NamedTuple):
    stem: str  # the path up to the first dot of the file name, which is WebDataset's key
    key: str  # the path up to the ending, such as `2020.01` for `2020.01.txt`
    files: dict[str, str | BadRecord]  # the text of each field's file, and of the `json` file


def read_webdataset(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
    """Reads the tar once. A file with no field is judged at the end, since it may belong to a text that comes later."""
    unread_endings: dict[str, list[str]] = defaultdict(list)  # by stem
    field_files: dict[str, set[str]] = {}  # by key, which fields were files of their own
    without_fields = []
    has_text_file: dict[str, bool] = {}  # by stem
    for stem, key, files in _samples(file, source, options, unread_endings):
        record = _record(files, options)
        as_files = files.keys() & options.fields
        has_text_file[stem] = has_text_file.get(stem) or bool(as_files)
        found = {field for field in options.fields if field in files or path_to(field, record)}
        if not found:
            names = record if isinstance(record, BadRecord) else dict.fromkeys(["json", *field_names(record)])
            without_fields.append((stem, key, names))
        elif field_files.setdefault(key, as_files) != as_files:
            yield key, BadRecord(_APART)
        elif isinstance(record, dict) and (missing := sorted({*options.fields} - found - {*options.optional})):
            yield key, BadRecord(f"{readers.missing_field(missing[0], record, options)}. Perhaps {_APART}")
        else:
            yield key, record
    for stem, key, names in without_fields:
        if not has_text_file[stem] and (key == stem or stem not in field_files):  # otherwise it describes a text
            yield key, names if isinstance(names, BadRecord) else dict.fromkeys(unread_endings[stem]) | names
    yield from ((stem, dict.fromkeys(endings)) for stem, endings in unread_endings.items() if stem not in has_text_file)


def _samples(file: IO[bytes], source: Source, options: ReadOptions, unread: dict[str, list[str]]) -> Iterator[_Sample]:
    """Yields the samples that have files to read, and adds the endings of all other files to `unread`."""
    sample = None
    for path, content in _members(file):
        stem, _, ending = path.name.partition(".")
        stem = str(path.parent / stem)
        ending = ending.lower()
        if (name := _field_of(ending, options.fields)) is None:
            if not isinstance(content, BadRecord):
                unread[stem].append(ending)
            continue
        key = stem if ending == name else ".".join([stem, *ending.split(".")[:-1]])
        files = {name: content if isinstance(content, BadRecord) else _text_of(content, options)}
        if name == "json" and key != stem and not any(path_to(one, _record(files, options)) for one in options.fields):
            yield _Sample(stem, key, files)  # an extra such as 0.boxes.json does not end the sample 0
            continue
        if sample and sample.stem == stem and (sample.key == stem) != (key == stem):
            advice = ", or choose one ending, as with --text-field txt" if options.has_flags else ""
            raise InputError(
                f"{place_of(source, stem)}: WebDataset divides a name at its first dot, so it is not clear whether "
                f"{stem}.* are one document or several. Unpack the tar to read them all{advice}"
            )
        if sample and sample.key == key and name not in sample.files:
            files |= sample.files
        elif sample:
            yield sample
        sample = _Sample(stem, key, files)
    if sample:
        yield sample


def _members(file: IO[bytes]) -> Iterator[tuple[PurePosixPath, IO[bytes] | BadRecord]]:
    archive: Any = tarfile.TarFile(fileobj=file)
    for info in iter(archive.next, None):
        archive.members.clear()  # tarfile would keep every header in memory
        if (path := PurePosixPath(info.name)).name.startswith("."):
            continue
        if info.isfile():
            yield path, archive.extractfile(info)
        elif info.issym() or (info.islnk() and PurePosixPath(info.linkname) != path):  # tar links a repeat to itself
            advice = "pack it with `tar --dereference --hard-dereference`"
            yield path, BadRecord(f"it is a link to {info.linkname}: {advice}")
    # tarfile and webdataset take a cut or broken header for the end of the tar. A whole tar ends in zeros.
    rest = file.read(2**24)
    if not rest or rest.strip(b"\0"):
        raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")


def _field_of(ending: str, fields: tuple[str, ...]) -> str | None:
    """The field that a file with this ending holds, or `json`, or None if the file is not read."""
    last = ending.rpartition(".")[2]
    if ending in fields:
        return ending
    if last == "txt" and "text" in fields and "txt" not in fields:
        return "text"
    return "json" if last == "json" else None


def _text_of(file: IO[bytes], options: ReadOptions) -> str | BadRecord:
    with decoded(file, options) as text:
        content = text.read(readers.MAX_DOCUMENT_CHARACTERS + 1)
    return fault_in(content, options) or content


def _record(files: dict[str, str | BadRecord], options: ReadOptions) -> Record:
    """A sample's record. A field is the file with that ending, or else that key of the sample's `.json`."""
    fields = {field: files[field] for field in options.fields if field in files}
    described = "{}" if fields.keys() >= set(options.fields) else files.get("json", "{}")
    record = described if isinstance(described, BadRecord) else json_object(described, options)
    fault = next((content for content in fields.values() if isinstance(content, BadRecord)), None)
    return fault or (record if isinstance(record, BadRecord) else record | fields)
