"""Turns one part of the input into shards. A part can be interrupted anywhere, and resumes from its last shard."""

import dataclasses
import hashlib
import json
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from did_megatron.data_pipeline.contents import CONTENTS, Content, Encoded, TextContent
from did_megatron.data_pipeline.documents import Document, Documents
from did_megatron.data_pipeline.files import flush, replace_text
from did_megatron.data_pipeline.readers import ReadOptions
from did_megatron.data_pipeline.shards import LONGEST_COUNTED, Manifest, Shard, write_shard
from did_megatron.data_pipeline.sources import Source
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError

# Each split is named by its folder in the output.
TRAIN = ""
VALID = "valid"
_BLOCKS_PER_SHARD = 32  # with one token for each character; other tokenizers give more blocks
_SHARD_TOKENS = range(64, 2**26 + 1)


@dataclass(frozen=True)
class Settings:
    """How `did prepare` reads, splits and shards its input."""

    read: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    valid_fraction: float = 0.0
    shard_tokens: int = 2**24
    skips_bad_records: bool = False
    content: Content = "text"
    allows_unknown: bool = False

    @property
    def has_prompts(self) -> bool:
        return self.content in ("chat", "labelled ids") or len(self.read.fields) > 1

    def __post_init__(self) -> None:
        if not 0 <= self.valid_fraction < 1:
            raise InputError(f"--valid-fraction {self.valid_fraction:g} must be at least 0, and below 1")
        if self.shard_tokens not in _SHARD_TOKENS:
            raise InputError(f"--shard-tokens must be from {_SHARD_TOKENS[0]} to {_SHARD_TOKENS[-1]:,}")


class Written(BaseModel):
    """A split's finished shards, and the counts that its manifest needs."""

    shards: list[Shard] = []
    counts: Counter[str] = Counter()  # as in `Encoded`
    lengths: Counter[int] = Counter()


class PartRecord(BaseModel):
    """A part's saved progress."""

    key: str  # a hash of everything that decides the part's shards
    finished: bool = False
    skipped: int = 0
    first_skips: list[str] = []
    splits: dict[str, Written] = {TRAIN: Written(), VALID: Written()}

    def add(self, other: "PartRecord") -> None:
        self.skipped += other.skipped
        self.first_skips += other.first_skips
        for split, written in other.splits.items():
            self.splits[split].shards += written.shards
            self.splits[split].counts.update(written.counts)
            self.splits[split].lengths.update(written.lengths)


@dataclass(frozen=True)
class Part:
    """The work of one process: a run of consecutive input files, or one share of a huge file."""

    number: int
    sources: list[Source]
    settings: Settings
    tokenizer: Tokenizer
    work: Path

    @property
    def size(self) -> int:
        return sum(source.size_to_read for source in self.sources)

    def record(self) -> PartRecord:
        """The progress of earlier attempts, if they read the same files in the same way and their shards remain."""
        # Skipping changes nothing before the first bad record, so turning it on keeps the finished shards.
        settings = dataclasses.replace(self.settings, skips_bad_records=False, allows_unknown=False)
        sources = [dataclasses.replace(source, name="") for source in self.sources]
        key = hashlib.sha256(repr((Manifest.VERSION, settings, self.tokenizer.info, sources)).encode()).hexdigest()
        try:
            record = PartRecord.model_validate(json.loads(self._record_file.read_bytes()))
            for split, written in record.splits.items():
                for shard in written.shards:
                    shard.present_in(self.work / "data" / split)
        except (FileNotFoundError, ValueError):
            return PartRecord(key=key)
        usable = record.key == key and (self.settings.skips_bad_records or not record.skipped)
        return record if usable else PartRecord(key=key)

    def run(self, threads: int) -> Iterator[tuple[int, int]]:
        """Writes the remaining shards. Yields the bytes read and the tokens made so far, after each block."""
        record = self.record()
        tokens = sum(shard.tokens for written in record.splits.values() for shard in written.shards)
        if not record.finished:
            self._save(record)  # before any shard of a different attempt is overwritten
            content = CONTENTS[self.settings.content](self.settings.read, self.tokenizer)
            documents = Documents(self.sources, self.settings.read, self.settings.skips_bad_records, content.documents)
            unwritten: dict[str, list[Encoded]] = {}
            for split, encoded in _encode_in_order(self._batches(documents, content, record), content, threads):
                unwritten.setdefault(split, []).append(encoded)
                blocks = (block.documents for block, _ in unwritten[split])
                if sum(len(block.tokens) + len(block) for block in blocks) >= self.settings.shard_tokens:
                    self._write(split, unwritten.pop(split), record.splits[split])
                    record.skipped = documents.skipped
                    self._save(record)
                tokens += len(encoded.block.documents.tokens)
                yield documents.bytes_read, tokens
            for split, rest in unwritten.items():
                self._write(split, rest, record.splits[split])
            record.skipped = documents.skipped
            record.first_skips = documents.first_skips
            record.finished = True
            self._save(record)
        yield self.size, tokens

    @property
    def _record_file(self) -> Path:
        return self.work / "parts" / f"{self.number}.json"

    def _save(self, record: PartRecord) -> None:
        self._record_file.parent.mkdir(exist_ok=True)
        replace_text(self._record_file, json.dumps(record.model_dump()))  # pydantic's JSON refuses odd file names

    def _batches(
        self, documents: Documents, content: TextContent, record: PartRecord
    ) -> Iterator[tuple[str, list[Document]]]:
        """Yields each unwritten batch with its split. Shards end where batches do, so a resume gets the same ones."""
        done = {split: written.lengths.total() for split, written in record.splits.items()}
        batches: dict[str, list[Document]] = {TRAIN: [], VALID: []}
        sizes = Counter[str]()
        fraction = self.settings.valid_fraction
        for of_record in documents.by_record():
            split = VALID if fraction and _uniform_hash(content.split_key(of_record)) < fraction else TRAIN
            for document in of_record:
                if done[split]:
                    done[split] -= 1
                    continue
                batches[split].append(document)
                sizes[split] += sum(map(len, document)) + 16  # so that short documents do not pile up in memory
                if sizes[split] * _BLOCKS_PER_SHARD >= self.settings.shard_tokens:
                    yield split, batches[split]
                    batches[split] = []
                    sizes[split] = 0
        yield from ((split, batch) for split, batch in batches.items() if batch)

    def _write(self, split: str, batches: list[Encoded], written: Written) -> None:
        folder = self.work / "data" / split
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"shard-{self.number:05d}-{len(written.shards):05d}.tar"
        written.shards.append(write_shard(path, [block for block, _ in batches]))
        flush(folder)
        for block, counts in batches:
            written.counts.update(counts)
            written.lengths.update(np.minimum(block.documents.lengths, LONGEST_COUNTED).tolist())


def _encode_in_order(
    batches: Iterator[tuple[str, list[Document]]], content: TextContent, threads: int
) -> Iterator[tuple[str, Encoded]]:
    pending: deque[tuple[str, Future[Encoded]]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for split, batch in batches:
            pending.append((split, pool.submit(content.encode, batch)))
            if len(pending) > 2 * threads:
                oldest_split, future = pending.popleft()
                yield oldest_split, future.result()
        yield from ((split, future.result()) for split, future in pending)


def _uniform_hash(text: bytes) -> float:
    """A number from 0 to 1 that depends only on the text, so that copies of a text fall in the same split."""
    return int.from_bytes(hashlib.sha256(text).digest()[:8]) / 2**64
