"""Times several sides in turn, so that a machine whose speed drifts treats them alike."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from did_megatron.console import say
from did_megatron.errors import InputError
from did_megatron.training.profiling import silence_profiler, wait_for

OURS, BASELINE = "ours", "baseline"


class Work(NamedTuple):
    clean_tokens: int
    flops: float | None  # useful ones
    repeats: int = 1  # how many steps or batches this was


class Side(Protocol):
    """Making one includes its first run, which is where memory is measured."""

    def next_turn(self) -> Callable[[], Work]:
        """Only what it returns is timed."""


class Contest(NamedTuple):
    sides: Mapping[str, Callable[[], Side]]
    disagreement: Callable[[Any, Any], float]  # between ours and the baseline
    compared: str
    tolerance: float


@dataclass
class Record:
    peak_bytes: int = 0
    turns: list[tuple[float, Work]] = field(default_factory=list)
    side: Side | None = None

    def figures(self, peak_flops: float) -> dict[str, float | None]:
        each = [seconds / work.repeats for seconds, work in self.turns]
        speeds = [work.clean_tokens / seconds for seconds, work in self.turns]
        mfus = [work.flops / seconds / peak_flops for seconds, work in self.turns if work.flops]
        return {
            "seconds": statistics.median(each),
            "fastest_seconds": min(each),
            "slowest_seconds": max(each),
            "peak_memory_gib": self.peak_bytes / 2**30,
            "clean_tokens_per_second": statistics.median(speeds),
            "mfu": statistics.median(mfus) if mfus else None,
        }


def race(contest: Contest, rounds: int, device: torch.device) -> tuple[dict[str, Record], float | None]:
    """Also returns how far ours is from the baseline, if that ran."""
    records, sides, disagreement = {name: Record() for name in contest.sides}, {}, None
    for name, make in contest.sides.items():
        say(f"starting {name}")
        with _measuring_memory(records[name], device):
            sides[name] = records[name].side = make()
    if BASELINE in sides:
        disagreement = contest.disagreement(sides[OURS], sides[BASELINE])
        if not disagreement <= contest.tolerance:
            raise InputError(
                f"ours and the baseline differ by {disagreement:.2g} in {contest.compared}, and "
                f"{contest.tolerance:g} is allowed. Nothing was timed"
            )
    for number in range(rounds + 1):
        say(f"round {number} of {rounds}" if number else "warming up")
        for name, side in sides.items():
            turn = side.next_turn()
            wait_for(device)
            start = time.perf_counter()
            work = turn()
            wait_for(device)
            if number:
                records[name].turns.append((time.perf_counter() - start, work))
    return records, disagreement


@contextlib.contextmanager
def _measuring_memory(record: Record, device: torch.device) -> Iterator[None]:
    """The most that the tensors made inside hold at once."""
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
