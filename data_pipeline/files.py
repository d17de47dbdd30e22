"""Folders that appear whole or not at all, and the versioned JSON that describes them."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, Field, ValidationError

from data_pipeline.errors import DamagedError, InputError

PARTIAL_PATTERN = ".*.partial"


@contextlib.contextmanager
def atomic_folder(final: Path) -> Iterator[Path]:
    """A folder to fill with files, which takes its final name once they are all on disk."""
    partial = partial_name(final, os.urandom(4).hex())
    partial.mkdir(parents=True)
    try:
        yield partial
        publish(partial, final)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def partial_name(final: Path, token: str) -> Path:
    return final.with_name(f".{final.name}.{token}.partial")


def publish(partial: Path, final: Path) -> None:
    for path in [*partial.iterdir(), partial]:
        flush(path)
    partial.rename(final)
    flush(final.parent)


def replace_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class StoredFile(BaseModel):
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")]  # never a path out of the folder
    size: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "StoredFile":
        return StoredFile(name=path.name, size=path.stat().st_size, sha256=_sha256(path))

    def present_in(self, folder: Path) -> Path:
        path = folder / self.name
        if not path.is_file():
            raise DamagedError(f"{path} is missing")
        if (size := path.stat().st_size) != self.size:
            raise DamagedError(f"{path} is damaged: it has {size:,} bytes and was written with {self.size:,}")
        return path

    def intact_in(self, folder: Path) -> Path:
        path = self.present_in(folder)
        if _sha256(path) != self.sha256:
            raise DamagedError(f"{path} is damaged: its checksum has changed since it was written")
        return path


class Index(BaseModel):
    """The JSON file that says what a folder holds."""

    FILE: ClassVar[str]
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    def write(self, folder: Path) -> None:
        content = {"format": self.FORMAT, "version": self.VERSION, **self.model_dump(mode="json")}
        content["checksum"] = _checksum(content)
        (folder / self.FILE).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / cls.FILE
        try:
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing") from None
        except ValueError as error:
            raise DamagedError(f"{path} is damaged: {error}") from None
        if not isinstance(content, dict) or content.get("format") != cls.FORMAT:
            raise DamagedError(f"{path} does not describe {cls.FORMAT}")
        if content.get("version") != cls.VERSION:
            raise InputError(
                f"{path} has format version {content.get('version')}, and this did-megatron reads "
                f"version {cls.VERSION}: upgrade it"
            )
        if content.pop("checksum", None) != _checksum(content):
            raise DamagedError(f"{path} is damaged: its checksum has changed since it was written")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise InputError(f"{path} is not for this did-megatron: {where}: {problem['msg']}") from None


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
