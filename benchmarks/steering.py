"""Short blanks and caps: `python benchmarks/steering.py HELD-OUT.txt JUDGE MODEL...`. Each line is a text.

One word of each text is blanked, and filled with no length given and at its own length.
Then samples under a cap of half the texts' mean length are compared with uncapped samples of the same lengths.
"""

import random
import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch

import did_megatron
from did_megatron.checkpoints.weights import find_weights
from did_megatron.evaluation.judge import Judge
from did_megatron.generation.pretrained import Model

BLANKS = 1000
UNCAPPED = 2000  # only the short ones are judged
CAPPED = 500
OPTIONS = {"steps": 64, "seed": 0}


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


def one_word_blanks(model: Model, texts: list[str]) -> str:
    templates, words = blanked(texts)
    samples = model.infill(templates, **OPTIONS)
    sizes = np.array([np.count_nonzero(one.steps) for one in samples])
    exact = np.mean([one.fills == [word] for one, word in zip(samples, words, strict=True)])
    short = np.mean((sizes >= 1) & (sizes <= 3))
    return f"1 to 3 tokens {short:.1%}, empty {np.mean(sizes == 0):.1%}, mean {sizes.mean():.1f}, the word {exact:.1%}"


def under_a_cap(model: Model, judge: Judge, cap: int) -> str:
    """Perplexity falls with length, so each capped sample is set against the mean of uncapped ones of its length."""
    uncapped = defaultdict(list)
    for one in model.generate(UNCAPPED, **OPTIONS):
        if len(one.tokens) <= cap and (perplexity := judge.perplexity(one.text)):
            uncapped[len(one.tokens)].append(np.log(perplexity))
    capped = model.generate(CAPPED, max_tokens=cap, **OPTIONS | {"seed": 1})
    matched = [one for one in capped if len(one.tokens) in uncapped and one.text]
    ours = np.log([judge.perplexity(one.text) for one in matched])
    theirs = np.array([np.mean(uncapped[len(one.tokens)]) for one in matched])
    shares = np.bincount([len(one.tokens) for one in matched]) / len(matched)
    spread = np.concatenate([np.array(logs) - np.mean(logs) for logs in uncapped.values()]).var()
    their_variance = spread * sum(share**2 / len(uncapped[size]) for size, share in enumerate(shares) if share)
    error = np.sqrt((ours - theirs).var() / len(ours) + their_variance)
    ends = np.mean([one.text.rstrip()[-1] in '.!?"' for one in matched])
    return (
        f"mean length {np.mean([len(one.tokens) for one in capped]):.1f}, ends a sentence {ends:.0%}, "
        f"perplexity {np.exp(ours.mean()):.0f} against {np.exp(theirs.mean()):.0f}: "
        f"{np.expm1((ours - theirs).mean()):+.1%} ± {error:.1%}"
    )


if __name__ == "__main__":
    lines = Path(sys.argv[1]).read_text().splitlines()
    judge = Judge(sys.argv[2], torch.device("cpu"), print)
    for name in sys.argv[3:]:
        weights = find_weights(name)
        lengths = weights.tokenizer.encode(lines).lengths
        fitting = [line for line, size in zip(lines, lengths, strict=True) if size < weights.recipe.data.seq_len - 8]
        model = did_megatron.load(name)
        print(f"{name}, one word blanked: {one_word_blanks(model, fitting)}", flush=True)
        cap = round(lengths.mean() / 2)
        print(f"{name}, a cap of {cap}: {under_a_cap(model, judge, cap)}", flush=True)
