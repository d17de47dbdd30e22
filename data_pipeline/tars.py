"""The files of a tar. WebDataset takes those in a row whose names agree up to the first dot for one sample."""

import tarfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import IO, Any


@dataclass(frozen=True)
class Member:
    stem: str  # its path up to the first dot of its name
    ending: str  # what follows that dot
    info: tarfile.TarInfo

    @property
    def key(self) -> str:
        """Its path up to the last dot."""
        return ".".join([self.stem, *self.ending.split(".")[:-1]])


class Tar:
    def __init__(self, file: IO[bytes], fields: tuple[str, ...]) -> None:
        self._file, self._fields, self.wanted = file, fields, (*fields, "json")
        self._archive: Any = tarfile.TarFile(fileobj=file)

    def __iter__(self) -> Iterator[Member]:
        """A link counts only where it stands for a file that would be read."""
        return (one for one in _members(self._archive) if one.info.isfile() or self.name_of(one) in self.wanted)

    def open(self, member: Member) -> IO[bytes]:
        return self._archive.extractfile(member.info)

    def name_of(self, member: Member) -> str:
        """The field that it is, or `json`, or else its ending."""
        last = member.ending.rpartition(".")[2]
        if member.ending in self._fields:
            return member.ending
        if last == "txt" and "txt" not in self._fields and (member.ending == last or "text" in self._fields):
            return "text"
        return last if last == "json" else member.ending

    def has(self, key: str, name: str) -> bool:
        """Whether that sample has such a file anywhere. The first call reads the tar through once more."""
        return key in self._keys[name]

    @cached_property
    def _keys(self) -> dict[str, set[str]]:
        keys = defaultdict[str, set[str]](set)
        self._file.seek(0)  # the other reader seeks its own place again
        for member in _members(tarfile.TarFile(fileobj=self._file)):
            if (name := self.name_of(member)) in self.wanted:
                keys[name] |= {member.stem, member.key}
        return keys


def _members(archive: Any) -> Iterator[Member]:
    for info in iter(archive.next, None):
        archive.members.clear()  # or it would remember them all
        path = PurePosixPath(info.name)
        # A file that `tar` was given twice is stored once, and then as a link to itself.
        is_link = info.issym() or (info.islnk() and PurePosixPath(info.linkname) != path)
        if (info.isfile() or is_link) and not path.name.startswith("."):
            stem, _, ending = path.name.partition(".")
            yield Member(str(path.parent / stem), ending.lower(), info)
    # tarfile takes a cut or a broken header for the end, and so does webdataset. A whole tar ends in zeros.
    rest = archive.fileobj.read(2**24)
    if not rest or rest.strip(b"\0"):
        raise tarfile.ReadError(f"it breaks off at byte {archive.offset:,}")
