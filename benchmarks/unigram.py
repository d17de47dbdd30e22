"""The baseline that a model must beat: `python benchmarks/unigram.py TRAIN_DIR VALID_DIR MODE SEQ_LEN`.

Prints the nats a token that the training set's token frequencies cost on the validation set. Either may be a mix.
"""

import sys

from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.stream import Stream
from did_megatron.evaluation.unigram import unigram_nats

if __name__ == "__main__":
    if len(sys.argv) != 5 or sys.argv[3] not in ("fixed", "variable"):
        sys.exit(__doc__)
    cutting = Cutting("fixed" if sys.argv[3] == "fixed" else "variable", int(sys.argv[4]))
    print(f"{unigram_nats(*(Stream(folder, cutting, seed=0) for folder in sys.argv[1:3])):.4f}")
