"""What objectives share whose noise replaces tokens where they stand, so that lengths never change."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from did_megatron.model.roles import FREE
from did_megatron.objectives.base import Objective
from did_megatron.objectives.pinning import PinnedSequences
from did_megatron.objectives.sampler_state import SamplerState


class InPlaceObjective(Objective):
    """At variable length it pads each sequence to `data.seq_len` with separators, which it learns like any token."""

    def input_lengths(self, lengths: np.ndarray) -> np.ndarray:
        return lengths if self.fixed_length else np.full_like(lengths, self.seq_len)

    def padded(self, sequences: PinnedSequences) -> PinnedSequences:
        """The sequences as the network reads them when they have no noise."""
        return sequences.extended(self.input_lengths(sequences.lengths), self.separator)

    def start_sampling(self, state: SamplerState) -> None:
        """Gives each sequence its full length. A subclass then writes its noise into `blanks`."""
        state.extend(self.input_lengths(state.max_lengths), self.separator)
        if not self.fixed_length:
            state.settings = np.array([replace(one, padding=self.separator) for one in state.settings], object)

    def blanks(self, state: SamplerState) -> Tensor:
        """Which tokens sampling may write: [tokens]."""
        return (state.roles == FREE) & (state.packing.position < state.per_token(state.max_lengths))

    def final_tokens(self, state: SamplerState) -> Tensor:
        return super().final_tokens(state) & ~self.padding(state)

    def padding(self, state: SamplerState) -> Tensor:
        """Which tokens are padding: [tokens]. It is dropped wherever it fell, as in the paper."""
        return (state.tokens == self.separator) & (state.roles == FREE) & (not self.fixed_length)
