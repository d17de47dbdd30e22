"""Reads a folder written by `did prepare`, on disk or at a URL, and verifies every file."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from did_megatron.data_pipeline.files import StoredFile
from did_megatron.data_pipeline.locations import is_url
from did_megatron.data_pipeline.remote import Access, Remote
from did_megatron.data_pipeline.shards import Block, Manifest, Shard, parse_shard
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError


class Dataset:
    """A prepared folder's manifest and tokenizer, with its shards read on demand."""

    def __init__(self, location: str | Path, access: Access | None = None) -> None:
        self.location = str(location)
        self._folder = Path(location).expanduser()
        self._remote = Remote(self.location, access or Access()) if is_url(self.location) else None
        if self._remote:
            self.manifest = self._remote.fetch(Manifest.FILE, Manifest.parse)
        elif (self._folder / Manifest.FILE).is_file():
            self.manifest = Manifest.read(self._folder)
        else:
            found = "holds no prepared data" if self._folder.exists() else "does not exist"
            raise InputError(f"{location} {found}: name a folder made by `did prepare INPUT --out DIR`")
        info = self.manifest.tokenizer
        self.tokenizer = Tokenizer(info, self._read(info.file) if info.file else None)

    @property
    def fingerprint(self) -> str:
        """A hash of the shards' contents. It does not depend on where the folder is."""
        return hashlib.sha256("".join(shard.sha256 for shard in self.manifest.shards).encode()).hexdigest()

    def check_present(self) -> None:
        """Checks that a local folder has every shard at its size, so that none is found missing weeks into a run."""
        if not self._remote:
            for shard in self.manifest.shards:
                shard.present_in(self._folder)

    def read(self, shard: Shard) -> Block:
        return parse_shard(self._read(shard), shard, self.manifest, f"{self.location.rstrip('/')}/{shard.name}")

    def _read(self, file: StoredFile) -> bytes:
        return self._remote.read(file) if self._remote else file.read_from(self._folder)


def count_empty(manifest: Manifest, blocks: Iterable[Block]) -> dict[str, int]:
    """Counts the manifest's empty documents, and the empty prompts and responses in `blocks`."""
    counts = Counter({"document": manifest.lengths.get(0, 0)})
    for block in blocks:
        if (prompts := block.prompt_lengths) is not None:
            counts.update(prompt=int((prompts == 0).sum()), response=int((prompts == block.documents.lengths).sum()))
    return counts


def describe_empty(counts: Mapping[str, int]) -> str:
    words = [f"{count:,} empty {kind}{'s' * (count > 1)}" for kind, count in counts.items() if count]
    return f"; includes {', '.join(words)}" if words else ""
