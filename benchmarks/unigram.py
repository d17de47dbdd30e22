"""The baseline that a model must beat: `python benchmarks/unigram.py TRAIN_DIR VALID_DIR MODE SEQ_LEN`.

Prints the nats a token of the training set's token frequencies, with one added to each count, on the validation set.
"""

import argparse

import numpy as np

from data_pipeline.examples import Cutting
from data_pipeline.stream import Stream


def token_counts(stream: Stream) -> np.ndarray:
    """Over one epoch of the examples that a run sees, without their leading BOS."""
    info, size = stream.tokenizer.info, stream.sources[0].examples.size
    counts = np.bincount(stream.take(0, size).tokens, minlength=info.vocab_size)
    counts[info.bos] -= size
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs=2)
    parser.add_argument("mode", choices=("fixed", "variable"))
    parser.add_argument("seq_len", type=int)
    arguments = parser.parse_args()
    streams = (Stream(folder, Cutting(arguments.mode, arguments.seq_len), seed=0) for folder in arguments.folders)
    train, valid = map(token_counts, streams)
    print(f"{-(valid * np.log((train + 1) / (train + 1).sum())).sum() / valid.sum():.4f}")


if __name__ == "__main__":
    main()
