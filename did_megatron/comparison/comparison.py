"""Which figures of several runs can stand side by side, and why others cannot."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from did_megatron.comparison.arms import Arm, Estimate, arms_of
from did_megatron.comparison.runs import RunRecord, SavedReport, read_runs
from did_megatron.training.run_folder import Facts


@dataclass(frozen=True)
class Comparison:
    arms: list[Arm]

    @classmethod
    def of(cls, folders: list[Path]) -> "Comparison":
        return cls(arms_of(read_runs(folders)))

    @property
    def runs(self) -> list[RunRecord]:
        return [run for arm in self.arms for run in arm.runs]

    @property
    def bounded(self) -> list[Arm]:
        return [arm for arm in self.arms if arm.recipe.objective.has_bound]

    @functools.cached_property
    def _evaluated(self) -> dict[str, SavedReport]:
        """By run, if `did eval` has measured every bound on the same data. The most precise report counts."""
        runs = [run for arm in self.bounded for run in arm.runs]
        kinds: dict[Any, dict[str, SavedReport]] = defaultdict(dict)
        scored = [(run, one) for run in runs for one in run.reports if one.content.get("nats_per_token") is not None]
        for run, report in sorted(scored, key=lambda pair: -(pair[1].content["stderr"] or 0)):
            settings = report.settings
            if not settings["as_paper"] and (settings["weights"] == "ema") == bool(run.recipe.train.ema_decay):
                kinds[report.content.get("data_fingerprint") or settings["data"]][run.name] = report
        valid = {run.facts.valid_fingerprint for run in runs if run.facts}
        whole = (kinds[data] for data in sorted(kinds, key=lambda data: data not in valid))
        return next((reports for reports in whole if len(reports) == len(runs)), {})

    @property
    def bound_source(self) -> str:
        if self._evaluated:
            return f"`did eval` on {next(iter(self._evaluated.values())).settings['data']}"
        return "the validation at its last step"

    def bound(self, arm: Arm) -> Estimate | None:
        if self._evaluated and arm.recipe.objective.has_bound:
            reports = [self._evaluated[run.name].content for run in arm.runs]
            return Estimate.over_seeds((report["nats_per_token"], report["stderr"]) for report in reports)
        return Estimate.over_seeds(
            (run.metrics[-1].get("valid_bound"), run.metrics[-1].get("valid_stderr")) for run in arm.runs
        )

    def warnings(self) -> Iterator[str]:
        def fact(read: Callable[[Facts], Any], otherwise: Callable[[Arm], Any]) -> Callable[[Arm], Any]:
            """A run may have no facts on record, and then all go by their recipes."""
            known = all(run.facts for run in self.runs)
            return lambda arm: read(facts) if known and (facts := arm.runs[0].facts) else otherwise(arm)

        def key(name: str) -> Callable[[Arm], Any]:
            return lambda arm: arm.recipe.flat()[name]

        recorded = [arm for arm in self.arms if arm.runs[0].facts]
        validated = [arm for arm in self.bounded if arm.recipe.data.valid]
        variable = [arm for arm in self.bounded if arm.recipe.data.mode == "variable"]
        judged = [arm for arm in self.arms if _judges(arm)]
        apart = "so their bounds are not comparable"
        checks: list[tuple[str, list[Arm], Callable[[Arm], Any], Callable[[Arm], Any] | None]] = [
            (
                "were trained on different data",
                self.arms,
                key("data.train"),
                fact(lambda facts: facts.train_fingerprint, key("data.train")),
            ),
            (
                f"have different tokenizers, {apart}, nor are entropies or lengths",
                recorded,
                lambda arm: _facts(arm).tokenizer.name,
                lambda arm: _facts(arm).tokenizer.model_dump_json(exclude={"name"}),
            ),
            (
                f"were validated on different data, {apart}",
                validated,
                key("data.valid"),
                fact(lambda facts: facts.valid_fingerprint, key("data.valid")),
            ),
            (f"differ in data.mode, {apart}", self.bounded, key("data.mode"), None),
            (f"differ in data.seq_len, {apart}", self.bounded, key("data.seq_len"), None),
            (f"differ in data.long_documents, {apart}", variable, key("data.long_documents"), None),
            (
                "had different hardware, so their times are not comparable",
                recorded,
                lambda arm: _facts(arm).hardware,
                None,
            ),
            ("had different judges, so their samples' perplexities are not comparable", judged, _judges, None),
        ]
        for problem, arms, label, identity in checks:
            sides = defaultdict(list)
            for arm in arms:
                sides[(identity or label)(arm)].append(arm)
            if len(sides) > 1:
                named = (f"{label(side[0])} ({', '.join(arm.name for arm in side)})" for side in sides.values())
                yield f"the runs {problem}: {' against '.join(named)}"
        for arm in self.arms:
            if not arm.recipe.objective.has_bound:
                yield f"{arm.name} is an ILM, which has no bound: compare its samples"
            elif not arm.recipe.data.valid and not self._evaluated:
                yield f"{arm.name} has no bound on held-out text: set data.valid, or run `did eval --data` on each run"


def _facts(arm: Arm) -> Facts:
    assert arm.runs[0].facts
    return arm.runs[0].facts


def _judges(arm: Arm) -> str:
    return " and ".join(sorted({sampling.judge for sampling in arm.samplings() if sampling.judge}))
