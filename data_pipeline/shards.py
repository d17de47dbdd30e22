"""The prepared-data format: WebDataset tar shards and their manifest. docs/formats.md describes it."""

import hashlib
import io
import tarfile
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from data_pipeline.errors import InputError
from data_pipeline.files import Index, StoredFile
from data_pipeline.sequences import Sequences, offsets_of
from data_pipeline.tokenizer import Tokenizer, TokenizerInfo


class Shard(BaseModel):
    file: StoredFile
    documents: int
    tokens: int
    longest_document: int


class Manifest(Index):
    FILE = "manifest.json"
    FORMAT = "did-megatron shards"
    VERSION = 1

    tokenizer: TokenizerInfo
    documents: int
    tokens: int
    text_bytes: int
    shards: list[Shard]

    def __str__(self) -> str:
        return (
            f"documents {self.documents:,}, tokens {self.tokens:,}, shards {len(self.shards):,}, "
            f"tokenizer {self.tokenizer.name} with {self.tokenizer.vocab_size:,} ids"
        )


def write_shard(path: Path, blocks: list[Sequences]) -> Shard:
    """Each block of documents is one WebDataset sample. A sample a document would be mostly tar headers."""
    from webdataset import TarWriter

    with path.open("wb") as file, TarWriter(file, mtime=0) as writer:
        for number, block in enumerate(blocks):
            key = f"{path.stem}-{number:04d}"
            writer.write({"__key__": key, "tokens.npy": block.tokens, "lengths.npy": block.lengths.astype("<u4")})
    return Shard(
        file=StoredFile.of(path),
        documents=sum(map(len, blocks)),
        tokens=sum(len(block.tokens) for block in blocks),
        longest_document=max(int(block.lengths.max()) for block in blocks),
    )


class Dataset:
    """A folder written by `did prepare`."""

    def __init__(self, folder: Path) -> None:
        if not (folder / Manifest.FILE).is_file():
            found = "holds no prepared data" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {found}: name a folder made by `did prepare INPUT --out DIR`")
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self.tokenizer = Tokenizer.stored_in(folder, self.manifest.tokenizer)
        for shard in self.manifest.shards:
            shard.file.present_in(folder)

    @property
    def fingerprint(self) -> str:
        """The same for the same tokens in the same shards, wherever the folder is."""
        return hashlib.sha256("".join(shard.file.sha256 for shard in self.manifest.shards).encode()).hexdigest()

    def documents(self, shard: Shard) -> Sequences:
        tokens = _read_column(shard.file.intact_in(self.folder), "tokens")
        return Sequences(tokens, offsets_of(self.document_lengths(shard)))

    def document_lengths(self, shard: Shard) -> np.ndarray:
        return _read_column(shard.file.present_in(self.folder), "lengths").astype(np.int64)


def _read_column(path: Path, column: str) -> np.ndarray:
    # tarfile seeks past the other column, where webdataset would stream through it.
    try:
        with tarfile.open(path, "r:") as archive:
            files: list[Any] = [archive.extractfile(item) for item in archive if item.name.endswith(f".{column}.npy")]
            return np.concatenate([np.load(io.BytesIO(file.read()), allow_pickle=False) for file in files])
    except (tarfile.TarError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
