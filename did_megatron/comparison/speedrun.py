"""What an arm has spent when it first reaches a baseline's best bound."""

from typing import NamedTuple

import numpy as np

from did_megatron.comparison.arms import Arm
from did_megatron.comparison.comparison import Comparison


class CurvePoint(NamedTuple):
    """An arm's validation bound and its cost so far, as means over seeds."""

    bound: float
    steps: float
    flops: float
    minutes: float
    arm: str


def target_of(comparison: Comparison) -> CurvePoint | None:
    """The lowest point on the curves of the baselines."""
    baselines = [arm for arm in comparison.bounded if comparison.target and arm.is_called(comparison.target)]
    return min((point for arm in baselines for point in _curve(arm)), default=None)


def first_to_reach(arm: Arm, bound: float) -> CurvePoint | None:
    return next((point for point in _curve(arm) if point.bound <= bound), None)


def _curve(arm: Arm) -> list[CurvePoint]:
    means = [arm.curves(key, "valid_bound").mean(0) for key in ("valid_bound", "step", "flops", "minutes")]
    return [CurvePoint._make([*values, arm.name]) for values in np.transpose(means).tolist()]
