"""How samples compare with real text: a judge's perplexity, unigram entropy, doubled tokens and length."""

import itertools
import math
import time

import numpy as np

from did_megatron.core.config import SamplerSettings
from did_megatron.data_pipeline.epochs import Epochs
from did_megatron.data_pipeline.examples import Cutting, Examples
from did_megatron.data_pipeline.stream import POOL_GROUPS
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.evaluation.judge import Judge
from did_megatron.evaluation.lengths import length_distance, plot_lengths
from did_megatron.evaluation.reports import Attachments, Report, json_lines
from did_megatron.evaluation.workers import Worker
from did_megatron.generation.templates import Template

_LENGTHS_COMPARED = 10_000


def sample_quality(
    worker: Worker, count: int, settings: SamplerSettings, seed: int, examples: Examples | None, judge: Judge | None
) -> tuple[Report, Attachments]:
    """Draws samples and measures them, and as many real examples."""
    model = worker.model
    report: Report = {"sampling_steps": settings.steps, "sampling_grid": settings.grid}
    if model.objective.writes_in_order:
        report = {"sampling_steps": model.objective.most_new_tokens(model.room, settings)}
    worker.say(f"samples: {count:,}, in {'up to ' * model.objective.in_blocks}{report['sampling_steps']:,} steps")
    empty = Template.of_prompt("", model.tokenizer)
    model.fill([empty], SamplerSettings(steps=1, max_tokens=1), 0)  # a device's first call is slow
    start = time.perf_counter()
    samples = model.fill([empty] * count, settings, seed, worker.map)
    seconds = time.perf_counter() - start
    report["samples"] = _quality([np.array(sample.tokens, int) for sample in samples], worker, judge)
    report["samples"] |= {"network_calls": max(one.network_calls for one in samples), "seconds_each": seconds / count}
    if model.objective.in_blocks:  # each call writes a token, so a text's distinct steps are its calls
        calls = sum(len(set(sample.steps)) for sample in samples)
        report["samples"]["tokens_a_call"] = sum(len(sample.tokens) for sample in samples) / max(calls, 1)
    lengths = {"samples": np.bincount([len(sample.tokens) for sample in samples])}
    if examples and not examples.dataset.manifest.has_prompts:  # samples have no prompt, so pairs do not compare
        data = worker.weights.recipe.data
        examples = Examples(examples.dataset, Cutting(data.mode, data.seq_len, data.long_documents, part_windows=True))
        shuffled = Epochs(examples, POOL_GROUPS, seed=0).bodies(0)
        real = [body.tokens for body in itertools.islice(shuffled, min(examples.size, _LENGTHS_COMPARED))]
        lengths["data"] = np.bincount([len(tokens) for tokens in real])
        cap = settings.max_tokens if model.objective.writes_in_order else None  # such a sample is a text's start
        report["data"] = _quality([tokens[:cap] for tokens in real[:count]], worker, judge)
        report["samples"]["length_distance"] = length_distance(lengths["samples"], lengths["data"])
    return report, {
        "samples.jsonl": json_lines({"text": sample.text, "tokens": sample.tokens} for sample in samples).encode(),
        "lengths.png": plot_lengths(lengths["samples"], lengths.get("data")),
        "lengths.json": json_lines([{name: counts.tolist() for name, counts in lengths.items()}]).encode(),
    }


def _quality(texts: list[np.ndarray], worker: Worker, judge: Judge | None) -> Report:
    metrics = {"count": len(texts)} | _mean("length", [len(tokens) for tokens in texts])
    metrics |= _mean("entropy", [unigram_entropy(tokens) for tokens in texts if len(tokens)])
    metrics |= doubled_percent(texts)
    if judge:
        judged = worker.map(lambda tokens: judge.perplexity(_with_line_breaks(tokens, worker.model.tokenizer)), texts)
        perplexities = [value for value in judged if value is not None]
        metrics |= _mean("generative_perplexity", perplexities) | {"empty": len(texts) - len(perplexities)}
        metrics["median_perplexity"] = float(np.median(perplexities)) if perplexities else None
    return metrics


def unigram_entropy(tokens: np.ndarray) -> float:
    """A text's unigram entropy in bits. It is low if the text repeats itself, which lowers its perplexity too."""
    shares = np.unique(tokens, return_counts=True)[1] / len(tokens)
    return float(shares @ np.log2(1 / shares))


def doubled_percent(texts: list[np.ndarray]) -> Report:
    """The share of tokens that equal the token before them. Its error comes from the spread between texts."""
    doubled = np.array([(tokens[1:] == tokens[:-1]).sum() for tokens in texts])
    pairs = np.array([max(len(tokens) - 1, 0) for tokens in texts])
    if not pairs.sum():
        return _mean("doubled_percent", [])
    share = doubled.sum() / pairs.sum()
    return _mean("doubled_percent", (100 * (share + (doubled - share * pairs) / pairs.mean())).tolist())


def _with_line_breaks(tokens: np.ndarray, tokenizer: Tokenizer) -> str:
    """Decodes tokens with a line break between documents, since a fixed-length window may hold several."""
    documents = np.split(tokens, np.flatnonzero(tokens == tokenizer.info.separator))
    return "\n".join(filter(None, (tokenizer.decode(document.tolist()) for document in documents)))


def _mean(name: str, values: list[float]) -> Report:
    stderr = float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None
    return {name: float(np.mean(values)) if values else None, f"{name}_stderr": stderr}
