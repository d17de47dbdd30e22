"""How much of some texts occurs in a training text: `python benchmarks/words.py TRAINING.jsonl TEXTS.jsonl...`.

The files have a field `text`, as `did sample --json` prints it. A word is a run of letters, without its case.
A copy is a text whose words all stand together in one training document.
A repeat is a pair that its own text has had before.
"""

import json
import re
import sys
from itertools import pairwise
from pathlib import Path


def words_in(file: str) -> list[tuple[str, ...]]:
    lines = Path(file).read_bytes().splitlines()
    return [tuple(re.findall(r"[^\W\d_]+", json.loads(line)["text"].lower())) for line in lines]


def shares(texts: list[tuple[str, ...]], training: list[tuple[str, ...]]) -> dict[str, float]:
    words = {word for text in training for word in text}
    pairs = {pair for text in training for pair in pairwise(text)}
    whole = "\n".join(f" {' '.join(text)} " for text in training)
    found = {
        "words": [word in words for text in texts for word in text],
        "pairs": [pair in pairs for text in texts for pair in pairwise(text)],
        "copies": [f" {' '.join(text)} " in whole for text in texts],
        "repeats": [pair in pairwise(text[: end + 1]) for text in texts for end, pair in enumerate(pairwise(text))],
    }
    return {name: sum(flags) / len(flags) for name, flags in found.items()} | {"distinct": len(set(texts)) / len(texts)}


if __name__ == "__main__":
    training = words_in(sys.argv[1])
    for file in sys.argv[2:]:
        print(f"{file}:", ", ".join(f"{name} {share:.1%}" for name, share in shares(words_in(file), training).items()))
