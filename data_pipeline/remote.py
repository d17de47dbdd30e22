"""Downloads prepared data over HTTP or from an object store, with retries and a cache that ranks share."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from did_megatron.data_pipeline.files import StoredFile, cache_folder, replace_text
from did_megatron.errors import DamagedError, InputError, OutageError, Say, first_line

T = TypeVar("T")
FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 60
TIMEOUT_SECONDS = 60.0
_CACHED = ".did-shard"


@dataclass(frozen=True)
class Access:
    """The retry and cache settings for reading remote data."""

    retries: int = 10
    cache_dir: str | None = None
    cache_gib: float = 4.0
    say: Say = lambda line: None


class Remote:
    """A prepared folder at a URL, whose files are fetched with retries and cached on disk."""

    def __init__(self, url: str, access: Access) -> None:
        import aiohttp
        import fsspec

        self.url = url.rstrip("/")
        self._access = access
        options: dict[str, Any] = {}
        if url.startswith(("http://", "https://")):
            timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)
            options = {"client_kwargs": {"timeout": timeout, "trust_env": True}}
        try:
            self._system, self._root = fsspec.url_to_fs(self.url, **options)
        except (ImportError, ValueError) as error:
            raise InputError(f"cannot read {url}: {first_line(error)}") from None

    def fetch(self, name: str, check: Callable[[bytes, str], T]) -> T:
        """Downloads a file and returns `check(content, url)`. A damaged transfer is retried, like a failed one."""
        url = f"{self.url}/{name}"
        retries = self._access.retries
        for attempt in range(retries + 1):
            try:
                return check(self._system.cat_file(f"{self._root}/{name}"), url)
            except FileNotFoundError:
                raise DamagedError(f"{url} is missing") from None
            except DamagedError as error:
                problem = str(error)
            except InputError:
                raise
            except Exception as error:  # each store's client has errors of its own
                problem = f"{url} could not be read: {first_line(error)}"
                if isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403):
                    raise DamagedError(problem) from None
            if attempt < retries:
                self._access.say(f"warning: {problem}; retry {attempt + 1} of {retries}")
                time.sleep(min(FIRST_PAUSE_SECONDS * 2**attempt, _LONGEST_PAUSE_SECONDS))
        raise OutageError(f"{problem}; gave up after {retries} retries")

    def read(self, file: StoredFile) -> bytes:
        limit = self._access.cache_gib * 2**30
        if file.size > limit:
            return self.fetch(file.name, file.checked)
        cache = Path(self._access.cache_dir).expanduser() if self._access.cache_dir else cache_folder() / "shards"
        cache.mkdir(parents=True, exist_ok=True)
        path = cache / (file.sha256 + _CACHED)
        # A rank that gives up leaves a note. The ranks that were waiting for it then give up too.
        attempt = f"{self.url}/{file.name} {self._access.retries}".encode(errors="replace")
        note = cache / f".{hashlib.sha256(attempt).hexdigest()}.outage"
        earlier = _text_of(note)
        # One rank downloads while the others wait. Files share 256 locks, so that lock files do not pile up.
        with FileLock(cache / f".{file.sha256[:2]}.lock"):
            # Another rank may evict the cached copy at any time, and a kill may have cut it short.
            with contextlib.suppress(OSError, DamagedError):
                os.utime(path)
                return file.checked(path.read_bytes(), str(path))
            if (latest := _text_of(note)) not in ("", earlier):
                raise OutageError(latest.partition("\n")[2])
            try:
                content = self.fetch(file.name, file.checked)
            except OutageError as error:
                with contextlib.suppress(OSError):
                    replace_text(note, f"{time.time_ns()}\n{error}")
                raise
            try:
                note.unlink(missing_ok=True)
                with FileLock(cache / ".lock"):
                    _evict(cache, limit - file.size)
                    path.write_bytes(content)
            except OSError as error:
                path.unlink(missing_ok=True)
                self._access.say(f"warning: could not keep {file.name} in {cache}: {error.strerror}")
            return content


def _text_of(note: Path) -> str:
    with contextlib.suppress(OSError):
        return note.read_text("utf-8")
    return ""


def _evict(cache: Path, room: float) -> None:
    """Deletes cached files, except the most recently used that fit in `room` bytes."""
    cached = [(path.stat(), path) for path in cache.glob(f"*{_CACHED}")]
    for status, path in sorted(cached, key=lambda entry: -entry[0].st_mtime_ns):
        room -= status.st_size
        if room < 0:
            path.unlink()
