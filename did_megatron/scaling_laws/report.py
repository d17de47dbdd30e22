"""A ladder's report: tables for the terminal, and a page that adds plots."""

from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from filelock import FileLock
from matplotlib import colormaps

from did_megatron.comparison.page import template_beside
from did_megatron.comparison.plots import as_svg, new_axes, plain_ticks
from did_megatron.console import format_table, printable, say
from did_megatron.data_pipeline.files import replace_text
from did_megatron.outputs import write_output
from did_megatron.scaling_laws.ladder import PAGE_FILE, Ladder, LadderArm, LadderPlan, fit_ladder
from did_megatron.scaling_laws.law import Fit, Point, Undetermined


class TextTable(NamedTuple):
    title: str
    rows: list[list[str]]  # the first has the columns' names
    notes: list[str]


def write_report(folder: Path, plan: LadderPlan) -> Ladder:
    """Fits the runs that have ended, and writes ladder.json and the page."""
    with FileLock(folder / ".ladder.lock"):  # so that the newest results are written last
        ladder = fit_ladder(folder, plan)
        replace_text(folder / Ladder.FILE, ladder.to_text())
        page = template_beside(__file__).render(ladder=ladder, tables=[*tables_of(ladder), _runs(ladder)], plot=_plot)
        write_output(folder / PAGE_FILE, printable(page))
    return ladder


def print_report(ladder: Ladder, folder: Path) -> None:
    for title, rows, notes in tables_of(ladder):
        table = [format_table(rows, [False] * len(rows[0]))] if len(rows) > 1 else []
        print(printable("\n".join([title, *table, *(f"  {note}" for note in notes)])), end="\n\n", flush=True)
    if ladder.unfinished:
        say(f"warning: no finite validation from {', '.join(ladder.unfinished)}")
    say(f"wrote {folder / PAGE_FILE}; `did plan RECIPE --hours H --ladder {folder}` uses the fit")


def tables_of(ladder: Ladder) -> Iterator[TextTable]:
    fits = {name: arm.fit for name, arm in ladder.arms.items() if arm.fit}
    rows = [["arm", "runs", "E", "A", "a", "B", "b", "misfit"]]
    for name, fit in fits.items():
        rows.append([name, str(len(ladder.arms[name].points)), *_coefficients(fit), f"{fit.misfit:.2%}"])
    notes = [f"{name}: no fit, since {arm.refusal}" for name, arm in ladder.arms.items() if arm.refusal]
    notes += [f"{name} has no bound, so this is its loss" for name in fits if ladder.arms[name].metric == "loss"]
    yield TextTable("bound = E + A / parameters^a + B / tokens^b, with 90% intervals", rows, notes)
    if any(ladder.arms[name].checks for name in fits):
        yield _checks(ladder, fits)
    if fits:
        yield _budgets(ladder, fits)


def _coefficients(fit: Fit) -> list[str]:
    return [f"{fit.estimate(attrgetter(name)):.3g}" for name in fit.law._fields]


def _describe(point: Point) -> list[str]:
    return [point.run, f"{point.parameters:,}", f"{point.tokens:,}", f"{point.flops:.2g}"]


def _checks(ladder: Ladder, fits: dict[str, Fit]) -> TextTable:
    rows = [["run", "parameters", "tokens", "FLOPs", "predicted", "measured", "error"]]
    notes = []
    for name, fit in fits.items():
        for point in ladder.arms[name].checks:
            try:
                bound = fit.bound(point.parameters, point.tokens)
            except Undetermined as refusal:
                notes.append(f"{point.run} measured {point.bound:.3f}, with no prediction: {refusal}")
                continue
            error = bound.value / point.bound - 1
            rows.append([*_describe(point), f"{bound:.3f}", f"{point.bound:.3f}", f"{error:+.1%}"])
    return TextTable("runs that were left out of the fit", rows, notes)


def _budgets(ladder: Ladder, fits: dict[str, Fit]) -> TextTable:
    rows = [["FLOPs", "arm", "parameters", "tokens", "bound"]]
    notes = []
    for flops in ladder.budgets:
        for name, fit in fits.items():
            try:
                best = fit.optimum(flops)
            except Undetermined as refusal:
                notes.append(f"{name} at {flops:.2g} FLOPs: no prediction, since {refusal}")
                continue
            rows.append([f"{flops:.2g}", name, f"{best.parameters:.2g}", f"{best.tokens:.2g}", f"{best.bound:.3f}"])
    return TextTable("the best size and tokens for a budget", rows, notes)


def _runs(ladder: Ladder) -> TextTable:
    rows = [["run", "parameters", "tokens", "FLOPs", "bound"]]
    for point in (point for arm in ladder.arms.values() for point in (*arm.points, *arm.checks)):
        rows.append([*_describe(point), f"{point.bound:.4f}"])
    return TextTable("each run", rows, [f"{name} has no result yet" for name in ladder.unfinished])


def _plot(arm: LadderArm) -> str:
    """Each size's runs and fitted curve against FLOPs. A star is a run that was left out of the fit."""
    axes = new_axes("FLOPs", f"validation {arm.metric}, nats a token")
    sizes = sorted({point.parameters for point in (*arm.points, *arm.checks)})
    for size, colour in zip(sizes, colormaps["viridis"](np.linspace(0.85, 0, len(sizes))), strict=True):
        for points, marker, area in ((arm.points, "o", 16), (arm.checks, "*", 90)):
            if own := [(point.flops, point.bound) for point in points if point.parameters == size]:
                flops, bounds = np.transpose(own)
                axes.scatter(flops, bounds, area, color=colour, marker=marker, label=f"{size:,}")
        if arm.fit:
            flops = np.geomspace(flops.min() / 1.5, 3 * flops.max(), 30)
            tokens = flops / arm.fit.flops_factor / size
            axes.plot(flops, arm.fit.law.bound(size, tokens), color=colour, linewidth=1)
    axes.set(xscale="log")
    plain_ticks(axes.yaxis)
    axes.legend(title="parameters", frameon=False, fontsize="small", title_fontsize="small")
    return as_svg(axes)
