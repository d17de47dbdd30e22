"""`did bench`: its options, and what it prints."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from did_megatron.launchers.columns import aligned

from did_megatron.bench.benchmark import Request, run_benchmark
from did_megatron.bench.race import BASELINE, OURS
from did_megatron.bench.training import BARE, MASKED
from did_megatron.errors import InputError
from did_megatron.generation.sampler import SamplerSettings

MAX_ROUNDS = 1000
_TITLES = {"n-ratio": "the N-ratio of a batch", "train": "a training step", "sample": "a batch of samples"}
_BASELINES = {
    "n-ratio": "the full table of counts",
    "train": "the full table of counts, and logits for every gap, uncompiled",
    "sample": "a float64 table of gaps by vocabulary at each step, uncompiled",
}


def bench(arguments: Namespace) -> None:
    if not 1 <= arguments.rounds <= MAX_ROUNDS:
        raise InputError(f"--rounds must be from 1 to {MAX_ROUNDS:,}")
    if arguments.what != "train" and (arguments.masked or arguments.bare):
        raise InputError("--masked and --bare go with `did bench train`")
    if arguments.what != "sample" and arguments.steps is not None:
        raise InputError("--steps goes with `did bench sample`")
    steps = SamplerSettings(64 if arguments.steps is None else arguments.steps).steps
    wanted = {OURS: True, BASELINE: not arguments.no_baseline, MASKED: arguments.masked, BARE: arguments.bare}
    sides = [name for name, chosen in wanted.items() if chosen]
    report = run_benchmark(
        Request(arguments.what, arguments.recipe, arguments.overrides, sides, arguments.rounds, steps)
    )
    print(json.dumps(report) if arguments.json else "\n".join(_lines(report)))


def _lines(report: dict[str, Any]) -> Iterator[str]:
    what, sides = report["benchmark"], report["sides"]
    steps = " in {sample_steps} steps" * (what == "sample")
    size = "{batch_size:,} x {seq_len:,} tokens" + steps + ", {mode} length, vocabulary {vocab_size:,}"
    yield f"{_TITLES[what]}: {size.format(**report)}"
    if what != "n-ratio":
        yield "model: {model}, {parameters:,} parameters, {precision}".format(**report)
    yield "on {hardware}; {kernels}\n".format(**report)
    rows = [["", "median ms", "fastest", "slowest", "x ours", "peak MiB", "clean tokens/s", "MFU"]]
    for name, side in sides.items():
        times = [f"{1000 * side[key]:,.1f}" for key in ("seconds", "fastest_seconds", "slowest_seconds")]
        sizes = f"{1024 * side['peak_memory_gib']:,.0f}", f"{side['clean_tokens_per_second']:,.0f}"
        mfu = "-" if side["mfu"] is None else f"{side['mfu']:.1%}"
        rows.append([name, *times, f"{side['seconds'] / sides[OURS]['seconds']:,.2f}", *sizes, mfu])
    yield from aligned(rows, [False] + [True] * 7)
    yield ""
    if what != "n-ratio":
        yield f"MFU is useful work over {report['peak_flops'] / 1e12:.3g} TFLOP/s, {report['peak_source']}."
    if report["speedup"] is not None:
        yield f"The baseline is the paper's algorithm in plain torch: {_BASELINES[what]}."
        yield "The two agree within {disagreement:.2g} in {compared}.".format(**report)
        yield f"speedup: {report['speedup']:,.2f}x"
