"""Times several variants in turn, so that a machine whose speed drifts treats them alike."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from did_megatron.bench import BASELINE, OURS
from did_megatron.console import say
from did_megatron.errors import InputError
from did_megatron.profiler import silence_profiler, wait_for


class WorkDone(NamedTuple):
    """The tokens and FLOPs of one timed turn."""

    clean_tokens: int
    flops: float | None  # only the useful FLOPs
    repeats: int = 1  # how many steps or batches this was


class Variant(Protocol):
    """One way to do a benchmark's work. Building it includes its first run, in which memory is measured."""

    def next_turn(self) -> Callable[[], WorkDone]:
        """Prepares a turn, and returns the function to be timed."""


class Benchmark(NamedTuple):
    """The variants to time, and the check that ours agrees with the baseline."""

    variants: Mapping[str, Callable[[], Variant]]
    disagreement: Callable[[Any, Any], float]  # between ours and the baseline
    compared: str
    tolerance: float


@dataclass
class Timings:
    """A variant's peak memory and timed turns."""

    peak_bytes: int = 0
    turns: list[tuple[float, WorkDone]] = field(default_factory=list)
    variant: Variant | None = None

    @property
    def speeds(self) -> list[float]:
        """The useful FLOP/s of each turn that counts its FLOPs."""
        return [work.flops / seconds for seconds, work in self.turns if work.flops]

    def metrics(self, peak_flops: float) -> dict[str, float | None]:
        each = [seconds / work.repeats for seconds, work in self.turns]
        token_rates = [work.clean_tokens / seconds for seconds, work in self.turns]
        return {
            "seconds": statistics.median(each),
            "fastest_seconds": min(each),
            "slowest_seconds": max(each),
            "peak_memory_gib": self.peak_bytes / 2**30,
            "clean_tokens_per_second": statistics.median(token_rates),
            "mfu": statistics.median(self.speeds) / peak_flops if self.speeds else None,
        }


def time_variants(benchmark: Benchmark, rounds: int, device: torch.device) -> tuple[dict[str, Timings], float | None]:
    """Returns each variant's timings, and how far our result is from the baseline's, if that ran."""
    records, variants, disagreement = {name: Timings() for name in benchmark.variants}, {}, None
    for name, make in benchmark.variants.items():
        say(f"starting {name}")
        with _measuring_memory(records[name], device):
            variants[name] = records[name].variant = make()
    if BASELINE in variants:
        disagreement = benchmark.disagreement(variants[OURS], variants[BASELINE])
        if not disagreement <= benchmark.tolerance:
            raise InputError(
                f"ours and the baseline differ by {disagreement:.2g} in {benchmark.compared}, and "
                f"{benchmark.tolerance:g} is allowed. Nothing was timed"
            )
    for number in range(rounds + 1):
        say(f"round {number} of {rounds}" if number else "warming up")
        for name, variant in variants.items():
            turn = variant.next_turn()
            wait_for(device)
            start = time.perf_counter()
            work = turn()
            wait_for(device)
            if number:
                records[name].turns.append((time.perf_counter() - start, work))
    return records, disagreement


@contextlib.contextmanager
def _measuring_memory(record: Timings, device: torch.device) -> Iterator[None]:
    """Records the most bytes that the tensors made inside hold at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield
        record.peak_bytes = torch.cuda.max_memory_allocated(device) - before
        return
    silence_profiler()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        yield
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    record.peak_bytes = max(itertools.accumulate(event.nbytes() for event in changes))
