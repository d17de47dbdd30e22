"""The tokens that a run reads and the FLOPs that it spends, from its objective's cost model."""

from typing import NamedTuple

import numpy as np

from did_megatron.objectives.base import Objective


class TokenCost(NamedTuple):
    """The mean cost of a clean token."""

    kept: float  # tokens that the network reads
    head_rows: float
    flops: float

    @classmethod
    def of(cls, objective: Objective, lengths: np.ndarray, prompts: np.ndarray | int = 0) -> "TokenCost":
        """Averages over time and over pinned spans, for some typical lengths of clean sequences and their prompts."""
        architecture, low, fraction = objective.architecture, objective.min_t, objective.settings.pinned_fraction
        t, totals = (low + (1 - low) * (np.arange(200) + 0.5) / 200)[:, None], np.zeros(3)
        # The share of a sequence that is given, and how often. Where there are spans, any share is as likely.
        spans = [((tenth + 0.5) / 10, fraction / 10) for tenth in range(10) if fraction]
        for given, chance in [(0.0, 1 - fraction), *spans]:
            kept, rows = objective.cost(lengths, 1 + np.where(prompts, prompts, (lengths - 1) * given), t)
            flops = architecture.layer_flops(kept).mean() + architecture.head_flops(float(rows.mean()))
            totals += chance * np.array([kept.mean(), rows.mean(), flops])
        return cls(*(totals / lengths.mean()).tolist())
