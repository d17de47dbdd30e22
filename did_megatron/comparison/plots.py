"""A comparison's plots, as SVG. They hold no user's text, which could be read as markup or as maths."""

import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from did_megatron.comparison.arms import Arm, Sampling
from did_megatron.comparison.comparison import Comparison
from did_megatron.evaluation.lengths import cumulative_shares

# Okabe and Ito's, which stay apart for colour-blind readers, and then some more.
_COLOURS = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#000000",
    "#7b3294",
    "#8c510a",
    "#a6b800",
)
_MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"), ("*", "★"), ("P", "✚"))
REAL_COLOUR = "#999999"
_MOST_POINTS, _MOST_MARKED_POINTS, _MOST_LENGTH_PLOTS = 400, 25, 4


def style_of(number: int) -> tuple[str, str, str]:
    """An arm's colour, its marker, and that marker as a character."""
    return _COLOURS[number % len(_COLOURS)], *_MARKERS[number % len(_MARKERS)]


def bound_plots(comparison: Comparison) -> Iterator[str]:
    """Plots the validation bound against steps, FLOPs and time. If no run has one, the training bound stands in."""
    runs = [run for arm in comparison.bounded for run in arm.runs]
    key = "valid_bound" if any(np.isfinite(run.series("valid_bound")).any() for run in runs) else "bound"
    label = f"{'validation' if key == 'valid_bound' else 'training'} bound, nats a token"
    longest = max((run.series("seconds")[-1] for run in runs), default=0)
    unit, seconds = ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60) if longest > 180 else ("seconds", 1)
    for x_key, x_label, scale in (
        ("step", "steps", 1),
        ("flops", "FLOPs", 1),
        ("seconds", f"{unit} of training", seconds),
    ):
        axes = _axes(x_label, label)
        for number, arm in enumerate(comparison.arms):
            if not (curves := _curves(arm, x_key, key)):
                continue
            x, y = np.mean([x for x, _ in curves], 0) / scale, np.array([y for _, y in curves])
            colour, marker, _ = style_of(number)
            axes.plot(x, y.mean(0), color=colour, marker=marker if len(x) <= _MOST_MARKED_POINTS else "", markersize=4)
            axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.2, linewidth=0)
        axes.set_xlim(left=0)
        if axes.lines:
            yield _svg(axes)


def _curves(arm: Arm, x_key: str, y_key: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each seed's x and y values, at the steps where all seeds have a value."""
    logged = [set(run.series("step")[np.isfinite(run.series(y_key))].tolist()) for run in arm.runs]
    steps = sorted(set.intersection(*logged))
    steps = steps[:: -(1 + len(steps) // _MOST_POINTS)]
    chosen = [np.isin(run.series("step"), steps) for run in arm.runs] if steps else []
    return [(run.series(x_key)[own], run.series(y_key)[own]) for run, own in zip(arm.runs, chosen, strict=False)]


def sample_plots(comparison: Comparison) -> Iterator[str]:
    metrics = {"generative_perplexity": "perplexity under the judge", "entropy": "entropy, bits"}
    for (name, label), timed in itertools.product(metrics.items(), (False, True)):
        axes, ticks = _axes("seconds a sample" if timed else "sampling steps", label), set()
        for number, arm in enumerate(comparison.arms):
            colour, marker, _ = style_of(number)
            for _, alike in itertools.groupby(arm.samplings(), lambda one: (one.options, one.judge)):
                if points := [point for one in alike if (point := _point(one, name, timed))]:
                    x, y, error = zip(*points, strict=True)
                    axes.errorbar(x, y, error, color=colour, marker=marker, markersize=4, capsize=2)
                    ticks |= set(x)
        if not ticks:
            continue
        reals = (one.metric(name, "data") for arm in comparison.arms for one in arm.samplings())
        for value in {real.mean for real in reals if real}:
            axes.axhline(value, color=REAL_COLOUR, linestyle="--")
        _log_scale(axes, "x")
        if not timed:
            axes.xaxis.set_major_locator(ticker.FixedLocator(sorted(ticks), nbins=8))
        if name != "entropy":
            _log_scale(axes, "y")
        yield _svg(axes)


def _point(sampling: Sampling, name: str, timed: bool) -> tuple[float, float, float] | None:
    metric, seconds = sampling.metric(name), sampling.metric("seconds_each")
    if not metric or (timed and not seconds):
        return None
    return seconds.mean if timed and seconds else sampling.steps, metric.mean, metric.stderr or 0


def length_plots(comparison: Comparison) -> Iterator[str]:
    """Plots the length distribution for each number of steps, or for a few from the least to the most.

    There are no plots if every arm has a fixed length.
    """
    if all(arm.recipe.data.mode == "fixed" for arm in comparison.arms):
        return
    made = [
        (one.steps, number, counts)
        for number, arm in enumerate(comparison.arms)
        for one in arm.samplings()
        if (counts := one.length_counts()) is not None
    ]
    real = {tuple(counts) for arm in comparison.arms if (counts := arm.real_lengths()) is not None}
    size = 1 + max(map(len, [*real, *(counts for *_, counts in made)]), default=0)
    every = sorted({steps for steps, *_ in made})
    for index in np.linspace(0, len(every) - 1, min(len(every), _MOST_LENGTH_PLOTS)).round().astype(int):
        axes = _axes(f"length in tokens, after {every[index]:,} steps", "share that is at most this long")
        lines = [(np.array(counts), REAL_COLOUR, 4.0) for counts in real]
        lines += [(counts, style_of(number)[0], 1.5) for steps, number, counts in made if steps == every[index]]
        for counts, colour, width in lines:
            axes.step(np.arange(size), cumulative_shares(counts, size), where="post", color=colour, linewidth=width)
        yield _svg(axes)


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(4.2, 3.2), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _log_scale(axes: Axes, which: str) -> None:
    """Makes an axis logarithmic, with plain numbers as ticks and enough of them on a short range."""
    options: dict[str, Any] = {f"{which}scale": "log"}
    axes.set(**options)
    axis = axes.xaxis if which == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    wide = ticker.LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,))
    axis.set_major_locator(wide if high / low > 5 else ticker.MaxNLocator(5))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_locator(ticker.NullLocator())


def _svg(axes: Axes) -> str:
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    markup = "<svg" + text.getvalue().partition("<svg")[2]
    label = f"{axes.get_ylabel()}, against {axes.get_xlabel()}"
    return re.sub(r' xmlns(:\w+)?="[^"]*"', "", markup).replace("<svg", f'<svg role="img" aria-label="{label}"', 1)
