"""`did bench`: times our code beside the paper's algorithm, and prints the results."""

import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Any

from did_megatron.console import format_table
from did_megatron.errors import InputError

MAX_ROUNDS = 1000
_TITLES = {"n-ratio": "the N-ratio of a batch", "train": "a training step", "sample": "a batch of samples"}
_BASELINES = {
    "n-ratio": "the full table of counts",
    "train": "the full table of counts, and logits for every gap, uncompiled",
    "sample": "a float64 table of gaps by vocabulary at each step, uncompiled",
}


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("what", choices=("n-ratio", "train", "sample"))
    add("overrides", nargs="*", default=[], metavar="key=value", help="such as train.batch_size=8 or data.train=DIR")
    add("--recipe", help="the model to time (default: small-fixed on a GPU, tiny on a CPU)")
    add("--rounds", type=int, default=5, metavar="N", help="timed turns for each side (default: 5)")
    add("--steps", type=int, metavar="K", help="sample: steps for a sample (default: 64)")
    add("--masked", action="store_true", help="train: also time masked diffusion on our trainer")
    add("--bare", action="store_true", help="train: also time our forward, backward and optimizer kernels alone")
    add("--no-baseline", action="store_true", help="for sizes at which it does not fit")
    add("--json", action="store_true", help="print the figures as JSON")


def run(arguments: Namespace) -> None:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # the memory profiler warns of tensors older than itself
    from did_megatron.bench.benchmark import run_benchmark
    from did_megatron.core.config import SamplerSettings

    if not 1 <= arguments.rounds <= MAX_ROUNDS:
        raise InputError(f"--rounds must be from 1 to {MAX_ROUNDS:,}")
    if arguments.what != "train" and (arguments.masked or arguments.bare):
        raise InputError("--masked and --bare go with `did bench train`")
    if arguments.what != "sample" and arguments.steps is not None:
        raise InputError("--steps goes with `did bench sample`")
    steps = SamplerSettings(64 if arguments.steps is None else arguments.steps).steps
    wanted = {"ours": True, "baseline": not arguments.no_baseline, "masked": arguments.masked, "bare": arguments.bare}
    sides = [name for name in wanted if wanted[name]]
    report = run_benchmark(arguments.what, arguments.recipe, arguments.overrides, sides, arguments.rounds, steps)
    print(json.dumps(report) if arguments.json else "\n".join(_lines(report)))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    what = report["benchmark"]
    steps = " in {sample_steps} steps" * (what == "sample")
    size = "{batch_size:,} x {seq_len:,} tokens" + steps + ", {mode} length, vocabulary {vocab_size:,}"
    yield f"{_TITLES[what]}: {size.format(**report)}"
    if what != "n-ratio":
        yield "model: {model}, {parameters:,} parameters, {precision}".format(**report)
    yield "on {hardware}; {kernels}\n".format(**report)
    rows = [["", "median ms", "fastest", "slowest", "x ours", "peak MiB", "clean tokens/s", "MFU"]]
    for name, side in report["sides"].items():
        times = [f"{1000 * side[key]:,.1f}" for key in ("seconds", "fastest_seconds", "slowest_seconds")]
        sizes = f"{1024 * side['peak_memory_gib']:,.0f}", f"{side['clean_tokens_per_second']:,.0f}"
        mfu = "-" if side["mfu"] is None else f"{side['mfu']:.1%}"
        rows.append([name, *times, f"{side['seconds'] / report['sides']['ours']['seconds']:,.2f}", *sizes, mfu])
    yield format_table(rows, [False] + [True] * 7) + "\n"
    if what != "n-ratio":
        yield f"MFU is useful work over {report['peak_flops'] / 1e12:.3g} TFLOP/s, {report['peak_source']}."
    if report["speedup"] is not None:
        yield f"The baseline is the paper's algorithm in plain torch: {_BASELINES[what]}."
        yield "The two agree within {disagreement:.2g} in {compared}.".format(**report)
        yield f"speedup: {report['speedup']:,.2f}x"
