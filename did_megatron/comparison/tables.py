"""A comparison's tables, for the terminal, for JSON and for the page."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from did_megatron.comparison.arms import Arm, Estimate
from did_megatron.comparison.comparison import Comparison
from did_megatron.comparison.runs import RunRecord, SavedReport
from did_megatron.comparison.speedrun import Cost, cost_to_reach, target_of
from did_megatron.evaluation import ANSWER_DRAWS, CORPUS_DRAWS
from did_megatron.evaluation.lengths import length_distance
from did_megatron.evaluation.perplexity_sets import PERPLEXITY_SETS

_ERRORS = "± is a standard error"


class Column(NamedTuple):
    key: str
    title: str
    form: str = ""  # of a number


@dataclass(frozen=True)
class Table:
    """A named table with a note, which gives its rows as text or as JSON records."""

    name: str
    note: str
    columns: list[Column]
    rows: list[dict[str, Any]]  # by key: text, a number, an estimate or None

    @classmethod
    def of(cls, name: str, note: str, columns: list[Column], rows: list[dict[str, Any]]) -> "Table":
        """Builds a table, leaving out the columns that are empty."""
        filled = [column for column in columns if any(row[column.key] not in (None, "") for row in rows)]
        return cls(name, note, filled, rows)

    def texts(self) -> list[list[str]]:
        body = [[_text(row[column.key], column.form) for column in self.columns] for row in self.rows]
        return [[column.title for column in self.columns], *body]

    def records(self) -> list[dict[str, Any]]:
        def pairs(key: str, value: Any) -> dict[str, Any]:
            return {key: value.mean, f"{key}_stderr": value.stderr} if isinstance(value, Estimate) else {key: value}

        return [{name: part for item in row.items() for name, part in pairs(*item).items()} for row in self.rows]


def _text(value: Any, form: str) -> str:
    if isinstance(value, Estimate):
        return f"{value.mean:{form}}" + ("" if value.stderr is None else f" ± {value.stderr:{form}}")
    return "-" if value is None else f"{value:{form}}"


def tables_of(comparison: Comparison) -> list[Table]:
    tables = (make(comparison) for make in (_training, _speedrun, _samples, _tasks))
    return [table for table in tables if table.rows]


def speed_of(arm: Arm) -> Estimate | None:
    """An arm's clean tokens a second, from each run's median, which leaves out the first steps that compile."""
    return arm.estimate(lambda run: float(np.median(run.series("clean_tokens_per_second"))))


def _mean(estimate: Estimate | None) -> float | None:
    return estimate.mean if estimate else None


def _training(comparison: Comparison) -> Table:
    columns = [
        Column("run", "run"),
        Column("objective", "objective"),
        Column("seeds", "seeds", ","),
        Column("parameters", "parameters", ","),
        Column("steps", "steps", ","),
        Column("flops", "FLOPs", ".2e"),
        Column("minutes", "minutes", ",.1f"),
        Column("tokens_per_second", "tokens/s", ",.0f"),
        Column("bound", "bound", ".3f"),
    ]
    rows = [
        {
            "run": arm.name,
            "objective": arm.recipe.objective.name,
            "seeds": len(arm.runs),
            "parameters": facts.parameters if (facts := arm.runs[0].facts) else None,
            "steps": arm.runs[0].step,
            "flops": _mean(arm.estimate(lambda run: run.series("flops")[-1])),
            "minutes": _mean(arm.estimate(lambda run: run.series("seconds")[-1] / 60)),
            "tokens_per_second": speed_of(arm),
            "bound": comparison.bound(arm),
        }
        for arm in comparison.arms
    ]
    return Table.of(
        "training", f"the bound is in nats a token, from {comparison.bound_source}; {_ERRORS}", columns, rows
    )


def _speedrun(comparison: Comparison) -> Table:
    if not (target := target_of(comparison)):
        return Table("speedrun", "", [], [])
    columns = [
        Column("run", "run"),
        Column("steps", "steps", ",.0f"),
        Column("flops", "FLOPs", ".2e"),
        Column("minutes", "minutes", ",.1f"),
        Column("steps_share", "of its steps", ".0%"),
        Column("flops_share", "of its FLOPs", ".0%"),
        Column("minutes_share", "of its time", ".0%"),
    ]
    rows = []
    for arm in comparison.bounded:
        row: dict[str, Any] = dict.fromkeys(column.key for column in columns) | {"run": arm.name}
        if cost := cost_to_reach(arm, target.bound):
            for name, own, whole in zip(Cost._fields, cost, target.cost, strict=True):
                row |= {name: own, f"{name}_share": own / whole}
        rows.append(row)
    note = f"the cost up to the first validation at or below {target.bound:.3f}, the best of {target.name}"
    return Table.of("speedrun", f"{note}; - is not reached", columns, rows)


def _samples(comparison: Comparison) -> Table:
    columns = [
        Column("run", "run"),
        Column("options", "options"),
        Column("steps", "steps", ","),
        Column("network_calls", "calls", ",.0f"),
        Column("seeds", "seeds", ","),
        Column("generative_perplexity", "perplexity", ",.1f"),
        Column("entropy", "entropy", ".2f"),
        Column("length", "length", ",.1f"),
        Column("length_distance", "off by", ",.1f"),
        Column("seconds_each", "seconds", ".3f"),
    ]
    metrics, rows, real_rows = ("generative_perplexity", "entropy", "length"), [], []
    judges = sorted({one.judge for arm in comparison.arms for one in arm.samplings() if one.judge})
    for arm in comparison.arms:
        real = arm.real_lengths()
        for sampling in arm.samplings():
            judge = f" judge={sampling.judge or 'none'}" * (len(judges) > 1)
            counts = sampling.length_counts()
            distance = None if counts is None or real is None else length_distance(counts, real)
            row = {"run": arm.name, "options": (sampling.options + judge).strip(), "steps": sampling.steps}
            row |= {"seeds": len(sampling.reports), "length_distance": distance}
            rows.append(
                row
                | {name: _mean(sampling.metric(name)) for name in ("network_calls", "seconds_each")}
                | {name: sampling.metric(name) for name in metrics}
            )
            if source := next((one.content["data"] for one in sampling.reports if "data" in one.content), None):
                empty = dict.fromkeys(column.key for column in columns) | {"run": "real text", "options": judge.strip()}
                own = {
                    name: Estimate.over_seeds([(source.get(name), source.get(f"{name}_stderr"))]) for name in metrics
                }
                real_rows += [empty | own] if empty | own not in real_rows else []
    note = f"perplexity is under {' or '.join(judges)}; " * bool(judges)
    note += "calls are of the network, for a batch; "
    note += "entropy is in bits; lengths are off by this many tokens from real text's; seconds are for one sample"
    return Table.of("samples", note, columns, rows + real_rows)


def _tasks(comparison: Comparison) -> Table:
    columns = [
        Column("task", "task"),
        Column("figure", "figure"),
        Column("run", "run"),
        Column("seeds", "seeds", ","),
        Column("value", "value", ",.4f"),
    ]
    rows = sorted(
        (row for arm in comparison.arms for row in _task_rows(arm)), key=lambda row: (row["task"], row["figure"])
    )
    return Table.of("tasks", "from did eval --tasks, with any options that were not its defaults", columns, rows)


def _task_rows(arm: Arm) -> Iterator[dict[str, Any]]:
    found: dict[tuple[str, str], dict[str, tuple[float | None, float | None]]] = defaultdict(dict)
    for run in arm.runs:
        for report in run.reports:
            for task, metrics in report.content.get("tasks", {}).items():
                label = " ".join(
                    [task, *(f"{name}={value}" for name, value in _task_options(run, report, task).items())]
                )
                for name in (
                    name for name in metrics if not name.endswith("stderr") and isinstance(metrics[name], float)
                ):
                    error = metrics.get("stderr" if name == "nats_per_token" else f"{name}_stderr")
                    found[label, name][run.name] = metrics[name], error
    for (task, name), seeds in found.items():
        yield {
            "task": task,
            "figure": name,
            "run": arm.name,
            "seeds": len(seeds),
            "value": Estimate.over_seeds(seeds.values()),
        }


def _task_options(run: RunRecord, report: SavedReport, task: str) -> dict[str, Any]:
    """Whatever was asked of `did eval` that bears on a task's figures, and is not the default."""
    settings, is_corpus = report.settings, task in PERPLEXITY_SETS
    defaults = {"limit": None, "shots": None, "draws": CORPUS_DRAWS if is_corpus else ANSWER_DRAWS, "seed": 0}
    options = {name: settings[name] for name, usual in defaults.items() if settings.get(name) not in (None, usual)}
    options |= run.weights_option(report)
    if not is_corpus:
        options |= dict(sorted(settings["sampling"].items()))
    # A task from a YAML file is reported under the name that the file gives it.
    asked = settings.get("tasks", {})
    sources = [task] if task in asked else [name for name in asked if name.endswith((".yaml", ".yml"))]
    files = [file for name in sources for file in (name, asked[name]) if file and file != task]
    return options | ({"from": ",".join(files)} if files else {})
