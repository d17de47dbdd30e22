"""Times each rank's passes, and names a rank that is steadily slower than those with the same work."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from did_megatron.errors import Say
from did_megatron.recipes.schema import ParallelSettings

WINDOW = 100  # steps
_SLOWER = 1.15  # a slow rank takes this many times the median
_STEADY = 0.9  # in this share of a window's steps
_SIMILAR = 0.8  # of the largest load; a rank with less spends too much of its time on overheads to be compared


class Stragglers:
    """A rank's pace is its time for a FLOP. Times are read a step late, so that reading them never waits."""

    def __init__(self, hosts: Sequence[str], parallel: ParallelSettings, device: torch.device, say: Say) -> None:
        self._hosts = hosts
        self._shape = (parallel.pp, -1, parallel.tp)
        self._say = say
        self._is_gpu = device.type == "cuda"
        self._start: Any = None
        self._last: tuple[Any, Any, float] | None = None
        self._ratios: list[np.ndarray] = []
        self._named = np.zeros(len(hosts), bool)

    def start(self) -> None:
        self._start = self._now()

    def stop(self, load: float) -> tuple[float, float]:
        """Ends the timing of a step's passes, and returns the seconds and the load of the step before."""
        last = self._last
        self._last = (self._start, self._now(), load)
        if last is None:
            return 0, 0
        start, end, last_load = last
        return start.elapsed_time(end) / 1000 if self._is_gpu else end - start, last_load

    def review(self, seconds: np.ndarray, loads: np.ndarray) -> None:
        """Takes what `stop` returned on each rank."""
        if not (loads.any() and seconds.all()):
            return
        # Each rank is compared with the ranks that hold the same part of the model.
        paces = np.where(loads >= _SIMILAR * loads.max(), seconds / loads.clip(1), np.nan).reshape(self._shape)
        middle = (np.isfinite(paces).sum(1, keepdims=True) - 1) // 2
        medians = np.take_along_axis(np.sort(paces, 1), middle, 1)
        self._ratios.append(np.divide(paces, medians).ravel())
        if len(self._ratios) < WINDOW:
            return
        ratios = np.array(self._ratios)
        self._ratios.clear()
        is_slow = (ratios > _SLOWER).mean(0) >= _STEADY
        for rank in np.flatnonzero(is_slow & ~self._named).tolist():
            self._say(
                f"warning: rank {rank} on {self._hosts[rank]} took {np.nanmedian(ratios[:, rank]) - 1:.0%} longer than "
                f"the others for its work over the last {WINDOW} steps, and every step waits for it"
            )
        self._named = is_slow

    def _now(self) -> Any:
        if self._is_gpu:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter()
