"""How samples compare with real text: a judge's perplexity, unigram entropy and length."""

import io
import math

import numpy as np

from data_pipeline.sequences import Sequences
from data_pipeline.tokenizer import Tokenizer
from did_megatron.evaluation.judge import Judge
from did_megatron.evaluation.likelihood import Figures
from did_megatron.objectives.bound import Spread


def quality_of(texts: Sequences, tokenizer: Tokenizer, judge: Judge | None, spread: Spread) -> Figures:
    """Each figure is a mean over the texts, with its standard error."""
    rows = [texts[index] for index in range(len(texts))]
    figures: Figures = {"count": len(rows)} | _mean("length", texts.lengths.tolist())
    figures |= _mean("entropy", [unigram_entropy(row) for row in rows if len(row)])
    if judge:
        judged = spread(lambda row: judge.perplexity(_with_line_breaks(row, tokenizer)), rows)
        perplexities = [value for value in judged if value is not None]
        figures |= _mean("generative_perplexity", perplexities) | {"empty": len(rows) - len(perplexities)}
        figures["median_perplexity"] = float(np.median(perplexities)) if perplexities else None
    return figures


def unigram_entropy(tokens: np.ndarray) -> float:
    """In bits. Low entropy shows that a low perplexity was bought with repetition."""
    shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return float(shares @ np.log2(1 / shares))


def length_distance(lengths: np.ndarray, others: np.ndarray) -> float:
    """The earth mover's distance, in tokens: the area between the two cumulative distributions."""
    size = max(lengths.max(), others.max()) + 1
    first, second = (np.bincount(values, minlength=size).cumsum() / len(values) for values in (lengths, others))
    return float(np.abs(first - second).sum())


def plot_lengths(samples: np.ndarray, data: np.ndarray | None) -> bytes:
    """As a PNG."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), dpi=130, layout="constrained")
    axes = figure.subplots()
    title = "Lengths of samples"
    if data is not None:
        axes.ecdf(data, label=f"data ({len(data):,})", color="0.6", linewidth=3)
        title = f"Lengths of samples and data: {length_distance(samples, data):.1f} tokens apart"
    axes.ecdf(samples, label=f"samples ({len(samples):,})", color="tab:blue")
    axes.set(title=title, xlabel="length in tokens", ylabel="share that is at most this long")
    axes.set_xlim(left=0)
    axes.legend(loc="best")
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()


def _with_line_breaks(tokens: np.ndarray, tokenizer: Tokenizer) -> str:
    """A fixed-length window may hold several documents, which must not run together."""
    documents = np.split(tokens, np.flatnonzero(tokens == tokenizer.info.separator))
    return "\n".join(filter(None, (tokenizer.decode(document.tolist()) for document in documents)))


def _mean(name: str, values: list[float]) -> Figures:
    stderr = float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None
    return {name: float(np.mean(values)) if values else None, f"{name}_stderr": stderr}
