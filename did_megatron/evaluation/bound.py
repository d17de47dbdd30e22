"""The likelihood bound, estimated from one corruption of each sequence."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Bound:
    nats_per_token: float
    stderr: float


def estimate_bound(nats: np.ndarray, tokens: np.ndarray, t: np.ndarray) -> Bound:
    """From each sequence's bound, its number of scored tokens, and its stratified time."""
    total = max(int(tokens.sum()), 1)
    mean = float(nats.sum()) / total
    # Stratifying removes the trend in t from the error, so the spread is taken between neighbours in t.
    differences = np.diff((nats - mean * tokens)[np.argsort(t)])
    return Bound(mean, math.sqrt(len(nats) * np.mean(differences**2) / 2) / total)
