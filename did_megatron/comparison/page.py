"""Writes a comparison as one HTML page, with no script and nothing to fetch."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path

import jinja2

from did_megatron.comparison import plots
from did_megatron.comparison.arms import Arm, Estimate, Sampling
from did_megatron.comparison.comparison import Comparison
from did_megatron.comparison.mismatches import comparable_groups, warnings_for
from did_megatron.comparison.tables import Row, Table, tables_of
from did_megatron.console import printable
from did_megatron.evaluation.reports import attachment_path
from did_megatron.outputs import write_output
from did_megatron.recipes.keys import as_text


def template_beside(module_file: str) -> jinja2.Template:
    """The page.html of a module's package. It may include this package's head.html."""
    loader = jinja2.FileSystemLoader([Path(module_file).parent, Path(__file__).parent])
    return jinja2.Environment(loader=loader, autoescape=True).get_template("page.html")


def write_page(comparison: Comparison, path: Path) -> None:
    tables = tables_of(comparison)
    page = template_beside(__file__).render(
        arms=comparison.arms,
        warnings=warnings_for(comparison),
        tables=tables,
        groups=_ranked_groups(comparison, tables["training"]),
        runs=_runs(comparison.arms),
        plots=plots,
        first_samples=_first_samples,
    )
    write_output(path, printable(page))


def _ranked_groups(comparison: Comparison, training: Table) -> dict[str, list[tuple[Row, str]]]:
    """The table's rows, grouped by what can be compared, lowest bound first, and each with its mark."""
    row_of = dict(zip(comparison.arms, training.rows, strict=True))
    groups = {}
    for title, arms in comparable_groups(comparison).items():
        rows = sorted(map(row_of.__getitem__, arms), key=lambda row: row["bound"].mean if row["bound"] else 0)
        best = rows[0]["bound"] if len(rows) > 1 else None
        marks = ["best", *(_mark(row["bound"], best) for row in rows[1:])] if best else [""] * len(rows)
        groups[title] = list(zip(rows, marks, strict=True))
    return groups


def _mark(bound: Estimate, best: Estimate) -> str:
    is_level = bound.mean - best.mean <= 2 * math.hypot(bound.stderr or 0, best.stderr or 0)
    return "within error" if is_level else ""


def _first_samples(sampling: Sampling) -> Iterator[str]:
    path = attachment_path(sampling.reports[0].path, "samples.jsonl")
    with contextlib.suppress(FileNotFoundError, ValueError), path.open("rb") as file:
        for _ in range(2):
            yield json.loads(file.readline())["text"]


def _runs(arms: list[Arm]) -> Table:
    recipes = [arm.recipe.flat() for arm in arms]
    every = dict.fromkeys(key for recipe in recipes for key in recipe if key != "run.dir")
    differing = [key for key in every if len({as_text(recipe.get(key)) for recipe in recipes}) > 1]
    rows = []
    for run in (run for arm in arms for run in arm.runs):
        values = run.recipe.flat()
        facts = {"tokenizer": run.facts and run.facts.tokenizer.name, "hardware": run.facts and run.facts.hardware}
        keys = {key: as_text(values.get(key)) for key in ("run.seed", "data.train", *differing)}
        rows.append({"run": run.name} | facts | keys)
    return Table("each run, with the keys in which the recipes differ; seeds are averaged above", rows)
