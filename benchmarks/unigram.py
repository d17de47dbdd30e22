"""The baseline that a model must beat: `python benchmarks/unigram.py TRAIN_DIR VALID_DIR MODE SEQ_LEN`.

Prints the nats a token of the training set's token frequencies, with one added to each count, on the validation set.
"""

import argparse
from pathlib import Path

import numpy as np

from data_pipeline.shards import Dataset
from data_pipeline.stream import Stream


def token_counts(stream: Stream) -> np.ndarray:
    """Over one epoch of the examples that a run sees, without their leading BOS."""
    info = stream.dataset.tokenizer.info
    counts = np.bincount(stream.take(0, stream.epoch_size).tokens, minlength=info.vocab_size)
    counts[info.bos] -= stream.epoch_size
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs=2)
    parser.add_argument("mode", choices=("fixed", "variable"))
    parser.add_argument("seq_len", type=int)
    arguments = parser.parse_args()
    streams = (Stream(Dataset(folder), arguments.mode, arguments.seq_len, seed=0) for folder in arguments.folders)
    train, valid = map(token_counts, streams)
    print(f"{-(valid * np.log((train + 1) / (train + 1).sum())).sum() / valid.sum():.4f}")


if __name__ == "__main__":
    main()
