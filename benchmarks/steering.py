"""Short blanks and caps: `python benchmarks/steering.py HELD-OUT.txt JUDGE MODEL...`. Each line is a text.

One word of each text is blanked, and filled with no length given and at its own length.
Then a cap of half the texts' mean length, and a range up to that, are set against free samples of the same lengths.
"""

import random
import re
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

import did_megatron
from did_megatron.checkpoints.weights import find_weights
from did_megatron.core.state import SamplerState
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.evaluation.judge import Judge
from did_megatron.extend import Sampler
from did_megatron.generation.inference import Sample
from did_megatron.generation.pretrained import Model

BLANKS = 1000
FREE = 10_000  # only the short ones are finished and judged
LIMITED = 800
STEPS = 32


class OnlyShort(Sampler):
    """The default sampler, which gives up a text once it is over a length."""

    def __init__(self, longest: int) -> None:
        self.longest = longest

    def finished(self, state: SamplerState) -> np.ndarray:
        return super().finished(state) | (state.lengths - 1 > self.longest)


def blanked(texts: list[str]) -> tuple[list[str], list[str]]:
    """Templates with one word left out, and those words. Neither the first nor the last word is chosen."""
    rng = random.Random(0)
    templates = []
    words = []
    for text in texts:
        if inner := list(re.finditer(r"(?<= )[A-Za-z']+(?=.* )", text)):
            word = rng.choice(inner)
            templates.append(f"{text[: word.start()]}___{text[word.end() :]}")
            words.append(word[0])
    return templates[:BLANKS], words[:BLANKS]


def one_word_blanks(model: Model, tokenizer: Tokenizer, texts: list[str]) -> str:
    templates, words = blanked(texts)
    samples = model.infill(templates, steps=STEPS, seed=0)
    sizes = np.array([np.count_nonzero(sample.steps) for sample in samples])
    found = np.mean([sample.fills == [word] for sample, word in zip(samples, words, strict=True)])
    own_sizes = tokenizer.encode([f" {word}" for word in words]).lengths
    found_at_length = 0
    for size in set(own_sizes.tolist()):
        members = np.flatnonzero(own_sizes == size)
        told = model.infill([templates[index] for index in members], lengths=[size], steps=STEPS, seed=0)
        found_at_length += sum(sample.fills == [words[index]] for sample, index in zip(told, members, strict=True))
    return (
        f"1 to 3 tokens {np.mean((sizes >= 1) & (sizes <= 3)):.1%}, empty {np.mean(sizes == 0):.1%}, "
        f"mean {sizes.mean():.1f}, the word {found:.1%}, and at its length {found_at_length / len(words):.1%}"
    )


def log_perplexities(samples: list[Sample], judge: Judge, cap: int) -> dict[int, list[float]]:
    """The judge's log-perplexities of the samples that are within the cap, by their length."""
    by_length = defaultdict(list)
    for sample in samples:
        if len(sample.tokens) <= cap and (perplexity := judge.perplexity(sample.text)):
            by_length[len(sample.tokens)].append(np.log(perplexity))
    return by_length


def compared(ours: dict[int, list[float]], free: dict[int, list[float]]) -> str:
    """Perplexity depends on length, so each sample is set against the mean of the free ones of its length."""
    sizes = sorted(ours.keys() & free.keys())
    counts, free_counts = (np.array([len(side[size]) for size in sizes]) for side in (ours, free))
    shares = counts / counts.sum()
    mean, free_mean = (shares @ [np.mean(side[size]) for size in sizes] for side in (ours, free))
    spread = np.concatenate([side[size] - np.mean(side[size]) for side in (ours, free) for size in sizes]).var()
    error = np.sqrt(spread * shares**2 @ (1 / counts + 1 / free_counts))
    ratio = np.exp(mean - free_mean)
    return f"perplexity {np.exp(mean):.0f} against {np.exp(free_mean):.0f}: {ratio - 1:+.0%} ± {ratio * error:.0%}"


if __name__ == "__main__":
    lines = Path(sys.argv[1]).read_text().splitlines()
    judge = Judge(sys.argv[2], torch.device("cpu"), print)
    for name in sys.argv[3:]:
        weights = find_weights(name)
        lengths = weights.tokenizer.encode(lines).lengths
        fitting = [line for line, size in zip(lines, lengths, strict=True) if size < weights.recipe.data.seq_len - 8]
        model = did_megatron.load(name)
        print(f"{name}, one word blanked: {one_word_blanks(model, weights.tokenizer, fitting)}", flush=True)
        cap = round(lengths.mean() / 2)
        free = log_perplexities(model.generate(FREE, steps=STEPS, seed=0, sampler=OnlyShort(cap)), judge, cap)
        print(f"{name}: {sum(map(len, free.values())) / FREE:.1%} of free samples have up to {cap} tokens")
        for limit in ({"max_tokens": cap}, {"lengths": f"0-{cap}"}):
            start = time.process_time()
            samples = model.generate(LIMITED, steps=STEPS, seed=1, **limit)
            seconds = (time.process_time() - start) / LIMITED
            size = np.mean([len(sample.tokens) for sample in samples])
            quality = compared(log_perplexities(samples, judge, cap), free)
            print(f"{name}, {limit}: mean length {size:.1f}, {seconds * 1000:.0f} ms a sample, {quality}", flush=True)
