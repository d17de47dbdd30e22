"""Safe storage: atomic writes, folder locks, checksummed files and versioned JSON indexes."""

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from did_megatron.errors import DamagedError, InputError, OutageError

PARTIAL_PATTERN = ".*.partial"
_LOCK = ".lock"
_LOCK_WAIT_SECONDS = 0.2  # `is_taken` holds the lock for a moment


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "did-megatron"


@contextlib.contextmanager
def exclusive(folder: Path, if_taken: str) -> Iterator[None]:
    """Holds an exclusive lock on a folder. The system drops it when its process dies, so a killed job blocks nobody."""
    try:
        held = FileLock(folder / _LOCK, _LOCK_WAIT_SECONDS, fallback_to_soft=False).acquire()
    except Timeout:
        raise OutageError(if_taken) from None
    except OSError as error:
        raise InputError(f"cannot lock {folder}: {error.strerror}. Its file system must support flock") from None
    with held:
        yield


def is_taken(folder: Path) -> bool:
    """Whether a process holds a folder's `exclusive` lock. Nothing is written, so the folder may be read-only."""
    try:
        with (folder / _LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def partial_name(final: Path, token: str) -> Path:
    return final.with_name(f".{final.name}.{token}.partial")


def publish(partial: Path, final: Path) -> None:
    """Flushes a finished folder to disk, and renames it to `final`."""
    for path in [*partial.iterdir(), partial]:
        flush(path)
    partial.rename(final)
    flush(final.parent)


def refuse_occupied(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists and is not an empty folder: remove it or choose another --out")


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode())


def replace_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with naming(path), contextlib.ExitStack() as stack:
        stack.callback(partial.unlink, missing_ok=True)
        partial.write_bytes(content)
        flush(partial)
        partial.replace(path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds `path` to any OSError raised inside, since a failed write, as on a full disk, does not name its file."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]  # never a path out of its folder


def existing_file(folder: Path, name: str) -> Path:
    if not (path := folder / name).is_file():
        raise DamagedError(f"{path} is missing")
    return path


class StoredFile(BaseModel):
    """A file's name, size and checksum, which are verified when the file is read."""

    name: FileName
    size: int
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]

    @classmethod
    def of(cls, path: Path) -> "StoredFile":
        return StoredFile(name=path.name, size=path.stat().st_size, sha256=_sha256(path))

    def present_in(self, folder: Path) -> Path:
        path = existing_file(folder, self.name)
        self._check_size(path.stat().st_size, path)
        return path

    def intact_in(self, folder: Path) -> Path:
        path = self.present_in(folder)
        self._check_digest(_sha256(path), path)
        return path

    def read_from(self, folder: Path) -> bytes:
        path = folder / self.name
        try:
            return self.checked(self.present_in(folder).read_bytes(), str(path))
        except OSError as error:
            kind = InputError if isinstance(error, PermissionError) else OutageError
            raise kind(f"{path} could not be read: {error.strerror}") from None

    def checked(self, content: bytes, origin: str) -> bytes:
        self._check_size(len(content), origin)
        self._check_digest(hashlib.sha256(content).hexdigest(), origin)
        return content

    def _check_size(self, size: int, origin: Path | str) -> None:
        if size != self.size:
            raise DamagedError(f"{origin} is damaged: it has {size:,} bytes and was written with {self.size:,}")

    def _check_digest(self, digest: str, origin: Path | str) -> None:
        if digest != self.sha256:
            raise DamagedError(f"{origin} is damaged: its checksum has changed since it was written")


class Index(BaseModel):
    """The JSON file that says what a folder holds."""

    FILE: ClassVar[str]
    FORMAT: ClassVar[str]
    VERSION: ClassVar[int]

    def write(self, folder: Path) -> None:
        """Writes the index into a folder that is not yet published."""
        with naming(folder / self.FILE):
            (folder / self.FILE).write_text(self.to_text(), encoding="utf-8")

    def to_text(self) -> str:
        return json.dumps(self.to_content(), indent=1) + "\n"

    def to_content(self) -> dict[str, Any]:
        content = {"format": self.FORMAT, "version": self.VERSION, **self.model_dump(mode="json")}
        return content | {"checksum": _checksum(content)}

    @classmethod
    def migrated(cls, content: dict[str, Any]) -> dict[str, Any]:
        """Converts the content that an older release wrote to the current version."""
        return content

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / cls.FILE
        try:
            return cls.parse(path.read_bytes(), str(path))
        except FileNotFoundError:  # a run may delete an old checkpoint at any time
            raise DamagedError(f"{path} is missing") from None

    @classmethod
    def parse(cls, text: bytes, path: str, verifies: bool = True) -> Self:
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise DamagedError(f"{path} is damaged: {error}") from None
        if not isinstance(content, dict) or content.get("format") != cls.FORMAT:
            raise DamagedError(f"{path} is not in the format {cls.FORMAT!r}")
        if content.get("version") not in range(1, cls.VERSION + 1):
            raise InputError(
                f"{path} has format version {content.get('version')}, and this did-megatron reads "
                f"up to version {cls.VERSION}: upgrade it"
            )
        if content.pop("checksum", None) != _checksum(content) and verifies:
            raise DamagedError(f"{path} is damaged: its checksum has changed since it was written")
        try:
            return cls.model_validate(cls.migrated(content))
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise InputError(f"{path} is not for this did-megatron: {where}: {problem['msg']}") from None


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
