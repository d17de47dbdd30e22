"""Where each sequence lies in a pack of tokens."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Packing:
    lengths: Tensor  # per sequence; stays on the host, so reading it never waits for a GPU
    offsets: Tensor  # int32, from 0 to the total
    sequence: Tensor  # per token: which sequence it is in
    position: Tensor  # per token: its place in that sequence

    @classmethod
    def of(cls, lengths: Tensor, device: torch.device) -> "Packing":
        offsets = F.pad(lengths.cumsum(0), (1, 0))
        sequence = torch.repeat_interleave(lengths)
        position = torch.arange(len(sequence)) - offsets[sequence]
        return cls(lengths, offsets.to(device, torch.int32), sequence.to(device), position.to(device))

    def sum(self, values: Tensor) -> Tensor:
        """Per-token values summed over each sequence."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.sequence, values)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Per-token logits normalised within each sequence."""
        largest = logits.new_full((len(self.lengths),), -torch.inf)
        largest.scatter_reduce_(0, self.sequence, logits.detach(), "amax")
        shifted = logits - largest[self.sequence]
        return shifted - self.sum(shifted.exp()).log().index_select(0, self.sequence)
