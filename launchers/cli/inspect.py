"""`did inspect`: summarizes prepared data, shows a training example, and verifies the shards."""

import json
from argparse import ArgumentParser, Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
from tqdm import tqdm

from did_megatron.console import printable, say
from did_megatron.data_pipeline.dataset import Dataset, count_empty, describe_empty
from did_megatron.data_pipeline.remote import Access
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.shards import LONGEST_COUNTED, Block
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError

ALWAYS_CHECKED_BYTES = 2**30
_BAR_WIDTH = 40
_SHOWN_CHARACTERS = 200
_CORRUPTED_TOKENS = 16
_PINNED_TOKENS = 8


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("location", metavar="DIR", help="a prepared folder, or its URL")
    form = command.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the counts as JSON")
    form.add_argument("--dump", action="store_true", help="print every document as a line of JSON")
    command.add_argument("--check", action="store_true", help="read every shard, even if they are over 1 GiB in all")


def run(arguments: Namespace) -> None:
    dataset = Dataset(arguments.location, Access(retries=4, cache_gib=0, say=say))
    manifest = dataset.manifest
    if arguments.dump:
        dataset.check_present()
        for block in map(dataset.read, manifest.shards):
            for index in range(len(block.documents)):
                print(json.dumps(_decoded(block, index, dataset.tokenizer)))
        return
    size = sum(shard.size for shard in manifest.shards)
    checked = arguments.check or size <= ALWAYS_CHECKED_BYTES
    empty = count_empty(manifest, _checked_blocks(dataset) if checked else [])
    dataset.check_present()
    if arguments.json:
        counts = manifest.model_dump(include={"documents", "tokens", "text_bytes", "skipped_records", "has_prompts"})
        counts |= {f"empty_{kind}s": count for kind, count in empty.items()}
        tokenizer = manifest.tokenizer.model_dump(exclude={"file"})
        print(json.dumps(counts | {"shards": len(manifest.shards), "tokenizer": tokenizer, "checked": checked}))
        return
    info = manifest.tokenizer
    block = dataset.read(manifest.shards[0])
    skipped = f"; {manifest.skipped_records:,} bad records were skipped" if manifest.skipped_records else ""
    kind = " assistant turns" if manifest.is_chat else " pairs of prompt and response" * manifest.has_prompts
    verdict = "every checksum is right" if checked else "checksums not read: add --check"
    lines = [
        dataset.location,
        f"  documents   {manifest.documents:,}{kind}{describe_empty(empty)}{skipped}",
        f"  tokens      {manifest.tokens:,}, from {manifest.text_bytes:,} bytes of text",
        f"  tokenizer   {info.name}: {info.vocab_size:,} ids, BOS {info.bos}, separator {info.separator}",
        f"  shards      {len(manifest.shards):,}, {tqdm.format_sizeof(size, 'B')}; {verdict}",
        *_histogram(dataset),
        *_examples(block, dataset.tokenizer),
        *_corrupted_example(block, dataset.tokenizer),
    ]
    print(printable("\n".join(lines)))


def _checked_blocks(dataset: Dataset) -> Iterator[Block]:
    """Reads and checks every shard. One error at the end names all the bad ones."""
    problems = []
    for shard in tqdm(dataset.manifest.shards, unit=" shards", disable=None, leave=False):
        try:
            yield dataset.read(shard)
        except InputError as error:
            problems.append(str(error))
    if problems:
        heading = f"{len(problems):,} of {len(dataset.manifest.shards):,} shards are bad"
        raise InputError("\n".join([heading, *problems]))


def _decoded(block: Block, index: int, tokenizer: Tokenizer) -> dict[str, str]:
    tokens = block.documents[index].tolist()
    texts = {"text": tokenizer.decode(tokens)}
    if block.prompt_lengths is not None:
        cut = block.prompt_lengths[index]
        texts["prompt"] = tokenizer.decode(tokens[:cut])
        texts["response"] = tokenizer.decode_after(tokens[:cut], tokens[cut:])
    return texts


def _histogram(dataset: Dataset) -> Iterator[str]:
    """The lines of a length histogram. A row ends at the longest document that fits 2^k tokens with its BOS."""
    manifest = dataset.manifest
    rows = Counter[int]()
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
    for index in range(min(3, len(block.documents))):
        texts = _decoded(block, index, tokenizer)
        for name, text in list(texts.items())[len(texts) > 1 :]:
            label = "" if name == "text" else f"{name}: "
            yield f"  {label}{text[:_SHOWN_CHARACTERS]!r}{'...' * (len(text) > _SHOWN_CHARACTERS)}"


def _corrupted_example(block: Block, tokenizer: Tokenizer) -> Iterator[str]:
    import torch

    from did_megatron import n_ratio

    prompts = np.zeros(len(block.documents), np.int64) if block.prompt_lengths is None else block.prompt_lengths
    # Choose the first document that is long enough, and prefer one with a prompt.
    index = int((2 * (block.documents.lengths - prompts).clip(max=_CORRUPTED_TOKENS) + (prompts > 0)).argmax())
    prompt, response = np.split(block.documents[index], [prompts[index]])
    start = response[:_CORRUPTED_TOKENS]
    # Only the gap after the last pinned token is open. That token matches nothing but itself, so BOS stands for it.
    clean = np.array([tokenizer.info.bos, *start.tolist()])
    kept = clean[np.sort([0, *1 + np.random.default_rng(0).permutation(len(start))[: len(start) // 2]])]
    arrays = [array for packed in (Sequences.of([clean]), Sequences.of([kept])) for array in vars(packed).values()]
    targets: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for gap, token, ratio in zip(*(part.tolist() for part in n_ratio(*map(torch.from_numpy, arrays))), strict=True):
        if ratio:
            targets[gap][token] += ratio

    pinned = ["BOS", *["..."] * (len(prompt) > _PINNED_TOKENS), *map(tokenizer.show, prompt[-_PINNED_TOKENS:].tolist())]
    names = [pinned[-1], *map(tokenizer.show, kept[1:].tolist())]
    given = " ".join(pinned)
    if block.prompt_lengths is None:
        yield "\nthe start of one, with half of its tokens deleted"
    else:
        given = f"[{given}]"
        yield "\nthe start of one response, with half of its tokens deleted; its [prompt] is pinned, and loses none"
    yield f"  clean   {' '.join([given, *map(tokenizer.show, start.tolist())])}"
    yield f"  kept    {' '.join([given, *names[1:]])}"
    yield "  the target for the gap after each kept token: what is missing there, on average (the N-ratio)"
    for gap, name in enumerate(names):
        missing = ", ".join(f"{ratio:.2g} x {tokenizer.show(token)}" for token, ratio in targets[gap].items())
        yield f"    {name:<{max(map(len, names))}}  {missing or 'nothing'}"
