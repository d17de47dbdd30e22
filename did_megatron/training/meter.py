"""Counts a run's work, time and memory."""

import contextlib
import resource
import sys
import time
from collections.abc import Iterator

import torch

from did_megatron.checkpoints.store import Progress
from did_megatron.parallel.world import World
from did_megatron.training.batch_planner import StepPlan

# Dense bf16 TFLOP/s from NVIDIA's data sheets. The first name that matches counts.
_RATED_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_SLOW_SECONDS = 0.01


def peak_flops(device: torch.device, precision: str, timed_before: float | None = None) -> tuple[float, str]:
    """What MFU is measured against on one rank, and where that figure comes from."""
    if device.type == "cuda" and precision == "bf16":
        for name, tflops in _RATED_TFLOPS.items():
            if name in torch.cuda.get_device_name(device):
                return tflops * 1e12, f"the rating of an {name}"
    if timed_before:
        return timed_before, "a matrix product timed at an earlier start"
    return timed_flops(device, precision), "a matrix product timed just now"


def timed_flops(device: torch.device, precision: str) -> float:
    """The best FLOP/s of a matrix product, which on a CPU grows only while it is quick: emulated bf16 takes seconds."""
    dtype, best = torch.bfloat16 if precision == "bf16" else torch.float32, 0.0
    for size in [8192] if device.type == "cuda" else [192, 384, 768]:
        matrix, seconds = torch.ones(size, size, device=device, dtype=dtype), []
        for _ in range(5):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            seconds.append(time.perf_counter() - start)
        best = max(best, 2 * size**3 / min(seconds))
        if min(seconds) > _SLOW_SECONDS:
            break
    return best


class Meter:
    """Keeps a run's totals, and measures its speed between readings."""

    def __init__(self, start: Progress, world: World, peak: float) -> None:
        self._progress, self._world, self._peak = start.model_copy(), world, peak
        self._own_flops = 0.0  # not yet in `_progress`
        self._kept_tokens = 0
        self._last_reading, self._clock = start, time.perf_counter()

    @property
    def step(self) -> int:
        return self._progress.step

    def count(self, plan: StepPlan) -> None:
        self._progress.step = plan.step
        self._progress.skipped_sequences = plan.position - self._progress.sequences
        self._progress.sequences += plan.sequences
        self._progress.clean_tokens += plan.clean_tokens
        self._kept_tokens += plan.kept_tokens
        self._own_flops += plan.flops

    def progress(self) -> Progress:
        """How far the run has come. All ranks must call it."""
        self._progress.flops += float(self._world.gather(torch.tensor([self._own_flops], dtype=torch.float64)).sum())
        self._own_flops = 0.0
        return self._progress.model_copy()

    def read(self) -> dict[str, float]:
        """Totals, and speeds since the last reading. All ranks must call it."""
        now, last = self.progress(), self._last_reading
        memory, kept_tokens = self._world.gather(torch.tensor([self._peak_memory(), self._kept_tokens])).T
        seconds = time.perf_counter() - self._clock
        reading = {
            "clean_tokens": now.clean_tokens,
            "flops": now.flops,
            "steps_per_second": (now.step - last.step) / seconds,
            "clean_tokens_per_second": (now.clean_tokens - last.clean_tokens) / seconds,
            "kept_tokens_per_second": int(kept_tokens.sum()) / seconds,
            "mfu": (now.flops - last.flops) / seconds / (self._peak * self._world.size),
            "peak_memory_gib": int(memory.max()) / 2**30,
        }
        self._last_reading, self._kept_tokens, self._clock = now, 0, time.perf_counter()
        return reading

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._clock += time.perf_counter() - start

    def _peak_memory(self) -> int:
        if self._world.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._world.device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
