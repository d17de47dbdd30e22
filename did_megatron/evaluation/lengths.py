"""How long samples are, beside real text. Lengths come as counts: entry n is how many texts have n tokens."""

import io

import numpy as np


def cumulative_shares(counts: np.ndarray, size: int) -> np.ndarray:
    return np.pad(counts, (0, size - len(counts))).cumsum() / counts.sum()


def length_distance(counts: np.ndarray, others: np.ndarray) -> float:
    """The earth mover's distance, in tokens: the area between the two cumulative distributions."""
    size = max(len(counts), len(others))
    return float(np.abs(cumulative_shares(counts, size) - cumulative_shares(others, size)).sum())


def plot_lengths(samples: np.ndarray, data: np.ndarray | None) -> bytes:
    """Plots the cumulative length distributions of the samples and any data, and returns the PNG."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    title = "Lengths of samples"
    if data is not None:
        axes.ecdf(np.arange(len(data)), data, label=f"data ({data.sum():,})", color="0.6", linewidth=3)
        title = f"Lengths of samples and data: {length_distance(samples, data):.1f} tokens apart"
    axes.ecdf(np.arange(len(samples)), samples, label=f"samples ({samples.sum():,})", color="tab:blue")
    axes.set(title=title, xlabel="length in tokens", ylabel="share that is at most this long")
    axes.set_xlim(left=0)
    axes.legend(loc="best")
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()
