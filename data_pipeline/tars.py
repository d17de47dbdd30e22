"""Reads a tar as WebDataset records. Consecutive files whose names agree up to the first dot are one sample."""

import io
import itertools
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, Any

from did_megatron.data_pipeline.fields import path_to
from did_megatron.data_pipeline.lfs import POINTER_BYTES, refuse_pointer
from did_megatron.data_pipeline.readers import (
    BadRecord,
    ReadOptions,
    Record,
    Records,
    json_object,
    place_of,
    whole_text,
)
from did_megatron.data_pipeline.sources import Source
from did_megatron.errors import InputError

_Files = dict[str, str | BadRecord]  # of a sample in a tar, by name; those that are not read are empty


@dataclass(frozen=True)
class TarEntry:
    """A file or link in a tar, with its name divided as WebDataset does."""

    stem: str  # its path up to the first dot of its name
    ending: str  # what follows that dot
    info: tarfile.TarInfo

    @property
    def key(self) -> str:
        """The entry's path up to the last dot."""
        return ".".join([self.stem, *self.ending.split(".")[:-1]])


class Tar:
    """A tar read in order, which knows the field that each of its files stands for."""

    def __init__(self, file: IO[bytes], fields: tuple[str, ...]) -> None:
        self._file, self._fields, self.wanted = file, fields, (*fields, "json")
        self._archive: Any = tarfile.TarFile(fileobj=file)

    def __iter__(self) -> Iterator[TarEntry]:
        """Yields the tar's files, and only those links that stand for a file that would be read."""
        return (one for one in _members(self._archive) if one.info.isfile() or self.name_of(one) in self.wanted)

    def open(self, member: TarEntry) -> IO[bytes]:
        return self._archive.extractfile(member.info)

    def name_of(self, member: TarEntry) -> str:
        """A member's name in its sample: the field that it holds, or `json`, or else its ending."""
        last = member.ending.rpartition(".")[2]
        if member.ending in self._fields:
            return member.ending
        if last == "txt" and "txt" not in self._fields and (member.ending == last or "text" in self._fields):
            return "text"
        return last if last == "json" else member.ending

    def has(self, key: str, name: str) -> bool:
        """Whether the tar has a file `name` for the sample `key` anywhere. The first call reads it through again."""
        return key in self._keys[name]

    @cached_property
    def _keys(self) -> dict[str, set[str]]:
        keys = defaultdict[str, set[str]](set)
        self._file.seek(0)  # the other reader seeks its own place again
        for member in _members(tarfile.TarFile(fileobj=self._file)):
            if (name := self.name_of(member)) in self.wanted:
                keys[name] |= {member.stem, member.key}
        return keys


def _members(archive: Any) -> Iterator[TarEntry]:
    for info in iter(archive.next, None):
        archive.members.clear()  # or it would remember them all
        path = PurePosixPath(info.name)
        # A file that `tar` was given twice is stored once, and then as a link to itself.
        is_link = info.issym() or (info.islnk() and PurePosixPath(info.linkname) != path)
        if (info.isfile() or is_link) and not path.name.startswith("."):
            stem, _, ending = path.name.partition(".")
            yield TarEntry(str(path.parent / stem), ending.lower(), info)
    # tarfile takes a cut or a broken header for the end, and so does webdataset. A whole tar ends in zeros.
    rest = archive.fileobj.read(2**24)
    if not rest or rest.strip(b"\0"):
        raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")


def read_webdataset(file: IO[bytes], source: Source, options: ReadOptions) -> Records:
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
    """Yields each sample's key and files. A file that would take another's place starts a new sample."""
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


def _member_text(tar: Tar, member: TarEntry, source: Source, options: ReadOptions) -> str | BadRecord:
    if not member.info.isfile():
        return BadRecord(f"it is a link to {member.info.linkname}: pack it with `tar --dereference --hard-dereference`")
    if member.info.size < POINTER_BYTES:
        content = tar.open(member).read()
        refuse_pointer(content, f"{member.info.name} in {source.name}")
        file: IO[bytes] = io.BytesIO(content)
    else:
        file = tar.open(member)
    return whole_text(file, options)


def _holds_a_field(content: str | BadRecord, options: ReadOptions) -> bool:
    record = json_object(content, options) if isinstance(content, str) else content
    return any(path_to(field, record) for field in options.fields)


def _sample(files: _Files, options: ReadOptions) -> Record:
    """A sample's record, in which a field is the file with that ending or, failing that, that key of its `.json`."""
    own = {field: files[field] for field in options.fields if field in files}
    described = files.get("json", "{}") if len(own) < len(set(options.fields)) else "{}"
    for content in (*own.values(), described):
        if isinstance(content, BadRecord):
            return content
    record = json_object(str(described), options)
    return record if isinstance(record, BadRecord) else dict.fromkeys(files, "") | record | own
