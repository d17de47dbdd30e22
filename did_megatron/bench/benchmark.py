"""Runs one benchmark, and gathers its metrics."""

import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from did_megatron.bench import BASELINE, OURS, n_ratio, sampling, training
from did_megatron.bench.setting import bench_recipe
from did_megatron.bench.timing import Timings, time_variants
from did_megatron.errors import InputError
from did_megatron.parallel.world import Rendezvous, joined_world
from did_megatron.profiler import profiling
from did_megatron.recipes.kernels import choose_kernels
from did_megatron.training.inputs import Inputs
from did_megatron.training.peak_speed import PeakSpeed
from did_megatron.training.run import describe_hardware


@dataclass(frozen=True)
class BenchRequest:
    """Which benchmark to run, on which recipe and variants, and for how many rounds."""

    what: str
    recipe: str | None
    overrides: Sequence[str]
    variants: Sequence[str]
    rounds: int
    sample_steps: int
    profiles: bool = False  # whether to profile one more turn of ours
    trace: Path | None = None  # where to save that profile


def run_benchmark(request: BenchRequest) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="did-bench-")))
        recipe, device = bench_recipe(request.what, request.recipe, request.overrides, folder)
        kernels = choose_kernels(recipe.kernels, device, recipe.train.precision, recipe.model.head_size)
        inputs = Inputs.open(recipe)
        if any(dataset.manifest.has_prompts for dataset in inputs.train.datasets):
            raise InputError("data.train holds prompts and responses, and `did bench` needs plain text")
        world = stack.enter_context(joined_world(Rendezvous.alone(), device.type, recipe.parallel.timeout))
        world.watchdog.stop()  # a baseline may be as slow as it likes
        if request.what == "train":
            benchmark = training.benchmark(inputs, kernels, world, stack)
        elif request.what == "sample":
            benchmark = sampling.benchmark(inputs, kernels, device, request.sample_steps)
        else:
            benchmark = n_ratio.benchmark(inputs, kernels, device)
        peaks = [PeakSpeed.of(device, recipe.train.precision, kernels.products)]
        try:
            chosen = benchmark._replace(variants={name: benchmark.variants[name] for name in request.variants})
            records, disagreement = time_variants(chosen, request.rounds, device)
        except torch.OutOfMemoryError:
            raise InputError("the GPU ran out of memory: lower train.batch_size or train.micro_batch_tokens") from None
        profile = {"profile": _profile(records[OURS], device, request.trace)} if request.profiles else {}
        peaks.append(PeakSpeed.of(device, recipe.train.precision, kernels.products))
        peak = max(peaks, key=lambda one: one.flops)
        peak.share_of(max(speed for record in records.values() for speed in [0, *record.speeds]))
    variants: dict[str, Any] = {name: record.metrics(peak.flops) for name, record in records.items()}
    model = recipe.model
    return {
        "benchmark": request.what,
        "speedup": variants[BASELINE]["seconds"] / variants[OURS]["seconds"] if BASELINE in variants else None,
        "sides": variants,
        "disagreement": disagreement,
        "compared": benchmark.compared,
        "rounds": request.rounds,
        "batch_size": recipe.train.batch_size,
        "seq_len": recipe.data.seq_len,
        "mode": recipe.data.mode,
        "vocab_size": inputs.architecture.vocab_size,
        "sample_steps": request.sample_steps if request.what == "sample" else None,
        "model": f"{model.layers} x {model.width} x {model.heads}",
        "parameters": inputs.architecture.parameters,
        "precision": recipe.train.precision,
        "hardware": describe_hardware(world),
        "kernels": str(kernels),
        "peak_flops": peak.flops,
        "peak_source": peak.source,
        **profile,
    }


def _profile(record: Timings, device: torch.device, trace: Path | None) -> dict[str, dict[str, float]]:
    """Profiles one more turn, and returns the seconds of one step or batch by kernel and by kind of kernel."""
    assert record.variant is not None
    turn = record.variant.next_turn()
    with profiling(device) as result:
        repeats = turn().repeats
    if trace:
        result.trace.export_chrome_trace(str(trace))
    times = {"kinds": result.kinds(), "kernels": result.kernels()}
    return {key: {name: seconds / repeats for name, seconds in spent.items()} for key, spent in times.items()}
