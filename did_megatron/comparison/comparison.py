"""The arms of a comparison, with their bounds all taken from the same kind of measurement."""

import math
from collections import defaultdict
from pathlib import Path

from did_megatron.comparison.arms import Arm, Estimate, arms_of, over_seeds
from did_megatron.comparison.runs import RunRecord, SavedReport, read_runs


class Comparison:
    """The runs in some folders, grouped into arms. `target` is a pattern for the names of a speedrun's baselines."""

    def __init__(self, folders: list[Path], target: str | None = None) -> None:
        self.arms = arms_of(read_runs(folders))
        self.target = target
        self.bounded = [arm for arm in self.arms if arm.has_bound]
        self.evaluated = _common_evaluation([run for arm in self.bounded for run in arm.runs])

    def bound(self, arm: Arm) -> Estimate | None:
        if self.evaluated and arm.has_bound:
            return over_seeds((self.evaluated[run.name].content for run in arm.runs), "nats_per_token")
        return over_seeds((run.metrics[-1] for run in arm.runs), "valid_bound")


def _common_evaluation(runs: list[RunRecord]) -> dict[str, SavedReport]:
    """Each run's most precise `did eval` of its bound, on data that they all have one for. Empty if there is none."""
    by_data: dict[str, dict[str, SavedReport]] = defaultdict(dict)
    scored = [report for run in runs for report in run.reports if report.content.get("nats_per_token") is not None]
    for report in sorted(scored, key=lambda report: -(report.content["stderr"] or math.inf)):
        if not report.settings["as_paper"] and not report.weights_option:
            by_data[report.content.get("data_fingerprint") or report.settings["data"]][report.run.name] = report
    valid = {run.facts.valid_fingerprint for run in runs if run.facts}
    for data in sorted(by_data, key=lambda data: data not in valid):  # the runs' validation data comes first
        if len(by_data[data]) == len(runs):
            return by_data[data]
    return {}
