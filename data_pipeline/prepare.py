"""`did prepare`: users' files to a folder of shards."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from data_pipeline.errors import InputError
from data_pipeline.files import atomic_folder
from data_pipeline.readers import ReadOptions, check_inputs, read_documents
from data_pipeline.sequences import Sequences
from data_pipeline.shards import Manifest, write_shard
from data_pipeline.tokenizer import Tokenizer

BLOCK_CHARACTERS = 2**21
SHARD_TOKENS = 2**24

Item = TypeVar("Item")


def prepare(inputs: list[Path], out: Path, tokenizer_name: str, options: ReadOptions) -> Manifest:
    check_inputs(inputs, options)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists and is not an empty folder: remove it or choose another --out")
    tokenizer = Tokenizer.named(tokenizer_name)
    dtype = "<u2" if tokenizer.info.vocab_size <= 2**16 else "<u4"
    text_bytes = 0

    def tokenize(texts: list[str]) -> Sequences:
        nonlocal text_bytes
        block = Sequences.of(tokenizer.encode(texts))
        text_bytes += sum(len(text.encode()) for text in texts)
        progress.update(len(block.tokens))
        return Sequences(block.tokens.astype(dtype), block.offsets)

    documents = itertools.chain.from_iterable(read_documents(path, options) for path in inputs)
    # Each document weighs one extra, so that empty ones fill a block too.
    blocks = map(tokenize, _batched(documents, lambda text: len(text) + 1, BLOCK_CHARACTERS))
    batches = _batched(blocks, lambda block: len(block.tokens) + len(block), SHARD_TOKENS)
    with (
        atomic_folder(out.resolve()) as folder,
        tqdm(unit=" tokens", unit_scale=True, disable=None, leave=False) as progress,
    ):
        shards = [write_shard(folder / f"shard-{number:06d}.tar", batch) for number, batch in enumerate(batches)]
        if not shards:
            raise InputError(f"no documents in {', '.join(map(str, inputs))}")
        tokenizer.store_in(folder)
        manifest = Manifest(
            tokenizer=tokenizer.info,
            documents=sum(shard.documents for shard in shards),
            tokens=sum(shard.tokens for shard in shards),
            text_bytes=text_bytes,
            shards=shards,
        )
        manifest.write(folder)
    return manifest


def _batched(items: Iterable[Item], weigh: Callable[[Item], int], full: int) -> Iterator[list[Item]]:
    batch, weight = [], 0
    for item in items:
        batch.append(item)
        weight += weigh(item)
        if weight >= full:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch
