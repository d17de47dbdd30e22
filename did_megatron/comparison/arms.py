"""Groups runs that differ only in their seed into arms, whose metrics are means over the seeds."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from did_megatron.comparison.runs import RunRecord, SavedReport
from did_megatron.recipes.schema import Recipe

DEFAULT_STEPS = 128
_SEED_IN_NAME = re.compile(r"[-_,]?(?:run\.seed=|seed[-_=]?)\d+")


class Estimate(NamedTuple):
    """A mean, and its standard error if that is known."""

    mean: float
    stderr: float | None

    @classmethod
    def over_seeds(cls, metrics: Iterable[tuple[float | None, float | None]]) -> "Estimate | None":
        """Pools each seed's value and error. A few seeds can agree by luck, so their own errors are a floor."""
        pairs = list(metrics)
        if not pairs or any(value is None or not math.isfinite(value) for value, _ in pairs):
            return None  # a mean of the others would hide a run that diverged
        values, errors = np.array(pairs, dtype=float).T
        between = values.std(ddof=1) if len(values) > 1 else math.nan
        error = float(np.fmax(between, np.sqrt(np.mean(errors**2))) / math.sqrt(len(values)))
        return cls(float(values.mean()), error if math.isfinite(error) else None)


@dataclass(frozen=True)
class Sampling:
    """The reports of an arm's seeds on samples that were drawn and judged in one way."""

    steps: int
    options: str  # any others that were given
    judge: str | None
    reports: list[SavedReport]

    def metric(self, name: str, whose: str = "samples") -> Estimate | None:
        parts = [report.content[whose] for report in self.reports if whose in report.content]
        return Estimate.over_seeds((part.get(name), part.get(f"{name}_stderr")) for part in parts)

    def length_counts(self) -> np.ndarray | None:
        parts = [counts for report in self.reports if (counts := report.length_counts("samples")) is not None]
        size = max(map(len, parts), default=0)
        return np.sum([np.pad(part, (0, size - len(part))) for part in parts], 0) if parts else None


@dataclass(frozen=True)
class Arm:
    """The runs that differ only in their seed."""

    runs: list[RunRecord]

    @property
    def name(self) -> str:
        names = [run.name for run in self.runs]
        stems = {_SEED_IN_NAME.sub("", name).strip(",") for name in names}
        return stems.pop() if len(names) > 1 and len(stems) == 1 and all(stems) else ", ".join(names)

    def is_called(self, pattern: str) -> bool:
        """Whether a shell pattern fits its first run's name, with or without the seed."""
        name = self.runs[0].name
        return fnmatchcase(name, pattern) or fnmatchcase(_SEED_IN_NAME.sub("", name).strip(","), pattern)

    @property
    def recipe(self) -> Recipe:
        return self.runs[0].recipe

    @property
    def has_bound(self) -> bool:
        """Whether the arm's objective has an ELBO. It is read from the log, so no outside objective is imported."""
        return "bound" in self.runs[0].metrics[-1]

    def estimate(self, metric: Callable[[RunRecord], float]) -> Estimate | None:
        return Estimate.over_seeds((metric(run), None) for run in self.runs)

    def samplings(self) -> list[Sampling]:
        """The arm's sample reports, grouped by setting. Of a run's two in a group, the one with more samples counts."""
        groups: dict[tuple[str, str, int], dict[str, SavedReport]] = defaultdict(dict)
        sampled = [(run, report) for run in self.runs for report in run.reports if "samples" in report.content]
        for run, report in sorted(sampled, key=lambda pair: (pair[1].settings["samples"], "data" in pair[1].content)):
            given = dict(report.settings["sampling"])
            steps = report.content.get("sampling_steps", given.pop("steps", DEFAULT_STEPS))
            if (grid := report.content.get("sampling_grid", "uniform")) != "uniform":
                given["grid"] = grid
            given |= run.weights_option(report)
            options = " ".join(f"{name}={value}" for name, value in sorted(given.items()))
            groups[options, report.settings["judge"] or "", steps][run.name] = report
        return [
            Sampling(steps, options, judge or None, [own[name] for name in sorted(own)])
            for (options, judge, steps), own in sorted(groups.items())
        ]

    def real_lengths(self) -> np.ndarray | None:
        counts = (report.length_counts("data") for run in self.runs for report in run.reports)
        return next((one for one in counts if one is not None), None)


def arms_of(runs: list[RunRecord]) -> list[Arm]:
    """Groups runs into arms. A run that repeats a seed is no new evidence, so it starts another arm."""
    groups: list[tuple[Any, list[RunRecord]]] = []
    for run in runs:
        facts = (
            run.facts.model_dump(include={"parameters", "train_fingerprint", "valid_fingerprint"})
            if run.facts
            else None
        )
        values = run.recipe.flat() | {"run.dir": None, "run.seed": None}
        # An older run lacks a plug-in's newer keys, which are null.
        kind = {key: value for key, value in values.items() if value is not None}, run.step, facts
        for other, members in groups:
            if other == kind and all(member.recipe.run.seed != run.recipe.run.seed for member in members):
                members.append(run)
                break
        else:
            groups.append((kind, [run]))
    return [Arm(members) for _, members in groups]
