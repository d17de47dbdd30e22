"""The baseline that a model must beat: `python benchmarks/unigram.py TRAIN_DIR VALID_DIR MODE SEQ_LEN`.

Prints the nats a token of the training set's token frequencies, with one added to each count, on the validation set.
Either may be a mix, written as in `data.train`.
"""

import argparse

from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.stream import Stream
from did_megatron.evaluation.unigram import unigram_nats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs=2)
    parser.add_argument("mode", choices=("fixed", "variable"))
    parser.add_argument("seq_len", type=int)
    arguments = parser.parse_args()
    streams = (Stream(folder, Cutting(arguments.mode, arguments.seq_len), seed=0) for folder in arguments.folders)
    print(f"{unigram_nats(*streams):.4f}")


if __name__ == "__main__":
    main()
