"""Valid molecules and linkers: `python -m benchmarks.molecules TRAINING.smi HELD-OUT.smi TEMPERATURE MODEL...`.

A linker is 3 to 8 tokens of a held-out molecule that are a fragment by themselves. A span is any 3 to 8 tokens.
Each is filled once, at its own length. A causal model writes that many tokens after the left part, blind to the right.
"""

import random
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import did_megatron
from did_megatron.checkpoints.weights import find_weights
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.generation.pretrained import Model
from examples.molecules.draw import canonical, read_training, shares

COUNT = 1000
MARGIN = 3  # the fewest given tokens on each side
Cuts = dict[int, list[tuple[str, str]]]  # the text before and after each blank, by the blank's length


def is_linker(span: str, right: str) -> bool:
    """Whether the span is a molecule by itself, and the text after it is bonded to it."""
    return bool(canonical(span)) and right[0] != ")"


def tokens_of(path: str, tokenizer: Tokenizer, longest: int) -> list[list[str]]:
    """Each molecule as the texts of its tokens. Those that are too long, or have an unknown token, are left out."""
    encoded = tokenizer.encode(Path(path).read_text().split(), allows_unknown=True)
    spelled = ([tokenizer.token_texts[token] for token in encoded[row]] for row in range(len(encoded)))
    return [tokens for tokens in spelled if all(tokens) and len(tokens) <= longest]


def cut(molecules: list[list[str]], accepts: Callable[[str, str], bool]) -> Cuts:
    """Equally many blanks of each length."""
    rng = random.Random(0)
    cuts: Cuts = defaultdict(list)
    for index in range(COUNT):
        size = 3 + index % 6
        while len(cuts[size]) <= index // 6:
            tokens = rng.choice(molecules)
            start = rng.randrange(len(tokens))
            left = tokens[:start]
            right = tokens[start + size :]
            if min(len(left), len(right)) >= MARGIN and accepts("".join(tokens[start : start + size]), right[0]):
                cuts[size].append(("".join(left), "".join(right)))
    return cuts


def valid_fills(model: Model, is_causal: bool, cuts: Cuts, temperature: float) -> float:
    texts = []
    for size, pairs in cuts.items():
        if is_causal:
            prompts = [left for left, _ in pairs]  # id 0, which ends a text, is banned
            samples = model.generate(prompt=prompts, max_tokens=size, ban=[0], temperature=temperature, seed=size)
            texts += [sample.text + right for sample, (_, right) in zip(samples, pairs, strict=True)]
        else:
            samples = model.infill(list(map("___".join, pairs)), lengths=[size], temperature=temperature, seed=size)
            texts += [sample.text for sample in samples]
    return shares(texts)["valid"]


def report(label: str, found: dict[str, float]) -> None:
    print(f"{label}:", ", ".join(f"{what} {share:.1%}" for what, share in found.items()), flush=True)


if __name__ == "__main__":
    training = read_training(sys.argv[1])
    temperature = float(sys.argv[3])
    for name in sys.argv[4:]:
        weights = find_weights(name)
        longest = weights.recipe.data.seq_len - 1
        model = did_megatron.load(name)
        for lengths in [None, f"1-{longest}"] if weights.objective_family == "did" else [None]:
            samples = model.generate(COUNT, lengths=lengths, temperature=temperature, seed=0)
            report(f"{name}, lengths {lengths or 'any'}", shares([sample.text for sample in samples], training))
        held_out = tokens_of(sys.argv[2], weights.tokenizer, longest)
        tasks = {"linkers": cut(held_out, is_linker), "spans": cut(held_out, lambda *_: True)}
        is_causal = weights.objective_family == "causal"
        report(name, {task: valid_fills(model, is_causal, cuts, temperature) for task, cuts in tasks.items()})
