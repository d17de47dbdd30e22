"""The baseline that a model must beat: the training set's token frequencies."""

import numpy as np

from did_megatron.data_pipeline.stream import Stream

_FAR = 10**12  # by this example of a stream, each source's share is exact to twelve digits


def unigram_nats(train: Stream, valid: Stream) -> float:
    """The nats a token that `train`'s token frequencies cost on `valid`, with add-one smoothing."""
    seen = _mixed_counts(train) + 1
    held_out = _mixed_counts(valid)
    return float(-(held_out * np.log(seen / seen.sum())).sum() / held_out.sum())


def _mixed_counts(stream: Stream) -> np.ndarray:
    """The expected count of each token outside prompts, in as many examples as all the stream's sources hold."""
    sources = [source.examples for source in stream.sources]
    drawn = sum(examples.size for examples in sources)
    counts = np.zeros(stream.tokenizer.info.vocab_size)
    for examples, first, last in zip(sources, stream.bookmarks(0), stream.bookmarks(_FAR), strict=False):
        epochs = (last.taken - first.taken) / _FAR * drawn / examples.size
        for group in filter(len, map(examples.read, range(len(examples.counts)))):
            bodies = (group[index] for index in range(len(group)))
            scored = np.concatenate([body.tokens[body.prompt_length :] for body in bodies])
            counts += epochs * np.bincount(scored, minlength=len(counts))
    return counts
