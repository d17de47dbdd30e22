"""Short texts for a fixed-length diffusion model, which has only ever met whole windows.

Such a network takes a short sequence for the few survivors of a long one, and so expects no token beside another.
A short text is therefore put at the end of a window, after pinned text that the model has written itself.
"""

import weakref

import numpy as np
import torch

from did_megatron.data_pipeline.sequences import Sequences, offsets_of
from did_megatron.model.roles import CLOSED
from did_megatron.model.transformer import Transformer
from did_megatron.objectives.base import Objective
from did_megatron.objectives.decoding import SamplerSettings
from did_megatron.objectives.pinning import PinnedSequences
from did_megatron.objectives.sampler_state import SamplerState

_SETTINGS = SamplerSettings(steps=64, grid="adaptive")
_PADDING_RUN = 3  # so many separators at a window's end are padding
_OWN_WINDOWS: weakref.WeakKeyDictionary[Transformer, np.ndarray] = weakref.WeakKeyDictionary()


def in_whole_windows(network: Transformer, objective: Objective, examples: PinnedSequences) -> PinnedSequences:
    """The examples at the length that the model was trained on. Those that have it already are unchanged."""
    length, separator = network.architecture.seq_len, objective.separator
    if not objective.fixed_length or objective.is_autoregressive or (examples.lengths >= length).all():
        return examples
    if network not in _OWN_WINDOWS:
        _OWN_WINDOWS[network] = _own_window(network, objective, int(examples.tokens[0]))
    own = _OWN_WINDOWS[network]
    if (own[-_PADDING_RUN:] == separator).all():  # it was trained on pairs, which start a window and are filled up
        return examples.extended(np.maximum(examples.lengths, length), separator)
    ended = examples.extended(examples.lengths + (objective.scores_ends & (examples.lengths < length)), separator)
    return _after(_ending_in(separator, own), ended, length)


@torch.no_grad()
def _own_window(network: Transformer, objective: Objective, bos: int) -> np.ndarray:
    """A sample without its BOS. Its seed is fixed, so that all texts are scored after the same one."""
    given = PinnedSequences.after_prompts(Sequences.of([[bos]]))
    state = SamplerState.of(network, [0], given, np.array([network.architecture.seq_len]), _SETTINGS, [0])
    objective.start_sampling(state)
    while not objective.finished(state).all():
        state.t = objective.sample_step(network, state, _SETTINGS.next_times(state.t, state.step))
        state.step = state.step + 1
    return state.read(state.tokens[1:])[0]


def _ending_in(separator: int, window: np.ndarray) -> np.ndarray:
    """The window as text that a new document may follow: what comes after its last separator moves to the front."""
    ends = np.flatnonzero(window == separator)
    return np.roll(window, -1 - ends[-1]) if len(ends) else np.append(window, separator)


def _after(text: np.ndarray, examples: PinnedSequences, length: int) -> PinnedSequences:
    """Pins so much of the text's end after each example's BOS that the example has that length."""
    rows, roles = [], []
    for index, lacking in enumerate(np.maximum(length - examples.lengths, 0).tolist()):
        tokens = examples[index]
        rows += [tokens[:1], text[len(text) - lacking :], tokens[1:]]
        roles += [np.full(lacking, CLOSED, np.int8), examples.roles_of(index)]  # BOS's gap moves to the text's end
    return PinnedSequences(
        np.concatenate(rows), offsets_of(np.maximum(examples.lengths, length)), np.concatenate(roles)
    )
