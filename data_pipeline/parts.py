"""Turns input files into shards, one part to a process. A part can stop anywhere, and resume."""

import dataclasses
import hashlib
import itertools
import json
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from did_megatron.data_pipeline.contents import CONTENTS, Content, TextContent
from did_megatron.data_pipeline.documents import Document, Documents, Skip
from did_megatron.data_pipeline.files import flush, replace_text
from did_megatron.data_pipeline.readers import ReadOptions
from did_megatron.data_pipeline.shards import LONGEST_COUNTED, Block, Manifest, Shard, write_shard
from did_megatron.data_pipeline.sources import Source
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError

TRAIN, VALID = "", "valid"  # each split's folder in the output
_BLOCKS_PER_SHARD = 32  # of bytes; a tokenizer that joins characters makes more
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
    """A split's finished shards."""

    shards: list[Shard] = Field(default_factory=list)
    counts: Counter[str] = Field(default_factory=Counter)  # those of `TextContent.encode`
    lengths: Counter[int] = Field(default_factory=Counter)

    def add(self, other: "Written") -> None:
        self.shards += other.shards
        self.counts.update(other.counts)
        self.lengths.update(other.lengths)


class PartRecord(BaseModel):
    """A part's saved progress, from which it resumes."""

    key: str
    finished: bool = False
    skipped: int = 0
    first_skips: list[Skip] = Field(default_factory=list)
    lines: int = 0  # in a finished range of lines
    splits: dict[str, Written] = Field(default_factory=lambda: {TRAIN: Written(), VALID: Written()})


class _Encoded(NamedTuple):
    split: str
    block: Block
    counts: Counter[str]


@dataclass(frozen=True)
class Part:
    """A run of consecutive input files, or one share of a huge file, that one process turns into shards."""

    number: int
    sources: list[Source]
    settings: Settings
    tokenizer: Tokenizer
    work: Path

    @property
    def size(self) -> int:
        return sum(source.size_to_read for source in self.sources)

    def record(self) -> PartRecord:
        """What earlier attempts have done, if they read the same files in the same way and their shards are there."""
        # Skipping changes nothing before the first bad record, so turning it on keeps the work done.
        settings = dataclasses.replace(self.settings, skips_bad_records=False, allows_unknown=False)
        sources = [dataclasses.replace(source, name="") for source in self.sources]
        key = hashlib.sha256(repr((Manifest.VERSION, settings, self.tokenizer.info, sources)).encode()).hexdigest()
        try:
            record = PartRecord.model_validate(json.loads(self._record_file.read_bytes()))
            for split, written in record.splits.items():
                for shard in written.shards:
                    shard.present_in(self.work / "data" / split)
        except (FileNotFoundError, ValidationError, ValueError):
            return PartRecord(key=key)
        usable = record.key == key and (self.settings.skips_bad_records or not record.skipped)
        return record if usable else PartRecord(key=key)

    def run(self, threads: int, report: Callable[[int, int], None]) -> None:
        """Writes the part's remaining shards, and tells `report` the bytes read and the tokens made so far."""
        record = self.record()
        tokens = sum(shard.tokens for written in record.splits.values() for shard in written.shards)
        if not record.finished:
            self._save(record)  # before any shard of another attempt is overwritten

            def report_progress() -> None:
                report(documents.bytes_read, tokens)

            read, skips = self.settings.read, self.settings.skips_bad_records
            content = CONTENTS[self.settings.content](read, self.tokenizer)
            documents = Documents(self.sources, read, skips, report_progress, content.documents)
            held: dict[str, list[_Encoded]] = {TRAIN: [], VALID: []}
            weights = Counter[str]()

            def write(split: str) -> None:
                record.splits[split].add(self._write(split, len(record.splits[split].shards), held[split]))
                record.skipped = documents.skipped
                self._save(record)
                held[split], weights[split] = [], 0

            for encoded in _encode_in_order(self._batches(documents, content, record), content, threads):
                held[encoded.split].append(encoded)
                weights[encoded.split] += len(encoded.block.documents.tokens) + len(encoded.block.documents)
                if weights[encoded.split] >= self.settings.shard_tokens:
                    write(encoded.split)
                tokens += len(encoded.block.documents.tokens)
                report_progress()
            for split in [split for split in held if held[split]]:
                write(split)
            record.finished, record.skipped, record.first_skips = True, documents.skipped, documents.first_skips
            record.lines = documents.lines_read
            self._save(record)
        report(self.size, tokens)

    @property
    def _record_file(self) -> Path:
        return self.work / "parts" / f"{self.number}.json"

    def _save(self, record: PartRecord) -> None:
        self._record_file.parent.mkdir(exist_ok=True)
        replace_text(self._record_file, json.dumps(record.model_dump()))  # which can spell any file's name

    def _batches(
        self, documents: Documents, content: TextContent, record: PartRecord
    ) -> Iterator[tuple[str, list[Document]]]:
        """Yields batches of the documents that no finished shard holds, each with its split.

        A shard ends where a batch does, so a resumed part gets the same batches.
        """
        done = {split: sum(shard.documents for shard in written.shards) for split, written in record.splits.items()}
        batches: dict[str, list[Document]] = {TRAIN: [], VALID: []}
        weights, fraction = Counter[str](), self.settings.valid_fraction

        def with_split(own: list[Document]) -> Iterator[tuple[str, Document]]:
            is_held_out = fraction and _stable_draw(content.identity(own)) < fraction
            return ((VALID if is_held_out else TRAIN, document) for document in own)

        for split, document in itertools.chain.from_iterable(map(with_split, documents.by_record())):
            if done[split]:
                done[split] -= 1
                continue
            batches[split].append(document)
            weights[split] += sum(map(len, document)) + 16  # so that short documents do not pile up in memory
            if weights[split] * _BLOCKS_PER_SHARD >= self.settings.shard_tokens:
                yield split, batches[split]
                batches[split], weights[split] = [], 0
        yield from ((split, batch) for split, batch in batches.items() if batch)

    def _write(self, split: str, number: int, held: list[_Encoded]) -> Written:
        folder, blocks = self.work / "data" / split, [encoded.block for encoded in held]
        folder.mkdir(parents=True, exist_ok=True)
        shard = write_shard(folder / f"shard-{self.number:05d}-{number:05d}.tar", blocks)
        flush(folder)
        lengths = np.concatenate([block.documents.lengths for block in blocks]).clip(max=LONGEST_COUNTED)
        values, counts = np.unique(lengths, return_counts=True)
        histogram = Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))
        return Written(shards=[shard], counts=sum((one.counts for one in held), Counter()), lengths=histogram)


def _encode_in_order(
    batches: Iterator[tuple[str, list[Document]]], content: TextContent, threads: int
) -> Iterator[_Encoded]:
    def encode(split: str, batch: list[Document]) -> _Encoded:
        return _Encoded(split, *content.encode(batch))

    pending: deque[Future[_Encoded]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for split, batch in batches:
            pending.append(pool.submit(encode, split, batch))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _stable_draw(text: bytes) -> float:
    """Hashes a text to a number from 0 to 1, so that its copies fall in the same split, whichever files hold them."""
    return int.from_bytes(hashlib.sha256(text).digest()[:8]) / 2**64
