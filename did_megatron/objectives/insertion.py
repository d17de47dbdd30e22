"""What objectives share that corrupt by deleting tokens and sample by inserting them. Row i speaks for gap i."""

import numpy as np
import torch
from torch import Tensor

from did_megatron.objectives.base import Objective
from did_megatron.objectives.sampler_state import SamplerState

PAPER = '["Beyond Masks"](https://openreview.net/forum?id=VbvXjs5f72) (Ding et al., ICLR 2026)'


class InsertionObjective(Objective):
    """The network reads only the tokens that survive, and a token once inserted stays."""

    can_infill = True
    predicts_next = True

    def final_tokens(self, state: SamplerState) -> Tensor:
        return torch.ones_like(state.tokens, dtype=torch.bool)

    def cost(self, lengths: np.ndarray, pinned: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        deleted = self.noise_level(t)
        kept = (lengths - pinned) * (1 - deleted)
        return pinned + kept, (1 + kept) * deleted  # a gap has a target if the token after it was deleted

    def read_share(self, mean_length: float) -> float:
        return 0.5
