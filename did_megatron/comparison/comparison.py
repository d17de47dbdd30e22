"""Several arms, and the one measure of the bound that they all have."""

import functools
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from did_megatron.comparison.arms import Arm, Estimate, arms_of
from did_megatron.comparison.runs import RunRecord, SavedReport, read_runs


@dataclass(frozen=True)
class Comparison:
    """The arms being compared, with their bounds all taken from the same kind of measurement."""

    arms: list[Arm]
    target: str | None = None  # a pattern for the names of the arms whose best bound the others race to

    @classmethod
    def of(cls, folders: list[Path], target: str | None = None) -> "Comparison":
        return cls(arms_of(read_runs(folders)), target)

    @property
    def runs(self) -> list[RunRecord]:
        return [run for arm in self.arms for run in arm.runs]

    @property
    def bounded(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.has_bound]

    @functools.cached_property
    def evaluated(self) -> dict[str, SavedReport]:
        """Each run's most precise `did eval` report, by name. Empty unless all bounds were measured on one dataset."""
        runs = [run for arm in self.bounded for run in arm.runs]
        kinds: dict[Any, dict[str, SavedReport]] = defaultdict(dict)
        scored = [(run, one) for run in runs for one in run.reports if one.content.get("nats_per_token") is not None]
        for run, report in sorted(
            scored, key=lambda pair: -(math.inf if pair[1].content["stderr"] is None else pair[1].content["stderr"])
        ):
            settings = report.settings
            if not settings["as_paper"] and (settings["weights"] == "ema") == bool(run.recipe.train.ema_decay):
                kinds[report.content.get("data_fingerprint") or settings["data"]][run.name] = report
        valid = {run.facts.valid_fingerprint for run in runs if run.facts}
        whole = (kinds[data] for data in sorted(kinds, key=lambda data: data not in valid))
        return next((reports for reports in whole if len(reports) == len(runs)), {})

    @property
    def bound_source(self) -> str:
        if self.evaluated:
            return f"the evaluation on {next(iter(self.evaluated.values())).settings['data']}"
        return "the validation at its last step"

    def bound(self, arm: Arm) -> Estimate | None:
        if self.evaluated and arm.has_bound:
            reports = [self.evaluated[run.name].content for run in arm.runs]
            return Estimate.over_seeds((report["nats_per_token"], report["stderr"]) for report in reports)
        return Estimate.over_seeds(
            (run.metrics[-1].get("valid_bound"), run.metrics[-1].get("valid_stderr")) for run in arm.runs
        )
