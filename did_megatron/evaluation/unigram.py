"""The baseline that a model must beat: the training set's token frequencies."""

import numpy as np

from did_megatron.data_pipeline.stream import Stream


def unigram_nats(train: Stream, valid: Stream) -> float:
    """The nats a token on `valid` of `train`'s token frequencies, with add-one smoothing. Both are read whole."""
    seen, held_out = _token_counts(train) + 1, _token_counts(valid)
    return float(-(held_out * np.log(seen / seen.sum())).sum() / held_out.sum())


def _token_counts(stream: Stream) -> np.ndarray:
    """Counts each token over one epoch of the examples that a run sees, without their leading BOS."""
    info, size = stream.tokenizer.info, stream.sources[0].examples.size
    counts = np.bincount(stream.take(0, size).tokens, minlength=info.vocab_size)
    counts[info.bos] -= size
    return counts
