"""Groups runs into arms. The runs of an arm differ only in their seed, and its metrics are their means."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from did_megatron.comparison.runs import RunRecord, SavedReport

_SEED_IN_NAME = re.compile(r"[-_,]?(?:run\.seed=|seed[-_=]?)\d+")
_ERROR_KEYS = {"nats_per_token": "stderr", "valid_bound": "valid_stderr"}  # any other metric's is NAME_stderr


class Estimate(NamedTuple):
    """A mean, and its standard error if that is known."""

    mean: float
    stderr: float | None


def over_seeds(seeds: Iterable[dict[str, Any]], name: str) -> Estimate | None:
    """Averages one of each seed's metrics. A few seeds can agree by luck, so their separate errors are a floor."""
    error_key = _ERROR_KEYS.get(name, f"{name}_stderr")
    values, errors = np.array([(seed.get(name), seed.get(error_key)) for seed in seeds], float).reshape(-1, 2).T
    if not values.size or not np.isfinite(values).all():
        return None  # a mean of the others would hide a run that diverged
    between = values.std(ddof=1) if len(values) > 1 else math.nan
    error = float(np.fmax(between, np.sqrt(np.mean(errors**2))) / math.sqrt(len(values)))
    return Estimate(float(values.mean()), error if math.isfinite(error) else None)


class Sampling(NamedTuple):
    """Each seed's report on samples that were drawn and judged in the same way."""

    options: str
    judge: str
    steps: int
    reports: list[SavedReport]

    def metric(self, name: str, source: str = "samples") -> Estimate | None:
        return over_seeds((report.content[source] for report in self.reports if source in report.content), name)

    def length_counts(self) -> np.ndarray | None:
        parts = [counts for report in self.reports if (counts := report.length_counts("samples")) is not None]
        size = max(map(len, parts), default=0)
        return np.sum([np.pad(part, (0, size - len(part))) for part in parts], 0) if parts else None


class Arm:
    """The runs that differ only in their seed."""

    def __init__(self, runs: list[RunRecord]) -> None:
        self.runs = runs
        self.recipe = runs[0].recipe
        self.facts = runs[0].facts
        self.reports = [report for run in runs for report in run.reports]
        self.has_bound = "bound" in runs[0].metrics[-1]  # asking the objective could import outside code
        stem, *others = {_without_seed(run.name) for run in runs}
        self.name = stem if stem and not others and len(runs) > 1 else ", ".join(run.name for run in runs)

    def is_called(self, pattern: str) -> bool:
        """Whether a shell pattern matches the first run's name, with or without its seed."""
        return fnmatchcase(self.runs[0].name, pattern) or fnmatchcase(_without_seed(self.runs[0].name), pattern)

    def curves(self, key: str, metric: str) -> np.ndarray:
        """[seeds, points] of `key`, at the steps where `metric` is finite for every seed."""
        logged = (run.series("step")[np.isfinite(run.series(metric))] for run in self.runs)
        steps = functools.reduce(np.intersect1d, logged)
        return np.array([run.series(key)[np.isin(run.series("step"), steps)] for run in self.runs])

    @functools.cached_property
    def samplings(self) -> list[Sampling]:
        """The reports on samples, grouped by their settings. If a run has two in a group, the larger one counts."""
        groups: dict[tuple[str, str, int], dict[str, SavedReport]] = defaultdict(dict)
        sampled = [report for report in self.reports if "samples" in report.content]
        for report in sorted(sampled, key=lambda report: (report.settings["samples"], "data" in report.content)):
            given = report.settings["sampling"] | report.weights_option
            steps = report.content.get("sampling_steps", given.pop("steps", 128))
            if (grid := report.content.get("sampling_grid", "uniform")) != "uniform":
                given["grid"] = grid
            options = " ".join(f"{name}={value}" for name, value in sorted(given.items()))
            groups[options, report.settings["judge"] or "", steps][report.run.name] = report
        return [Sampling(*key, [runs[name] for name in sorted(runs)]) for key, runs in sorted(groups.items())]

    def real_lengths(self) -> np.ndarray | None:
        return next((counts for report in self.reports if (counts := report.length_counts("data")) is not None), None)


def arms_of(runs: list[RunRecord]) -> list[Arm]:
    """Groups runs into arms. A run that repeats a seed is no new evidence, so it starts another arm."""
    groups: list[tuple[Any, list[RunRecord]]] = []
    for run in runs:
        facts = run.facts and (run.facts.parameters, run.facts.train_fingerprint, run.facts.valid_fingerprint)
        # Nulls are left out, since an older run lacks the keys that a plug-in has gained.
        values = run.recipe.flat() | {"run.dir": None, "run.seed": None}
        kind = ({key: value for key, value in values.items() if value is not None}, run.step, facts)
        for other, members in groups:
            if other == kind and all(member.recipe.run.seed != run.recipe.run.seed for member in members):
                members.append(run)
                break
        else:
            groups.append((kind, [run]))
    return [Arm(members) for _, members in groups]


def _without_seed(name: str) -> str:
    return _SEED_IN_NAME.sub("", name).strip(",")
