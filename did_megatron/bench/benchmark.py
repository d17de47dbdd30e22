"""Times a benchmark's sides in turn, so that a machine whose speed drifts treats them alike."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch

from did_megatron.bench.setting import bench_recipe
from did_megatron.bench.sides import NRatio, PlainTraining, SamplingSide, Training, Turn, Work
from did_megatron.console import say
from did_megatron.errors import InputError
from did_megatron.objectives import in_blocks
from did_megatron.parallel.world import Rendezvous, joined_world
from did_megatron.profiler import profiling, silence_profiler, wait_for
from did_megatron.recipes.kernels import choose_kernels
from did_megatron.training.inputs import Inputs
from did_megatron.training.introduction import describe_hardware
from did_megatron.training.peak_speed import PeakSpeed

# What ours and the baseline must agree in, and how closely in fp32 and in bf16. The baseline's N-ratios come from
# float32 logarithms, as the authors' do.
_AGREEMENT = {
    "n-ratio": ("their ratios", {"fp32": 0.01, "bf16": 0.01}),
    "sample": ("the tokens of a greedy step", {"fp32": 0.02, "bf16": 0.02}),
    "train": ("two steps' losses and gradients", {"fp32": 0.001, "bf16": 0.1}),
}


def run_benchmark(
    what: str,
    recipe_name: str | None,
    overrides: Sequence[str],
    names: Sequence[str],
    rounds: int,
    sample_steps: int,
    profiles: bool = False,
    trace: str | None = None,
) -> dict[str, Any]:
    """Times the named sides. With `profiles`, one more turn of ours is profiled, and saved as `trace` if given."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="did-bench-")))
        recipe, device = bench_recipe(what, recipe_name, overrides, folder)
        for leaf in ("block", "neighbour_gates") if "baseline" in names or what == "n-ratio" else ():
            if dict(recipe.objective).get(leaf):
                raise InputError(f"the paper has no objective.{leaf}: time `train` or `sample`, with --no-baseline")
        precision = recipe.train.precision
        kernels = choose_kernels(recipe.kernels, device, precision, recipe.model.head_size, in_blocks(recipe))
        inputs = Inputs.open(recipe)
        if any(dataset.manifest.has_prompts for dataset in inputs.train.datasets):
            raise InputError("data.train holds prompts and responses, and `did bench` needs plain text")
        world = stack.enter_context(joined_world(Rendezvous.alone(), device.type, recipe.parallel.timeout))
        world.watchdog.stop()  # a baseline may be slow

        def build(name: str) -> NRatio | SamplingSide | Training | PlainTraining:
            say(f"starting {name}")
            if what == "n-ratio":
                return NRatio(name, inputs, kernels, device)
            if what == "sample":
                return SamplingSide(name, inputs, kernels, device, sample_steps)
            if name in ("ours", "masked"):
                return Training(name, inputs, world, stack)
            return PlainTraining(name, inputs, kernels, device)

        peaks = [PeakSpeed.of(device, precision, kernels.products)]
        compared, limits = _AGREEMENT[what]
        sides = {}
        memory = {}
        try:
            for name in names:
                sides[name], memory[name] = _with_peak_memory(partial(build, name), device)
            disagreement = sides["ours"].disagreement(sides["baseline"]) if "baseline" in sides else None
            if disagreement is not None and not disagreement <= limits[precision]:
                raise InputError(
                    f"ours and the baseline differ by {disagreement:.2g} in {compared}, and "
                    f"{limits[precision]:g} is allowed. Nothing was timed"
                )
            turns = _take_turns(sides, rounds, device)
        except torch.OutOfMemoryError:
            raise InputError("the GPU ran out of memory: lower train.batch_size or train.micro_batch_tokens") from None
        profile = {"profile": _profile(sides["ours"].next_turn(), device, trace)} if profiles else {}
        peaks.append(PeakSpeed.of(device, precision, kernels.products))
        peak = max(peaks, key=lambda one: one.flops)
        peak.share_of(max(work.flops / seconds for name in names for seconds, work in turns[name]))
    metrics = {name: _metrics(turns[name], memory[name], peak.flops) for name in names}
    return {
        "benchmark": what,
        "speedup": metrics["baseline"]["seconds"] / metrics["ours"]["seconds"] if "baseline" in names else None,
        "sides": metrics,
        "disagreement": disagreement,
        "compared": compared,
        "rounds": rounds,
        "batch_size": recipe.train.batch_size,
        "seq_len": recipe.data.seq_len,
        "mode": recipe.data.mode,
        "vocab_size": inputs.architecture.vocab_size,
        "sample_steps": sample_steps if what == "sample" else None,
        "model": f"{recipe.model.layers} x {recipe.model.width} x {recipe.model.heads}",
        "parameters": inputs.architecture.parameters,
        "precision": precision,
        "hardware": describe_hardware(world),
        "kernels": str(kernels),
        "peak_flops": peak.flops,
        "peak_source": peak.source,
        **profile,
    }


def _with_peak_memory(build: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """Calls `build`, and also returns the most bytes that its tensors held at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return build(), torch.cuda.max_memory_allocated(device) - before
    silence_profiler()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        side = build()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return side, max(itertools.accumulate(event.nbytes() for event in changes))


def _take_turns(sides: dict[str, Any], rounds: int, device: torch.device) -> dict[str, list[tuple[float, Work]]]:
    """The seconds and the work of each side's turns, after one round to warm up."""
    turns: dict[str, list[tuple[float, Work]]] = {name: [] for name in sides}
    for number in range(rounds + 1):
        say(f"round {number} of {rounds}" if number else "warming up")
        for name, side in sides.items():
            turn = side.next_turn()
            wait_for(device)
            start = perf_counter()
            work = turn()
            wait_for(device)
            turns[name].append((perf_counter() - start, work))
    return {name: timed[1:] for name, timed in turns.items()}


def _metrics(turns: list[tuple[float, Work]], peak_bytes: int, peak_flops: float) -> dict[str, Any]:
    each = [seconds / work.repeats for seconds, work in turns]
    return {
        "seconds": median(each),
        "fastest_seconds": min(each),
        "slowest_seconds": max(each),
        "peak_memory_gib": peak_bytes / 2**30,
        "clean_tokens_per_second": median(work.clean_tokens / seconds for seconds, work in turns),
        "mfu": median(work.flops / seconds for seconds, work in turns) / peak_flops or None,
    }


def _profile(turn: Turn, device: torch.device, trace: str | None) -> dict[str, dict[str, float]]:
    """The seconds of one step or batch, by kind of kernel and by kernel."""
    with profiling(device) as result:
        repeats = turn().repeats
    if trace:
        result.trace.export_chrome_trace(trace)
    times = {"kinds": result.kinds(), "kernels": result.kernels()}
    return {key: {name: seconds / repeats for name, seconds in spent.items()} for key, spent in times.items()}
