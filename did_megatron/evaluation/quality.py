"""How samples compare with real text: a judge's perplexity, unigram entropy and length."""

import math

import numpy as np

from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.evaluation.judge import Judge
from did_megatron.evaluation.likelihood import Metrics
from did_megatron.objectives.elbo import ParallelMap


def quality_of(texts: Sequences, tokenizer: Tokenizer, judge: Judge | None, parallel_map: ParallelMap) -> Metrics:
    """The texts' mean length, entropy and perplexity under any judge, each with its standard error."""
    rows = [texts[index] for index in range(len(texts))]
    metrics: Metrics = {"count": len(rows)} | _mean("length", texts.lengths.tolist())
    metrics |= _mean("entropy", [unigram_entropy(row) for row in rows if len(row)])
    if judge:
        judged = parallel_map(lambda row: judge.perplexity(_with_line_breaks(row, tokenizer)), rows)
        perplexities = [value for value in judged if value is not None]
        metrics |= _mean("generative_perplexity", perplexities) | {"empty": len(rows) - len(perplexities)}
        metrics["median_perplexity"] = float(np.median(perplexities)) if perplexities else None
    return metrics


def unigram_entropy(tokens: np.ndarray) -> float:
    """A text's unigram entropy in bits. A low one shows that a low perplexity was bought with repetition."""
    shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return float(shares @ np.log2(1 / shares))


def _with_line_breaks(tokens: np.ndarray, tokenizer: Tokenizer) -> str:
    """Decodes tokens with a line break between documents, since a fixed-length window may hold several."""
    documents = np.split(tokens, np.flatnonzero(tokens == tokenizer.info.separator))
    return "\n".join(filter(None, (tokenizer.decode(document.tolist()) for document in documents)))


def _mean(name: str, values: list[float]) -> Metrics:
    stderr = float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None
    return {name: float(np.mean(values)) if values else None, f"{name}_stderr": stderr}
