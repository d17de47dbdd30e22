"""Opens a mirrored checkpoint by its URL, through a copy in the user's cache."""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import time
from pathlib import Path

from filelock import FileLock

from did_megatron.checkpoints.mirror.store import Mirror
from did_megatron.checkpoints.store import Checkpoint, CheckpointInfo, folder_for
from did_megatron.data_pipeline.files import cache_folder, replace_text
from did_megatron.errors import InputError

_UNUSED_SECONDS = 24 * 3600  # after which a copy is deleted


class CachedCheckpoint:
    """A mirrored checkpoint with its index and tokenizer in `folder`. Its other files are fetched on demand."""

    def __init__(self, mirror: Mirror, info: CheckpointInfo) -> None:
        self.info = info
        self._mirror = mirror
        self._home = cache_folder() / "checkpoints" / hashlib.sha256(info.to_text().encode()).hexdigest()[:32]
        self.folder = folder_for(self._home, info.progress.step)
        self.folder.mkdir(parents=True, exist_ok=True)
        os.utime(self._home)
        for other in self._home.parent.iterdir():
            with contextlib.suppress(OSError):
                if other.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                    shutil.rmtree(other)
        with self._lock():
            replace_text(self.folder / CheckpointInfo.FILE, info.to_text())
        if info.tokenizer.file:
            self.fetch(info.tokenizer.file.name)

    @classmethod
    def at(cls, url: str) -> "CachedCheckpoint":
        """`url` is one checkpoint's, or a mirror's for its newest."""
        return cls(*mirrored_at(url)[0])

    def fetch(self, name: str) -> Path:
        (stored,) = (stored for stored in self.info.files if stored.name == name)
        with self._lock():  # one rank downloads while the others wait
            return self._mirror.download(self.info.progress.step, stored, self.folder)

    def whole(self) -> Checkpoint:
        """Fetches every file, and the run's records."""
        for stored in self.info.files:
            self.fetch(stored.name)
        with self._lock():
            self._mirror.download_records(self.info.progress.step, self._home)
        return Checkpoint(self.folder, self.info)

    def _lock(self) -> FileLock:
        return FileLock(self._home / ".lock")


def mirrored_at(url: str, count: int = 1) -> list[tuple[Mirror, CheckpointInfo]]:
    """The checkpoint that a URL means, and those before it, up to `count` in all."""
    one = re.fullmatch(r"(.+)/checkpoints/step-(\d{8,18})/*", url)
    mirror = Mirror(one[1] if one else url)
    steps = [step for step in reversed(mirror.steps()) if not one or step <= int(one[2])]
    found = list(itertools.islice(filter(None, map(mirror.index, steps)), count))
    if not found or (one and found[0].progress.step != int(one[2])):
        raise InputError(f"{url} is not a mirror with a whole checkpoint, or one such checkpoint")
    return [(mirror, info) for info in found]
