"""What each arm of a comparison has spent when it first reaches another's best bound."""

from typing import NamedTuple

import numpy as np

from did_megatron.comparison.arms import Arm
from did_megatron.comparison.comparison import Comparison
from did_megatron.comparison.runs import RunRecord


class Cost(NamedTuple):
    """Means over seeds."""

    steps: float
    flops: float
    minutes: float


class Target(NamedTuple):
    """The lowest point on the curves of the arms that a pattern names."""

    bound: float
    cost: Cost
    name: str


def target_of(comparison: Comparison) -> Target | None:
    named = [arm for arm in comparison.bounded if comparison.target and arm.is_called(comparison.target)]
    return min((Target(bound, cost, arm.name) for arm in named for bound, cost in _curve(arm)), default=None)


def cost_to_reach(arm: Arm, target: float) -> Cost | None:
    return next((cost for bound, cost in _curve(arm) if bound <= target), None)


def _curve(arm: Arm) -> list[tuple[float, Cost]]:
    """The mean over seeds, at each step that all have validated. So a seed that diverged ends the curve."""
    seeds = [_validations(run) for run in arm.runs]
    means = (np.mean([seed[step] for seed in seeds], 0) for step in seeds[0] if all(step in seed for seed in seeds))
    return [(bound, Cost(*cost)) for bound, *cost in map(np.ndarray.tolist, means)]


def _validations(run: RunRecord) -> dict[float, np.ndarray]:
    lines = np.stack([*map(run.series, ("valid_bound", "step", "flops")), run.series("seconds") / 60], 1)
    return {line[1]: line for line in lines if np.isfinite(line[0])}
