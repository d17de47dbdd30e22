"""`did inspect`: what prepared data holds, what training will make of it, and whether it is whole."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from data_pipeline.dataset import Dataset
from data_pipeline.errors import DamagedError
from data_pipeline.sequences import Sequences
from data_pipeline.shards import LONGEST_COUNTED, Block
from data_pipeline.tokenizer import Tokenizer
from did_megatron.console import printable

ALWAYS_CHECKED_BYTES = 2**30
_BAR_WIDTH, _SHOWN_DOCUMENTS, _SHOWN_CHARACTERS, _CORRUPTED_TOKENS = 40, 3, 200, 16


def dump(dataset: Dataset) -> None:
    dataset.check_present()
    for block in map(dataset.read, dataset.manifest.shards):
        for index in range(len(block.documents)):
            print(json.dumps(_decoded(block, index, dataset.tokenizer)))


def report(dataset: Dataset, check: bool, as_json: bool) -> None:
    manifest, size = dataset.manifest, sum(shard.size for shard in dataset.manifest.shards)
    if checked := check or size <= ALWAYS_CHECKED_BYTES:
        _check_all(dataset)
    dataset.check_present()
    if as_json:
        counts = manifest.model_dump(include={"documents", "tokens", "text_bytes", "skipped_records", "has_prompts"})
        tokenizer = manifest.tokenizer.model_dump(exclude={"file"})
        print(json.dumps(counts | {"shards": len(manifest.shards), "tokenizer": tokenizer, "checked": checked}))
        return
    info, block = manifest.tokenizer, dataset.read(manifest.shards[0])
    skipped = f"; {manifest.skipped_records:,} bad records were skipped" if manifest.skipped_records else ""
    verdict = "every checksum is right" if checked else "checksums not read: add --check"
    lines = [
        dataset.location,
        f"  documents   {manifest.documents:,}{' pairs of prompt and response' * manifest.has_prompts}{skipped}",
        f"  tokens      {manifest.tokens:,}, from {manifest.text_bytes:,} bytes of text",
        f"  tokenizer   {info.name}: {info.vocab_size:,} ids, BOS {info.bos}, separator {info.separator}",
        f"  shards      {len(manifest.shards):,}, {tqdm.format_sizeof(size, 'B')}; {verdict}",
        *_histogram(dataset),
        *_examples(block, dataset.tokenizer),
        *_corrupted_example(block, dataset.tokenizer),
    ]
    print(printable("\n".join(lines)))


def _check_all(dataset: Dataset) -> None:
    problems = []
    for shard in tqdm(dataset.manifest.shards, unit=" shards", disable=None, leave=False):
        try:
            dataset.read(shard)
        except DamagedError as error:
            problems.append(str(error))
    if problems:
        raise DamagedError(
            "\n".join([f"{len(problems):,} of {len(dataset.manifest.shards):,} shards are bad", *problems])
        )


def _decoded(block: Block, index: int, tokenizer: Tokenizer) -> dict[str, str]:
    tokens = block.documents[index].tolist()
    texts = {"text": tokenizer.decode(tokens)}
    if block.prompt_lengths is not None:
        cut = block.prompt_lengths[index]
        texts |= {"prompt": tokenizer.decode(tokens[:cut]), "response": tokenizer.decode(tokens[cut:])}
    return texts


def _histogram(dataset: Dataset) -> Iterator[str]:
    """A row ends at the longest document that fits a sequence of 2^k tokens with its BOS."""
    manifest, rows = dataset.manifest, Counter[int]()
    for length, count in manifest.lengths.items():
        rows[length.bit_length()] += count
    longest = max(shard.longest_document for shard in manifest.shards)
    yield f"\ndocuments by length in tokens (mean {manifest.tokens / manifest.documents:,.1f}, longest {longest:,})"
    for row in range(min(rows), max(rows) + 1):
        low = 2**row // 2
        label = f"{low:,} or more" if low == LONGEST_COUNTED else f"{low:,} to {2**row - 1:,}" if row > 1 else str(low)
        bar = "#" * -(-_BAR_WIDTH * rows[row] // max(rows.values()))
        yield f"  {label:>16} {rows[row]:>{len(f'{manifest.documents:,}')},} {bar}".rstrip()


def _examples(block: Block, tokenizer: Tokenizer) -> Iterator[str]:
    yield "\nthe first documents"
    for index in range(min(_SHOWN_DOCUMENTS, len(block.documents))):
        texts = _decoded(block, index, tokenizer)
        for name, text in list(texts.items())[len(texts) > 1 :]:
            label = "" if name == "text" else f"{name}: "
            yield f"  {label}{text[:_SHOWN_CHARACTERS]!r}{'...' * (len(text) > _SHOWN_CHARACTERS)}"


def _corrupted_example(block: Block, tokenizer: Tokenizer) -> Iterator[str]:
    import torch

    from did_megatron import n_ratio

    start = block.documents[int(block.documents.lengths.clip(max=_CORRUPTED_TOKENS).argmax())][:_CORRUPTED_TOKENS]
    clean = np.array([tokenizer.info.bos, *start.tolist()])
    kept = clean[np.sort([0, *1 + np.random.default_rng(0).permutation(len(start))[: len(start) // 2]])]
    arrays = [array for packed in (Sequences.of([clean]), Sequences.of([kept])) for array in vars(packed).values()]
    targets: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for gap, token, ratio in zip(*(part.tolist() for part in n_ratio(*map(torch.from_numpy, arrays))), strict=True):
        if ratio:
            targets[gap][token] += ratio

    names = ["BOS", *map(tokenizer.show, kept[1:].tolist())]
    yield "\nthe start of one, with half of its tokens deleted"
    yield f"  clean   {' '.join(['BOS', *map(tokenizer.show, start.tolist())])}"
    yield f"  kept    {' '.join(names)}"
    yield "  the target for the gap after each kept token: what is missing there, on average (the N-ratio)"
    for gap, name in enumerate(names):
        missing = ", ".join(f"{ratio:.2g} x {tokenizer.show(token)}" for token, ratio in targets[gap].items())
        yield f"    {name:<{max(map(len, names))}}  {missing or 'nothing'}"
