"""Valid molecules and linkers: `python -m benchmarks.molecules TRAINING.smi HELD-OUT.smi TEMPERATURE MODEL...`.

A linker is 3 to 8 tokens of a held-out molecule that are a fragment by themselves. A span is any 3 to 8 tokens.
Each is filled once, at its own length. A causal model writes that many tokens after the left part, blind to the right.
"""

import random
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import did_megatron
from did_megatron.checkpoints.weights import find_weights
from did_megatron.generation.pretrained import Model
from examples.draw_molecules import canonical, read_training, shares

COUNT = 1000
MARGIN = 3  # the fewest given tokens on each side
TOKEN = re.compile(r"\[[^\]]+\]|Br|Cl|%\d\d|.")
Cuts = dict[int, list[tuple[str, str]]]  # the text before and after each blank, by the blank's length


def is_linker(span: str, right: str) -> bool:
    """Whether the span hangs between the two parts by plain bonds. A digit after it would close a ring on it."""
    return bool(canonical(span)) and not right[0].isdigit() and right[0] != ")"


def cut(molecules: list[str], accepts: Callable[[str, str], bool]) -> Cuts:
    rng = random.Random(0)
    cuts: Cuts = defaultdict(list)
    for index in range(COUNT):
        size = 3 + index % 6
        while len(cuts[size]) <= index // 6:
            tokens = TOKEN.findall(rng.choice(molecules))
            start = rng.randrange(len(tokens))
            left, span, right = tokens[:start], tokens[start : start + size], tokens[start + size :]
            if min(len(left), len(right)) >= MARGIN and accepts("".join(span), "".join(right)):
                cuts[size].append(("".join(left), "".join(right)))
    return cuts


def valid_fills(model: Model, is_causal: bool, cuts: Cuts, temperature: float) -> float:
    texts = []
    for size, pairs in cuts.items():
        options = {"temperature": temperature, "seed": size}
        if is_causal:
            samples = model.generate(prompt=[left for left, _ in pairs], max_tokens=size, **options)
            ends = (right if one.met_cap else "?" for one, (_, right) in zip(samples, pairs, strict=True))
            texts += [one.text + end for one, end in zip(samples, ends, strict=True)]  # one that ended early fails
        else:
            texts += [one.text for one in model.infill(list(map("___".join, pairs)), lengths=[size], **options)]
    return shares(texts)["valid"]


if __name__ == "__main__":
    training = read_training(sys.argv[1])
    held_out = Path(sys.argv[2]).read_text().split()
    temperature = float(sys.argv[3])
    tasks = {"linkers": cut(held_out, is_linker), "spans": cut(held_out, lambda *_: True)}
    for name in sys.argv[4:]:
        model = did_megatron.load(name)
        is_causal = find_weights(name).objective_family == "causal"
        found = shares([one.text for one in model.generate(COUNT, temperature=temperature, seed=0)], training)
        found |= {task: valid_fills(model, is_causal, cuts, temperature) for task, cuts in tasks.items()}
        print(f"{name}:", ", ".join(f"{what} {share:.1%}" for what, share in found.items()), flush=True)
