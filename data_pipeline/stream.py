"""An endless, shuffled stream of examples. What stands at each position depends only on the data and the seed."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from data_pipeline.errors import InputError
from data_pipeline.sequences import Sequences, offsets_of
from data_pipeline.shards import Dataset, Shard

# Shards in memory at once. Their examples are shuffled together.
SHARDS_PER_POOL = 8


@dataclass(frozen=True)
class _Pool:
    start: int  # the stream position of its first example
    shards: list[Sequences]
    order: np.ndarray  # per example: which of `shards`, and which example in it


class Stream:
    """Each epoch yields every example once. An example is BOS and then at most `seq_len - 1` tokens.

    Fixed mode ends each document with the separator and cuts each shard into full windows.
    Variable mode keeps documents apart, and splits those that are too long.
    """

    def __init__(self, dataset: Dataset, mode: Literal["fixed", "variable"], seq_len: int, seed: int) -> None:
        self.dataset = dataset
        self._mode, self._room, self._seed = mode, seq_len - 1, seed
        self._counts = np.array([self._count(shard) for shard in dataset.manifest.shards], dtype=np.int64)
        self.epoch_size = int(self._counts.sum())
        self._pool = _Pool(0, [], np.empty((0, 2), np.int64))
        self._loaded: dict[int, Sequences] = {}
        if self.epoch_size == 0:
            raise InputError(
                f"{dataset.folder} has {dataset.manifest.tokens:,} tokens, too few for one window of "
                f"data.seq_len={seq_len}: lower it, or use data.mode=variable"
            )

    def __str__(self) -> str:
        manifest = self.dataset.manifest
        if self._mode == "fixed":
            unused = manifest.tokens + manifest.documents - self.epoch_size * self._room
            detail = f"{unused:,} tokens at shard ends fill no window"
        else:
            detail = f"long documents are split {self.epoch_size - manifest.documents:,} times"
        return f"{self.dataset.folder}: {manifest.tokens:,} tokens, {self.epoch_size:,} examples an epoch ({detail})"

    @property
    def mean_length(self) -> float:
        """Of an example, with its BOS."""
        return 1 + (self._room if self._mode == "fixed" else self.dataset.manifest.tokens / self.epoch_size)

    def take(self, position: int, count: int) -> Sequences:
        """The `count` examples from `position` on. Seeking reads only the shards that hold them."""
        return self._with_bos(list(itertools.islice(self._bodies(position), count)))

    def take_tokens(self, position: int, tokens: int) -> Sequences:
        """As many examples from `position` on as come nearest to `tokens`, and at least one."""
        bodies: list[np.ndarray] = []
        for body in self._bodies(position):
            if bodies and 2 * tokens < len(body) + 1:
                break
            bodies.append(body)
            tokens -= len(body) + 1
        return self._with_bos(bodies)

    def _bodies(self, position: int) -> Iterator[np.ndarray]:
        while True:
            if not 0 <= position - self._pool.start < len(self._pool.order):
                self._load_pool(position)
            wanted = self._pool.order[position - self._pool.start :][:256].tolist()
            yield from (self._pool.shards[shard][example] for shard, example in wanted)
            position += len(wanted)

    def _with_bos(self, bodies: list[np.ndarray]) -> Sequences:
        joined = Sequences.of(bodies)
        tokens = np.insert(joined.tokens, joined.offsets[:-1], self.dataset.tokenizer.info.bos)
        return Sequences(tokens, offsets_of(joined.lengths + 1))

    def _load_pool(self, position: int) -> None:
        epoch, within = divmod(position, self.epoch_size)
        shuffled = np.random.default_rng([self._seed, epoch, 0]).permutation(len(self._counts))
        pools = np.array_split(shuffled, -(-len(shuffled) // SHARDS_PER_POOL))
        starts = offsets_of(np.array([self._counts[pool].sum() for pool in pools]))
        number = int(np.searchsorted(starts, within, side="right")) - 1
        members = pools[number].tolist()

        # A small dataset is one pool, which is read once and not every epoch.
        self._loaded = {index: self._loaded[index] if index in self._loaded else self._cut(index) for index in members}
        counts = self._counts[members]
        shard = np.repeat(np.arange(len(members)), counts)
        order = np.stack([shard, np.arange(len(shard)) - offsets_of(counts)[shard]], axis=1)
        order = order[np.random.default_rng([self._seed, epoch, 1 + number]).permutation(len(order))]
        self._pool = _Pool(position - within + int(starts[number]), list(self._loaded.values()), order)

    def _pieces(self, lengths: np.ndarray) -> np.ndarray:
        return np.maximum(1, -(-lengths // self._room))

    def _count(self, shard: Shard) -> int:
        if self._mode == "fixed":
            return (shard.tokens + shard.documents) // self._room
        if shard.longest_document <= self._room:
            return shard.documents
        return int(self._pieces(self.dataset.document_lengths(shard)).sum())

    def _cut(self, index: int) -> Sequences:
        documents = self.dataset.documents(self.dataset.manifest.shards[index])
        if self._mode == "fixed":
            joined = np.insert(documents.tokens, documents.offsets[1:], self.dataset.tokenizer.info.separator)
            offsets = np.arange(self._counts[index] + 1) * self._room
            return Sequences(joined[: offsets[-1]], offsets)
        pieces = self._pieces(documents.lengths)
        document = np.repeat(np.arange(len(documents)), pieces)
        starts = documents.offsets[document] + (np.arange(len(document)) - offsets_of(pieces)[document]) * self._room
        return Sequences(documents.tokens, np.append(starts, len(documents.tokens)))
