"""The prepared-data format: WebDataset tar shards and their manifest. docs/data.md describes it."""

import io
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from did_megatron.data_pipeline.files import Index, StoredFile, flush, naming
from did_megatron.data_pipeline.sequences import Sequences, offsets_of
from did_megatron.data_pipeline.tokenizer import TokenizerInfo
from did_megatron.errors import DamagedError

# The manifest counts lengths exactly up to this one, which no `data.seq_len` exceeds.
LONGEST_COUNTED = 2**15


class Shard(StoredFile):
    """A shard's entry in the manifest: its file, and the counts of what it holds."""

    documents: PositiveInt
    tokens: NonNegativeInt
    longest_document: NonNegativeInt
    splits: list[NonNegativeInt]  # the examples that splitting adds at a seq_len of 2, 4, 8, ..., until none


class Manifest(Index):
    """The index of a prepared folder: its tokenizer, totals, length histogram and shards."""

    FILE = "manifest.json"
    FORMAT = "did-megatron shards"
    VERSION = 1

    tokenizer: TokenizerInfo
    has_prompts: bool
    is_chat: bool = Field(default=False, exclude_if=lambda is_chat: not is_chat)
    documents: PositiveInt
    tokens: NonNegativeInt
    text_bytes: NonNegativeInt
    skipped_records: NonNegativeInt
    unknown_tokens: NonNegativeInt = Field(default=0, exclude_if=lambda count: not count)
    lengths: dict[int, int]  # documents by length; longer ones count as LONGEST_COUNTED
    shards: list[Shard]

    def __str__(self) -> str:
        return (
            f"documents {self.documents:,}, tokens {self.tokens:,}, shards {len(self.shards):,}, "
            f"tokenizer {self.tokenizer.name} with {self.tokenizer.vocab_size:,} ids"
        )


@dataclass(frozen=True)
class Block:
    """Whole documents, stored as one WebDataset sample. A sample for each document would be mostly tar headers."""

    documents: Sequences
    prompt_lengths: np.ndarray | None

    @classmethod
    def joined(cls, blocks: "list[Block]") -> "Block":
        if len(blocks) == 1:
            return blocks[0]
        tokens = np.concatenate([block.documents.tokens for block in blocks])
        offsets = offsets_of(np.concatenate([block.documents.lengths for block in blocks]))
        prompts = [block.prompt_lengths for block in blocks if block.prompt_lengths is not None]
        return cls(Sequences(tokens, offsets), np.concatenate(prompts) if prompts else None)


def pieces_of(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """How many examples each document is split into."""
    return np.maximum(1, -(-lengths // (seq_len - 1)))


def write_shard(path: Path, blocks: list[Block]) -> Shard:
    from webdataset import TarWriter  # here, since it imports torch

    with naming(path), path.open("wb") as file, TarWriter(file, mtime=0) as writer:
        for number, block in enumerate(blocks):
            sample = {"tokens.npy": block.documents.tokens, "lengths.npy": block.documents.lengths.astype("<u4")}
            if block.prompt_lengths is not None:
                sample["prompt_lengths.npy"] = block.prompt_lengths.astype("<u4")
            writer.write({"__key__": f"{path.stem}-{number:04d}", **sample})
    flush(path)
    lengths = np.concatenate([block.documents.lengths for block in blocks])
    splits = (int((pieces_of(lengths, 2**power) - 1).sum()) for power in range(1, LONGEST_COUNTED.bit_length()))
    return Shard(
        **StoredFile.of(path).model_dump(),
        documents=len(lengths),
        tokens=int(lengths.sum()),
        longest_document=int(lengths.max()),
        splits=list(filter(None, splits)),
    )


def parse_shard(content: bytes, shard: Shard, manifest: Manifest, path: str) -> Block:
    """Parses a shard's bytes into one block, and checks it against the manifest."""
    try:
        with tarfile.open(fileobj=io.BytesIO(content), mode="r:") as archive:

            def column(name: str) -> np.ndarray:
                files: list[Any] = [archive.extractfile(item) for item in archive if item.name.endswith(f".{name}.npy")]
                return np.concatenate([np.load(io.BytesIO(file.read()), allow_pickle=False) for file in files])

            tokens = column("tokens")
            offsets = offsets_of(column("lengths"))
            prompt_lengths = column("prompt_lengths") if manifest.has_prompts else None
    except (tarfile.TarError, ValueError) as error:
        raise DamagedError(f"{path} is damaged: {error}") from None
    counts_agree = len(offsets) - 1 == shard.documents and len(tokens) == offsets[-1] == shard.tokens
    if not counts_agree or tokens.dtype.kind != "u" or tokens.max(initial=0) >= manifest.tokenizer.vocab_size:
        raise DamagedError(f"{path} does not hold the documents and ids that its manifest describes")
    return Block(Sequences(tokens, offsets), prompt_lengths)
