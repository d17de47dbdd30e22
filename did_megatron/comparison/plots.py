"""A comparison's plots, as SVG. They hold no user's text, which matplotlib could read as markup or as maths."""

import io
import itertools
import re
from collections.abc import Iterator

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from did_megatron.comparison.arms import Arm
from did_megatron.evaluation.lengths import cumulative_shares

_COLOURS = [to_hex(colour) for colour in matplotlib.color_sequences["petroff8"]]  # for colour-blind readers too
_MARKERS = (("o", "●"), ("s", "■"), ("^", "▲"), ("D", "◆"), ("v", "▼"), ("*", "★"), ("P", "✚"))
_REAL_COLOUR = "#bbbbbb"


def style_of(number: int) -> tuple[str, str, str]:
    """An arm's colour, its marker, and that marker as a character."""
    return _COLOURS[number % len(_COLOURS)], *_MARKERS[number % len(_MARKERS)]


def bound_plots(arms: list[Arm]) -> Iterator[str]:
    """Plots the validation bound against steps, FLOPs and time. If no run has one, it plots the training bound."""
    is_validated = any(arm.curves("step", "valid_bound").size for arm in arms)
    metric, kind = ("valid_bound", "validation") if is_validated else ("bound", "training")
    for key, label in (("step", "steps"), ("flops", "FLOPs"), ("minutes", "minutes of training")):
        axes = new_axes(label, f"{kind} bound, nats a token")
        for number, arm in enumerate(arms):
            x = arm.curves(key, metric).mean(0)
            kept = slice(None, None, -(1 + len(x) // 400))  # at most 400 points, with the last among them
            y = arm.curves(metric, metric)[:, kept]
            colour, marker, _ = style_of(number)
            axes.plot(x[kept], y.mean(0), color=colour, marker=marker if len(x) <= 25 else "", markersize=4)
            axes.fill_between(x[kept], y.min(0), y.max(0), color=colour, alpha=0.2, linewidth=0)
        axes.set_xlim(left=0)
        if any(np.size(line.get_xdata()) for line in axes.lines):
            yield as_svg(axes)


def sample_plots(arms: list[Arm]) -> Iterator[str]:
    """Plots the samples' perplexity and entropy against sampling steps and against time."""
    metrics = {"generative_perplexity": "perplexity under the judge", "entropy": "entropy, bits"}
    for (name, label), timed in itertools.product(metrics.items(), (False, True)):
        axes = new_axes("seconds a sample" if timed else "sampling steps", label)
        for number, arm in enumerate(arms):
            colour, marker, _ = style_of(number)
            for _, samplings in itertools.groupby(arm.samplings, lambda one: (one.options, one.judge)):
                pairs = ((one.metric("seconds_each") if timed else [one.steps], one.metric(name)) for one in samplings)
                if points := [(x[0], y.mean, y.stderr or 0) for x, y in pairs if x and y]:
                    axes.errorbar(*np.transpose(points), color=colour, marker=marker, markersize=4, capsize=2)
        if not axes.lines:
            continue
        for value in {real.mean for arm in arms for one in arm.samplings if (real := one.metric(name, "data"))}:
            axes.axhline(value, color=_REAL_COLOUR, linestyle="--")
        axes.set(xscale="log", yscale="linear" if name == "entropy" else "log")
        plain_ticks(axes.xaxis)
        plain_ticks(axes.yaxis)
        yield as_svg(axes)


def length_plots(arms: list[Arm]) -> Iterator[str]:
    """Plots the distribution of lengths for up to four numbers of sampling steps, unless all lengths are fixed."""
    if all(arm.recipe.data.mode == "fixed" for arm in arms):
        return
    sampled = [
        (sampling.steps, style_of(number)[0], counts)
        for number, arm in enumerate(arms)
        for sampling in arm.samplings
        if (counts := sampling.length_counts()) is not None
    ]
    real = {tuple(counts) for arm in arms if (counts := arm.real_lengths()) is not None}
    size = 1 + max(map(len, [*real, *(counts for *_, counts in sampled)]), default=0)
    every = sorted({steps for steps, *_ in sampled})
    for index in np.linspace(0, len(every) - 1, min(len(every), 4)).round().astype(int):
        axes = new_axes(f"length in tokens, after {every[index]:,} steps", "share that is at most this long")
        lines = [(np.array(counts), _REAL_COLOUR, 4.0) for counts in real]
        lines += [(counts, colour, 1.5) for steps, colour, counts in sampled if steps == every[index]]
        for counts, colour, width in lines:
            axes.step(np.arange(size), cumulative_shares(counts, size), where="post", color=colour, linewidth=width)
        yield as_svg(axes)


def new_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(4.2, 3.2), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def plain_ticks(axis: Axis) -> None:
    """Labels an axis with plain numbers. A logarithmic axis would get only powers of ten."""
    low, high = axis.get_view_interval()
    is_wide = axis.get_scale() == "log" and high > 5 * low
    wide = ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,))
    axis.set_major_locator(wide if is_wide else ticker.MaxNLocator(5))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axis.set_minor_locator(ticker.NullLocator())


def as_svg(axes: Axes) -> str:
    text = io.StringIO()
    figure = axes.get_figure(root=True)
    assert figure
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    label = f"{axes.get_ylabel()}, against {axes.get_xlabel()}"
    return re.sub(
        r' xmlns(:\w+)?="[^"]*"', "", f'<svg role="img" aria-label="{label}"{text.getvalue().split("<svg")[1]}'
    )
