"""Fits a small byte-level BPE: `python benchmarks/fit_tokenizer.py TEXT.jsonl IDS OUT.json`.

Under GPT-2's 50,257 ids, a model that fits a CPU would be nearly all output head.
"""

import argparse
import json
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("ids", type=int)
    parser.add_argument("out")
    arguments, tokenizer = parser.parse_args(), ByteLevelBPETokenizer()
    with arguments.text.open("rb") as lines:
        texts = (json.loads(line)["text"] for line in lines)
        tokenizer.train_from_iterator(texts, arguments.ids, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(arguments.out)


if __name__ == "__main__":
    main()
