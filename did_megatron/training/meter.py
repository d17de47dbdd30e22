"""Counts a run's work, time and memory."""

import contextlib
import resource
import sys
import time
from collections.abc import Iterator

import torch

from did_megatron.checkpoints.progress import Progress
from did_megatron.parallel.world import World
from did_megatron.training.batch_planner import StepPlan
from did_megatron.training.peak_speed import PeakSpeed


class Meter:
    """Keeps a run's totals, and measures its speed between readings."""

    def __init__(self, start: Progress, world: World, peak: PeakSpeed) -> None:
        self.peak = peak
        self._world = world
        self._progress = start.model_copy()
        self._rank_flops = 0.0  # this rank's, not yet added to `_progress`
        self._kept_tokens = 0  # this rank's, since the last reading
        self._last_reading = start
        self._clock = time.perf_counter()

    @property
    def step(self) -> int:
        return self._progress.step

    def count(self, plan: StepPlan) -> None:
        self._progress.step = plan.step
        self._progress.sequences += plan.sequences
        self._progress.skipped_sequences = plan.end - self._progress.sequences
        self._progress.clean_tokens += plan.clean_tokens
        self._kept_tokens += plan.kept_tokens
        self._rank_flops += plan.flops

    def progress(self) -> Progress:
        """How far the run has come. All ranks must call this."""
        self._progress.flops += float(self._world.gather(torch.tensor([self._rank_flops], dtype=torch.float64)).sum())
        self._rank_flops = 0.0
        return self._progress.model_copy()

    def read(self) -> dict[str, float]:
        """Totals, and speeds since the last reading. All ranks must call this."""
        now = self.progress()
        last = self._last_reading
        device = self._world.device
        reserved = torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0
        counts = torch.tensor([self._peak_memory(), reserved, self._kept_tokens])
        memory, reserved_memory, kept_tokens = self._world.gather(counts).T
        seconds = time.perf_counter() - self._clock
        reading = {
            "clean_tokens": now.clean_tokens,
            "flops": now.flops,
            "steps_per_second": (now.step - last.step) / seconds,
            "clean_tokens_per_second": (now.clean_tokens - last.clean_tokens) / seconds,
            "kept_tokens_per_second": int(kept_tokens.sum()) / seconds,
            "mfu": self.peak.share_of((now.flops - last.flops) / seconds / self._world.size),
            "peak_memory_gib": int(memory.max()) / 2**30,
        }
        if device.type == "cuda":
            reading["reserved_memory_gib"] = int(reserved_memory.max()) / 2**30
        self._last_reading = now
        self._kept_tokens = 0
        self._clock = time.perf_counter()
        return reading

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the time spent inside out of the speeds."""
        start = time.perf_counter()
        yield
        self._clock += time.perf_counter() - start

    def _peak_memory(self) -> int:
        if self._world.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._world.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
