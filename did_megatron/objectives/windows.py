"""Scores short texts under a fixed-length diffusion model, which was trained only on whole windows.

Such a network takes a short sequence for the few survivors of a long one, and so expects no two tokens to be adjacent.
A short text is therefore put at the end of a window, after pinned text that the model has written itself.
"""

import weakref

import numpy as np

from did_megatron.core.batch import CLOSED, PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.model import Transformer
from did_megatron.core.process import Process
from did_megatron.core.samplers import SampleBatch, Sampler
from did_megatron.data_pipeline.sequences import offsets_of

_SETTINGS = SamplerSettings(steps=64, grid="adaptive")
_PADDING_RUN = 3  # this many separators at a window's end are padding
_SAMPLED_WINDOWS: weakref.WeakKeyDictionary[Transformer, np.ndarray] = weakref.WeakKeyDictionary()


def in_whole_windows(network: Transformer, objective: Process, examples: PinnedSequences) -> PinnedSequences:
    """The examples at the length that the model was trained on. Those that already have it are unchanged."""
    length = network.architecture.seq_len
    separator = objective.separator
    if not objective.fixed_length or objective.writes_in_order or (examples.lengths >= length).all():
        return examples
    if network not in _SAMPLED_WINDOWS:  # with a fixed seed, so that all texts are scored after the same window
        batch = SampleBatch(network, Sampler(objective))
        bos = PinnedSequences.of_templates([[[int(examples.tokens[0])], []]])
        (text,) = batch.finish(batch.add(bos, np.array([length]), _SETTINGS, [0]))
        _SAMPLED_WINDOWS[network] = np.array(text.tokens[1:])
    window = _SAMPLED_WINDOWS[network]
    if (window[-_PADDING_RUN:] == separator).all():  # it was trained on pairs, which start a window and are padded
        return examples.extended(np.maximum(examples.lengths, length), separator)
    ended = examples.extended(examples.lengths + (objective.scores_ends & (examples.lengths < length)), separator)
    return _after(_ending_in(separator, window), ended, length)


def _ending_in(separator: int, window: np.ndarray) -> np.ndarray:
    """The window as text that a new document may follow: what comes after its last separator moves to the front."""
    ends = np.flatnonzero(window == separator)
    return np.roll(window, -1 - ends[-1]) if len(ends) else np.append(window, separator)


def _after(text: np.ndarray, examples: PinnedSequences, length: int) -> PinnedSequences:
    """Pins the end of `text` after each example's BOS, to bring the example up to that length."""
    rows = []
    roles = []
    for index, lacking in enumerate(np.maximum(length - examples.lengths, 0).tolist()):
        tokens = examples[index]
        rows += [tokens[:1], text[len(text) - lacking :], tokens[1:]]
        roles += [np.full(lacking, CLOSED, np.int8), examples.roles_of(index)]  # BOS's gap moves to the text's end
    return PinnedSequences(
        np.concatenate(rows), offsets_of(np.maximum(examples.lengths, length)), np.concatenate(roles)
    )
