"""Where each sequence lies in a pack of tokens."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.ops.transfers import upload


@dataclass(frozen=True)
class Packing:
    """The boundaries of the sequences that are laid end to end in a pack."""

    lengths: Tensor  # [sequences], on the host, so reading it never waits for a GPU
    cu_seqlens: Tensor  # [sequences + 1], int32: the cumulative lengths, from 0
    sequence: Tensor  # [tokens]: which sequence each is in
    position: Tensor  # [tokens]: its position in that sequence

    @classmethod
    def of(cls, lengths: Tensor, device: torch.device) -> "Packing":
        tokens = int(lengths.sum())
        cu_seqlens = upload(F.pad(lengths.cumsum(0), (1, 0)), device)
        sequence = torch.repeat_interleave(cu_seqlens.diff(), output_size=tokens)
        position = torch.arange(tokens, device=device) - cu_seqlens[sequence]
        return cls(lengths, cu_seqlens.int(), sequence, position)

    def neighbours(self) -> Tensor:
        """Whether each token's sequence goes on to its left, and to its right: [tokens, 2]."""
        return torch.stack([self.position, self.position.roll(-1)], 1) > 0

    def sum(self, values: Tensor) -> Tensor:
        """Sums over each sequence: [tokens] to [sequences]."""
        return values.new_zeros(len(self.lengths)).index_add(0, self.sequence, values)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Normalises logits [tokens] within each sequence."""
        largest = logits.new_full((len(self.lengths),), -torch.inf)
        largest.scatter_reduce_(0, self.sequence, logits.detach(), "amax")
        shifted = logits - largest[self.sequence]
        return shifted - self.sum(shifted.exp()).log().index_select(0, self.sequence)
