"""The files of a mirror. They lie as in a run's folder, and a checkpoint counts only once its index is there."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from did_megatron.checkpoints.store import CheckpointInfo, folder_for
from did_megatron.data_pipeline.files import StoredFile, flush, replace_bytes
from did_megatron.data_pipeline.locations import is_url
from did_megatron.errors import DamagedError, InputError, OutageError, first_line
from did_megatron.recipes.places import check_no_login

# A run's records. Each checkpoint has its own copy, since a store may be left with half of a file that it replaces.
RECORDS = ("metrics.jsonl", "train.log", "facts.json", "resolved-recipe.yaml")
_GROWING = RECORDS[:2]
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASSWORD|CREDENTIAL|CONNECTION_STRING")


class Mirror:
    """Reads and writes a mirror. A missing file is a `DamagedError`, and any other failure an `OutageError`."""

    def __init__(self, url: str) -> None:
        import fsspec

        check_no_login("a mirror", url)
        self.url = url.rstrip("/") if is_url(url) else str(Path(url).expanduser().absolute())
        self.last_progress = time.monotonic()  # when some bytes last got through
        self.is_sending = False  # whether a large file is under way, of which a client reports little
        try:
            self._system, root = fsspec.url_to_fs(self.url, use_listings_cache=False, skip_instance_cache=True)
        except (ImportError, ValueError) as error:
            raise InputError(f"cannot open {url}: {without_secrets(first_line(error))}") from None
        except Exception as error:  # some clients connect at once
            raise OutageError(f"{url}: {without_secrets(first_line(error))}") from None
        self._root = root.rstrip("/")

    def names(self, folder: str = "") -> list[str]:
        with contextlib.suppress(DamagedError), self._reaching(folder) as path:
            found = (name.rstrip("/") for name in self._system.ls(path, detail=False))
            return [name.rpartition("/")[2] for name in found if name != path]
        return []

    def steps(self) -> list[int]:
        """The steps that have a folder, whole or not, oldest first."""
        return sorted(int(name[5:]) for name in self.names("checkpoints") if re.fullmatch(r"step-\d{8,}", name))

    def index(self, step: int) -> CheckpointInfo | None:
        """A checkpoint's index, or None if its upload has not finished."""
        with contextlib.suppress(DamagedError):
            name = f"{name_of(step)}/{CheckpointInfo.FILE}"
            return CheckpointInfo.parse(self.read(name), f"{self.url}/{name}")
        return None

    def indexes(self) -> Iterator[CheckpointInfo]:
        """The finished uploads, newest first."""
        return filter(None, map(self.index, reversed(self.steps())))

    def read(self, name: str) -> bytes:
        with self._reaching(name) as path:
            return self._system.cat_file(path)

    def write(self, name: str, content: bytes, is_new: bool = False) -> None:
        """With `is_new`, it fails if the file is there."""
        with self._writing(name) as path:
            self._system.pipe_file(path, content, mode="create" if is_new else "overwrite")

    def upload(self, source: Path, name: str) -> None:
        with self._writing(name) as path:
            self.is_sending = True
            try:
                self._system.put_file(str(source), path, callback=self._progress())
            finally:
                self.is_sending = False
            if (size := self._system.size(path)) != source.stat().st_size:
                raise OSError(f"it has {size:,} bytes after an upload of {source.stat().st_size:,}")

    def download(self, step: int, stored: StoredFile, folder: Path) -> Path:
        """Fetches a checkpoint's file, unless the folder has it already. Its checksum is verified either way."""
        with contextlib.suppress(DamagedError):
            return stored.intact_in(folder)
        name = f"{name_of(step)}/{stored.name}"
        with self._reaching(name) as path:
            self._system.get_file(path, str(folder / stored.name), callback=self._progress())
        try:
            return stored.intact_in(folder)
        except DamagedError:
            raise DamagedError(f"{self.url}/{name} is damaged: it is not what its index describes") from None

    def download_records(self, step: int, run_dir: Path) -> None:
        """Fetches the records that go with a checkpoint. Of a file that only grows, the longest copy is kept."""
        for name in RECORDS:
            copies = []
            for place in (f"{name_of(step)}/{name}", name):
                with contextlib.suppress(DamagedError):
                    copies.append(self.read(place))
            if name in _GROWING and (run_dir / name).exists():
                copies.append((run_dir / name).read_bytes())
            if copies:
                replace_bytes(run_dir / name, max(copies, key=len) if name in _GROWING else copies[0])

    def remove(self, step: int) -> None:
        """The index goes first, so that no reader trusts what is left."""
        with contextlib.suppress(DamagedError), self._reaching(f"{name_of(step)}/{CheckpointInfo.FILE}") as path:
            self._system.rm_file(path)
        for name in self.names(name_of(step)):
            with self._reaching(f"{name_of(step)}/{name}") as path:
                self._system.rm_file(path)
        if self._has_folders:
            with contextlib.suppress(DamagedError), self._reaching(name_of(step)) as path:
                self._system.rmdir(path)

    @property
    def _has_folders(self) -> bool:
        """An object store has none, and making one there would make a bucket."""
        return self._root.startswith("/")

    @contextlib.contextmanager
    def _reaching(self, name: str) -> Iterator[str]:
        """Yields a file's path in the store, and turns the client's errors into ours."""
        place = f"{self.url}/{name}".rstrip("/")
        try:
            yield f"{self._root}/{name}".rstrip("/")
        except FileNotFoundError as error:
            raise DamagedError(f"{place} is missing: {without_secrets(first_line(error))}") from None
        except Exception as error:  # each store's client has errors of its own
            raise OutageError(f"{place}: {without_secrets(first_line(error))}") from None
        self.last_progress = time.monotonic()

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[str]:
        with self._reaching(name) as path:
            if self._has_folders:
                self._system.makedirs(path.rpartition("/")[0], exist_ok=True)
            yield path
            if getattr(self._system, "local_file", False):  # or a power cut could leave an index without its files
                flush(Path(path))

    def _progress(self) -> Any:
        from fsspec.callbacks import Callback

        return Callback(hooks={"note": lambda *_, **__: setattr(self, "last_progress", time.monotonic())})


def name_of(step: int) -> str:
    """A checkpoint's folder, from the top of a mirror."""
    return str(folder_for(Path(), step))


def without_secrets(text: str) -> str:
    """A client's message may quote a key, or a URL with a login or a signature."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= 6:
            text = text.replace(value, f"${name}")
    return re.sub(r"(?<=://)[^\s/]*@|\?[^\s\"']+", "", text)
