"""Noise schedules, and the times at which a batch is corrupted."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Schedule(NamedTuple):
    deleted: Callable[[Any], Any]  # 1 - a(t), written so that it keeps its precision near t = 0
    weight: Callable[[Any], Any]  # w(t) = -a'(t) / (1 - a(t))
    time: Callable[[Any], Any]  # the inverse of `deleted`


SCHEDULES = {
    "log-linear": Schedule(deleted=lambda t: t, weight=lambda t: 1 / t, time=lambda deleted: deleted),
    "cosine": Schedule(
        deleted=lambda t: 2 * np.sin(t * np.pi / 4) ** 2,
        weight=lambda t: np.pi / 2 / np.tan(t * np.pi / 4),
        time=lambda deleted: 4 / np.pi * np.arcsin(np.sqrt(deleted / 2)),
    ),
}


def stratified_times(count: int, rng: np.random.Generator, min_t: float) -> np.ndarray:
    """One time from each of `count` equal parts of (min_t, 1], in random order."""
    return min_t + (1 - min_t) * (rng.permutation(count) + (1 - rng.random(count))) / count
