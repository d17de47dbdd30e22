"""The baseline that a model must beat: the training set's token frequencies."""

import numpy as np

from did_megatron.data_pipeline.examples import Examples
from did_megatron.data_pipeline.stream import Stream

# So far into a stream, each source has had its share of the examples to twelve digits.
_FAR = 10**12


def unigram_nats(train: Stream, valid: Stream) -> float:
    """The nats a token on `valid` of `train`'s token frequencies, with add-one smoothing. Both are read whole."""
    seen, held_out = _mixed_counts(train) + 1, _mixed_counts(valid)
    return float(-(held_out * np.log(seen / seen.sum())).sum() / held_out.sum())


def _mixed_counts(stream: Stream) -> np.ndarray:
    """How often a run meets each token, on average, in as many examples as all the stream's sources hold."""
    sources = [source.examples for source in stream.sources]
    drawn = sum(examples.size for examples in sources)
    counts = np.zeros(stream.tokenizer.info.vocab_size)
    for examples, first, last in zip(sources, stream.bookmarks(0), stream.bookmarks(_FAR), strict=False):
        epochs = (last.taken - first.taken) / _FAR * drawn / examples.size
        counts += epochs * _epoch_counts(examples, len(counts))
    return counts


def _epoch_counts(examples: Examples, vocab_size: int) -> np.ndarray:
    """Counts the tokens that a bound is of, which leaves out prompts."""
    counts = np.zeros(vocab_size, np.int64)
    for group in filter(len, map(examples.read, range(len(examples.counts)))):
        bodies = (group[index] for index in range(len(group)))
        scored = np.concatenate([body.tokens[body.prompt_length :] for body in bodies])
        counts += np.bincount(scored, minlength=vocab_size)
    return counts
