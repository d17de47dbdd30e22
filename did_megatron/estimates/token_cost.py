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
        t = (objective.min_t + (1 - objective.min_t) * (np.arange(200) + 0.5) / 200)[:, None]
        # The share of a sequence that is pinned, and its probability.
        fraction = objective.settings.pinned_fraction
        spans = [(share, fraction / 10) for share in objective.spans.pinned_shares(int(lengths.mean()) - 1) if fraction]
        totals = np.zeros(3)
        for pinned, probability in [(0.0, 1 - fraction), *spans]:
            kept, rows = objective.cost(lengths, 1 + np.where(prompts, prompts, (lengths - 1) * pinned), t)
            flops = objective.architecture.layer_flops(kept).mean() + objective.architecture.head_flops(rows.mean())
            totals += probability * np.array([kept.mean(), rows.mean(), flops])
        return cls(*(totals / lengths.mean()).tolist())
