"""Cuts documents into examples. An example is BOS and then at most `seq_len - 1` tokens."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.sequences import Body, offsets_of
from did_megatron.data_pipeline.shards import Block, Shard, pieces_of
from did_megatron.errors import InputError

# Short shards are grouped until they have this many tokens. A window may span the shards of a group.
GROUP_TOKENS = 2**24
# The manifest counts splits only at powers of two. Other lengths read the shards, up to this many tokens.
MAX_RECOUNTED_TOKENS = 2**34


@dataclass(frozen=True)
class Cutting:
    """The settings by which documents are cut into examples."""

    mode: Literal["fixed", "variable"]
    seq_len: int
    long_documents: Literal["split", "truncate"] = "split"
    part_windows: bool = False  # whether fixed mode keeps the short window at a group's end

    @property
    def room(self) -> int:
        return self.seq_len - 1

    def windows_in(self, tokens: int) -> int:
        return -(-tokens // self.room) if self.part_windows else tokens // self.room


@dataclass(frozen=True)
class Group:
    """The examples cut from one or more consecutive shards, without their BOS."""

    tokens: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    prompt_lengths: np.ndarray | None = None
    padding: np.ndarray | None = None  # a full row of separators, if every example is padded to one length

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> Body:
        tokens = self.tokens[self.starts[index] : self.ends[index]]
        if self.padding is not None:
            tokens = np.concatenate([tokens, self.padding[len(tokens) :]])
        return Body(tokens, 0 if self.prompt_lengths is None else int(self.prompt_lengths[index]))


def cut(block: Block, cutting: Cutting, separator: int) -> Group:
    room = cutting.room
    tokens = block.documents.tokens
    starts = block.documents.offsets[:-1]
    ends = block.documents.offsets[1:]
    if block.prompt_lengths is not None:
        padding = np.full(room, separator, tokens.dtype) if cutting.mode == "fixed" else None
        kept = _keeps_a_response(block, room)
        return Group(tokens, starts[kept], np.minimum(ends, starts + room)[kept], block.prompt_lengths[kept], padding)
    if cutting.mode == "fixed":
        tokens = np.insert(tokens, ends, separator)
        starts = np.arange(cutting.windows_in(len(tokens))) * room
        return Group(tokens, starts, np.minimum(len(tokens), starts + room))
    if cutting.long_documents == "split":
        pieces = pieces_of(block.documents.lengths, cutting.seq_len)
        document = np.repeat(np.arange(len(pieces)), pieces)
        starts = starts[document] + (np.arange(len(document)) - offsets_of(pieces)[document]) * room
        ends = ends[document]
    return Group(tokens, starts, np.minimum(ends, starts + room))


def _keeps_a_response(pairs: Block, room: int) -> np.ndarray:
    return (pairs.documents.lengths <= room) | (np.asarray(pairs.prompt_lengths) < room)


class Examples:
    """A dataset's examples, in groups that are counted from the manifest and read on demand."""

    def __init__(self, dataset: Dataset, cutting: Cutting) -> None:
        self.dataset = dataset
        self._cutting = cutting
        self._has_prompts = dataset.manifest.has_prompts
        self._refuse_unsplittable()
        self._groups: list[list[Shard]] = []
        room = 0
        for shard in dataset.manifest.shards:
            if room <= 0:
                self._groups.append([])
                room = GROUP_TOKENS
            self._groups[-1].append(shard)
            room -= shard.tokens + shard.documents
        self.counts = np.array([self._count(group) for group in self._groups], dtype=np.int64)
        self.size = int(self.counts.sum())
        if self.size == 0 and self._has_prompts:
            raise InputError(
                f"no response is left in {dataset.location}: every prompt fills data.seq_len={cutting.seq_len}"
            )
        if self.size == 0:
            raise InputError(
                f"{dataset.location} has {dataset.manifest.tokens:,} tokens, too few for one window of "
                f"data.seq_len={cutting.seq_len}: lower it, or use data.mode=variable"
            )

    @property
    def tokens(self) -> int:
        """The number of tokens in all examples, without their BOS."""
        manifest = self.dataset.manifest
        room = self._cutting.room
        if self._cutting.mode == "fixed":
            whole = self._cutting.part_windows and not self._has_prompts
            return manifest.tokens + manifest.documents if whole else self.size * room
        if self._cutting.long_documents == "split":
            return manifest.tokens
        return self._tokens_after_truncating

    @property
    def cut_share(self) -> float:
        """The share of the dataset's tokens that no example has."""
        manifest = self.dataset.manifest
        if self._joins_documents:
            return 1 - self.tokens / (manifest.tokens + manifest.documents)
        return (manifest.tokens - self._tokens_after_truncating) / max(1, manifest.tokens) if self._truncates else 0.0

    @property
    def split_share(self) -> float:
        """The share that is in documents too long for one example, which are divided among several."""
        manifest = self.dataset.manifest
        short = sum(length * count for length, count in manifest.lengths.items() if length <= self._cutting.room)
        return 0.0 if self._truncates else (manifest.tokens - short) / max(1, manifest.tokens)

    @property
    def _joins_documents(self) -> bool:
        return self._cutting.mode == "fixed" and not self._has_prompts

    @property
    def _truncates(self) -> bool:
        return self._cutting.long_documents == "truncate" and not self._joins_documents

    @property
    def _tokens_after_truncating(self) -> int:
        manifest = self.dataset.manifest
        room = self._cutting.room
        left_out = manifest.documents - self.size
        return sum(min(length, room) * count for length, count in manifest.lengths.items()) - left_out * room

    def __str__(self) -> str:
        manifest = self.dataset.manifest
        long = sum(count for length, count in manifest.lengths.items() if length > self._cutting.room)
        if self._has_prompts:
            left_out = manifest.documents - self.size
            detail = f"prompts and responses, of which {long - left_out:,} are truncated"
            detail += f"; {left_out:,} more are left out, as no response is left after their prompt" * bool(left_out)
        elif self._cutting.mode == "fixed":
            detail = f"{manifest.tokens + manifest.documents - self.tokens:,} tokens fill no window"
        elif self._cutting.long_documents == "split":
            detail = f"{long:,} long documents are split into {self.size - manifest.documents + long:,}"
        else:
            detail = f"{long:,} long documents are truncated, and lose {manifest.tokens - self.tokens:,} tokens"
        return f"{self.dataset.location}: {manifest.tokens:,} tokens, {self.size:,} examples an epoch ({detail})"

    def read(self, index: int) -> Group:
        blocks = [self.dataset.read(shard) for shard in self._groups[index]]
        return cut(Block.joined(blocks), self._cutting, self.dataset.tokenizer.info.separator)

    def _count(self, group: list[Shard]) -> int:
        if self._joins_documents:
            return self._cutting.windows_in(sum(shard.tokens + shard.documents for shard in group))
        return sum(map(self._count_in_shard, group))

    def _count_in_shard(self, shard: Shard) -> int:
        room = self._cutting.room
        if shard.longest_document > room and self._has_prompts:
            return int(_keeps_a_response(self.dataset.read(shard), room).sum())
        if shard.longest_document <= room or self._cutting.long_documents == "truncate":
            return shard.documents
        if self._cutting.seq_len.bit_count() == 1:
            return shard.documents + shard.splits[room.bit_length() - 1]
        return int(pieces_of(self.dataset.read(shard).documents.lengths, self._cutting.seq_len).sum())

    def _refuse_unsplittable(self) -> None:
        cutting = self._cutting
        long = [shard for shard in self.dataset.manifest.shards if shard.longest_document > cutting.room]
        if not long or cutting.long_documents != "split":
            return
        if self._has_prompts:  # a pair's first half would teach a false ending, and its second would have no prompt
            needed = 1 + max(shard.longest_document for shard in long)
            raise InputError(
                f"a prompt and response in {self.dataset.location} need data.seq_len={needed}, and it is "
                f"{cutting.seq_len}. To cut off such responses, train with data.long_documents=truncate"
            )
        needs_recount = cutting.mode == "variable" and cutting.seq_len.bit_count() > 1
        if needs_recount and sum(shard.tokens for shard in long) > MAX_RECOUNTED_TOKENS:
            raise InputError(
                f"to split documents at data.seq_len={cutting.seq_len}, every start would read all of "
                f"{self.dataset.location}, which is over the limit of {MAX_RECOUNTED_TOKENS:,} tokens for that: "
                "choose a power of two, or data.long_documents=truncate"
            )
