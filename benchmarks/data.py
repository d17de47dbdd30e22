"""Times the data pipeline on a JSON Lines file: `python benchmarks/data.py TEXT.jsonl [--tokenizer NAME]`."""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.sequences import Batch
from did_megatron.data_pipeline.stream import Stream

ROUNDS = 3
COPIES = (4, 40)
STEP_TOKENS = 524_288
HUGE_TOKENS = 600 * 10**9
CUTTINGS = (Cutting("fixed", 1024), Cutting("variable", 2048), Cutting("variable", 64))


def bare_tokenizer_seconds(text: Path, copies: int, definition: Path) -> float:
    """The library's fastest call on all cores. The texts are in memory already, and the ids are not fetched."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(definition))
    texts = [json.loads(line)["text"] for line in text.read_bytes().splitlines()] * copies
    start = time.perf_counter()
    for first in range(0, len(texts), 1000):
        tokenizer.encode_batch_fast(texts[first : first + 1000], add_special_tokens=False)
    return time.perf_counter() - start


def prepare(text: Path, copies: int, tokenizer: str, out: Path) -> tuple[float, float]:
    """The whole command's seconds and peak MiB, on one file that holds the text several times."""
    with out.with_suffix(".jsonl").open("wb") as file:
        file.writelines([text.read_bytes()] * copies)
    shutil.rmtree(out, ignore_errors=True)
    command = [Path(sys.executable).with_name("did"), "prepare", file.name, "--out", out, "--tokenizer", tokenizer]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        sys.exit("did prepare failed")
    return time.perf_counter() - start, usage.ru_maxrss / 2**10


def loader_speed(folder: Path, cutting: Cutting) -> float:
    """Tokens a second over one epoch, with reading and checksums."""
    start = time.perf_counter()
    position = tokens = 0
    stream = Stream(str(folder), cutting, seed=0)
    while position < stream.sources[0].examples.size:
        batch = Batch.after(stream.tokenizer.info.bos, stream.bodies_for(position, STEP_TOKENS))
        position += len(batch)
        tokens += len(batch.tokens)
    return tokens / (time.perf_counter() - start)


def make_up_huge(folder: Path, huge: Path) -> None:
    """Writes a manifest that lists one real shard many times."""
    dataset = Dataset(folder)
    shard = dataset.manifest.shards[0]
    count = -(-HUGE_TOKENS // shard.tokens)
    huge.mkdir()
    os.link(folder / shard.name, huge / shard.name)
    dataset.tokenizer.store_in(huge)
    totals = {"shards": [shard] * count, "tokens": count * shard.tokens, "documents": count * shard.documents}
    dataset.manifest.model_copy(update=totals).write(huge)


def seek_seconds(huge: Path, cutting: Cutting) -> tuple[float, float, float]:
    """The seconds to open the data, to find the last step's shards, and to read those shards."""
    start = time.perf_counter()
    stream = Stream(str(huge), cutting, seed=0)
    opened = time.perf_counter()
    count = round(STEP_TOKENS / stream.mean_length)
    stream.sources[0].place_of(position := stream.sources[0].examples.size - count)
    found = time.perf_counter()
    stream.take(position, count)
    return opened - start, found - opened, time.perf_counter() - found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        small, large, huge = (Path(scratch, name) for name in ("small", "large", "huge"))
        # Measure memory first, since a child's peak includes the memory of the process that starts it.
        for copies, out in zip(COPIES, (small, large), strict=True):
            seconds, peak = prepare(arguments.text, copies, arguments.tokenizer, out)
            print(f"prepare {Dataset(out).manifest.tokens:,} tokens: {seconds:.1f} s, peak {peak:,.0f} MiB", flush=True)
        for _ in range(ROUNDS):
            ours, _ = prepare(arguments.text, COPIES[0], arguments.tokenizer, small)
            bare = bare_tokenizer_seconds(arguments.text, COPIES[0], small / "tokenizer.json")
            print(f"prepare {ours:.1f} s, bare tokenizer {bare:.1f} s: {bare / ours:.0%} of its speed", flush=True)

        make_up_huge(large, huge)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        for cutting in CUTTINGS:
            speed = statistics.median(loader_speed(large, cutting) for _ in range(ROUNDS))
            rounds = [seek_seconds(huge, cutting) for _ in range(ROUNDS)]
            opening, seeking, reading = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"{cutting.mode} {cutting.seq_len}, one core: {speed / 1e6:.0f}M tokens a second; "
                f"600B tokens open in {opening:.2f} s, seek to their last step in {seeking:.3f} s, "
                f"and read its pool in {reading:.2f} s"
            )


if __name__ == "__main__":
    main()
