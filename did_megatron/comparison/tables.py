"""A comparison's tables, for the terminal, for JSON and for the page."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from did_megatron.comparison.arms import Arm, Estimate, over_seeds
from did_megatron.comparison.comparison import Comparison
from did_megatron.comparison.runs import SavedReport
from did_megatron.comparison.speedrun import first_to_reach, target_of
from did_megatron.evaluation import ANSWER_DRAWS, CORPUS_DRAWS
from did_megatron.evaluation.lengths import length_distance
from did_megatron.evaluation.perplexity_sets import PERPLEXITY_SETS

Row = dict[str, Any]  # each value is text, a number, an estimate or None

# The title and format of each numeric column. Any other column holds text, and its key is its title.
_NUMBERS = {
    "seeds": ("seeds", ","),
    "parameters": ("parameters", ","),
    "steps": ("steps", ",.0f"),
    "flops": ("FLOPs", ".2e"),
    "minutes": ("minutes", ",.1f"),
    "tokens_per_second": ("tokens/s", ",.0f"),
    "bound": ("bound", ".3f"),
    "steps_share": ("of its steps", ".0%"),
    "flops_share": ("of its FLOPs", ".0%"),
    "minutes_share": ("of its time", ".0%"),
    "network_calls": ("calls", ",.0f"),
    "generative_perplexity": ("perplexity", ",.1f"),
    "entropy": ("entropy", ".2f"),
    "length": ("length", ",.1f"),
    "length_distance": ("off by", ",.1f"),
    "seconds_each": ("seconds", ".3f"),
    "value": ("value", ",.4f"),
}


class Column(NamedTuple):
    key: str
    title: str
    number_format: str

    def text(self, row: Row) -> str:
        value = row[self.key]
        numbers = value if isinstance(value, Estimate) else [value]
        return " ± ".join(f"{number:{self.number_format}}" for number in numbers if number is not None) or "-"


class Table(NamedTuple):
    """Rows that all have the same keys, and a note that explains them."""

    note: str
    rows: list[Row]

    def columns(self) -> list[Column]:
        """The columns that are not empty."""
        keys = (key for key in self.rows[0] if any(row[key] not in (None, "") for row in self.rows))
        return [Column(key, *_NUMBERS.get(key, (key, ""))) for key in keys]

    def records(self) -> list[Row]:
        """The rows for JSON, in which an estimate becomes KEY and KEY_stderr."""
        records = [dict(row) for row in self.rows]
        for record, row in zip(records, self.rows, strict=True):
            for key, value in row.items():
                if isinstance(value, Estimate):
                    record |= {key: value.mean, f"{key}_stderr": value.stderr}
        return records


def tables_of(comparison: Comparison) -> dict[str, Table]:
    tasks = sorted((row for arm in comparison.arms for row in _task_rows(arm)), key=lambda r: (r["task"], r["figure"]))
    tables = {
        "training": _training(comparison),
        "speedrun": _speedrun(comparison),
        "samples": _samples(comparison.arms),
        "tasks": Table("from did eval --tasks, with any options that were not its defaults", tasks),
    }
    return {name: table for name, table in tables.items() if table and table.rows}


def _mean(estimate: Estimate | None) -> float | None:
    return estimate.mean if estimate else None


def _training(comparison: Comparison) -> Table:
    rows = []
    for arm in comparison.arms:
        totals = [{key: run.series(key)[-1] for key in ("flops", "minutes")} for run in arm.runs]
        # The median ignores the first steps, which compile.
        speeds = [{"speed": np.median(run.series("clean_tokens_per_second"))} for run in arm.runs]
        row = {
            "run": arm.name,
            "objective": arm.recipe.objective.name,
            "seeds": len(arm.runs),
            "parameters": arm.facts and arm.facts.parameters,
            "steps": arm.runs[0].step,
            "flops": _mean(over_seeds(totals, "flops")),
            "minutes": _mean(over_seeds(totals, "minutes")),
            "tokens_per_second": over_seeds(speeds, "speed"),
            "bound": comparison.bound(arm),
        }
        rows.append(row)
    report = next(iter(comparison.evaluated.values()), None)
    source = f"the evaluation on {report.settings['data']}" if report else "the validation at its last step"
    return Table(f"the bound is in nats a token, from {source}; ± is a standard error", rows)


def _speedrun(comparison: Comparison) -> Table | None:
    if not (target := target_of(comparison)):
        return None
    rows = []
    for arm in comparison.bounded:
        point = first_to_reach(arm, target.bound)
        costs = {key: point and getattr(point, key) for key in ("steps", "flops", "minutes")}
        shares = {f"{key}_share": cost and cost / getattr(target, key) for key, cost in costs.items()}
        rows.append({"run": arm.name} | costs | shares)
    note = f"the cost up to the first validation at or below {target.bound:.3f}, the best of {target.arm}"
    return Table(f"{note}; - is not reached", rows)


def _samples(arms: list[Arm]) -> Table:
    metrics = ("generative_perplexity", "entropy", "length")
    judges = sorted({sampling.judge for arm in arms for sampling in arm.samplings if sampling.judge})
    rows = []
    real_rows = []
    for arm in arms:
        real = arm.real_lengths()
        for sampling in arm.samplings:
            judge = f"judge={sampling.judge or 'none'}" if len(judges) > 1 else ""
            counts = sampling.length_counts()
            row: Row = {
                "run": arm.name,
                "options": f"{sampling.options} {judge}".strip(),
                "steps": sampling.steps,
                "network_calls": _mean(sampling.metric("network_calls")),
                "seeds": len(sampling.reports),
                **{name: sampling.metric(name) for name in metrics},
                "length_distance": None if counts is None or real is None else length_distance(counts, real),
                "seconds_each": _mean(sampling.metric("seconds_each")),
            }
            rows.append(row)
            if data := [report.content["data"] for report in sampling.reports if "data" in report.content]:
                real_row = dict.fromkeys(row) | {"run": "real text", "options": judge}
                real_row |= {name: over_seeds(data[:1], name) for name in metrics}
                if real_row not in real_rows:
                    real_rows.append(real_row)
    note = f"perplexity is under {' or '.join(judges)}; " if judges else ""
    note += "calls are of the network, for a batch; entropy is in bits; "
    note += "lengths are off by this many tokens from real text's; seconds are for one sample"
    return Table(note, rows + real_rows)


def _task_rows(arm: Arm) -> Iterator[Row]:
    found: dict[tuple[str, str], dict[str, Row]] = defaultdict(dict)  # each run's metrics, by task and metric
    for report in arm.reports:
        for task, metrics in report.content.get("tasks", {}).items():
            label = " ".join([task, *(f"{name}={value}" for name, value in _task_options(report, task).items())])
            for name, value in metrics.items():
                if isinstance(value, float) and not name.endswith("stderr"):
                    found[label, name][report.run.name] = metrics
    for (task, name), seeds in found.items():
        value = over_seeds(seeds.values(), name)
        yield {"task": task, "figure": name, "run": arm.name, "seeds": len(seeds), "value": value}


def _task_options(report: SavedReport, task: str) -> dict[str, Any]:
    """The options of `did eval` that affect a task's metrics and were not left at their defaults."""
    settings = report.settings
    is_corpus = task in PERPLEXITY_SETS
    defaults = {"limit": None, "shots": None, "draws": CORPUS_DRAWS if is_corpus else ANSWER_DRAWS, "seed": 0}
    options = {name: settings[name] for name, usual in defaults.items() if settings.get(name) not in (None, usual)}
    options |= report.weights_option
    if not is_corpus:
        options |= dict(sorted(settings["sampling"].items()))
    # A task from a YAML file is reported under the name that the file gives it.
    asked = settings.get("tasks", {})
    sources = [task] if task in asked else [name for name in asked if name.endswith((".yaml", ".yml"))]
    files = [file for name in sources for file in (name, asked[name]) if file and file != task]
    return options | ({"from": ",".join(files)} if files else {})
