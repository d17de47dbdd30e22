"""What the loop, the validation and the sampler know about an objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from did_megatron.model.network import Network
from did_megatron.model.roles import FREE
from did_megatron.objectives.drafts import Drafts
from did_megatron.objectives.pinning import Marked
from did_megatron.ops.packing import Packing


@dataclass(frozen=True)
class Corrupted:
    clean: Marked
    noisy: Marked
    t: np.ndarray

    def select(self, indices: list[int]) -> "Corrupted":
        return Corrupted(self.clean.select(indices), self.noisy.select(indices), self.t[indices])


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass, ready on its device. Its last sequence is filler and has no loss."""

    tokens: Tensor
    roles: Tensor
    packing: Packing
    noise: Tensor  # per sequence
    head_rows: int  # how many rows reach the token head
    targets: Any  # the objective's own

    @staticmethod
    def of(
        noisy: Marked, filler: int, noise: np.ndarray, device: torch.device, head_rows: int, targets: Any
    ) -> "MicroBatch":
        tokens, roles = np.pad(noisy.tokens, (0, filler)), np.pad(noisy.roles, (0, filler), constant_values=FREE)
        packing = Packing.of(torch.from_numpy(np.append(noisy.lengths, filler)), device)
        inputs = torch.from_numpy(tokens).to(device), torch.from_numpy(roles).to(device)
        return MicroBatch(*inputs, packing, per_sequence(noise, device), head_rows, targets)


def per_sequence(values: np.ndarray, device: torch.device) -> Tensor:
    """With a 0 for the filler."""
    return torch.from_numpy(np.append(values, 0).astype(np.float32)).to(device)


class Loss(NamedTuple):
    """In nats, not yet divided by a number of tokens."""

    total: Tensor  # what training minimises
    figures: Tensor  # per sequence, without the filler: this draw's estimate of the objective's `figure`


class Step(NamedTuple):
    t: float
    next_t: float
    may_shrink: bool = False  # whether it may stop short, where gaps would saturate


# Takes rows of hidden state, and gives a token for each.
DrawTokens = Callable[[Tensor], Tensor]


class Objective(Protocol):
    @property
    def figure(self) -> str:
        """What a model is measured by: `bound`, on -log p, or else a `loss` that compares with no other objective's."""

    def corrupt(self, clean: Marked, t: np.ndarray, rng: np.random.Generator) -> Corrupted: ...

    def micro_batch(self, network: Network, corrupted: Corrupted, filler: int, device: torch.device) -> MicroBatch: ...

    def loss(self, network: Network, batch: MicroBatch) -> Loss: ...

    def start_drafts(self, network: Network, given: Marked, limits: np.ndarray) -> Drafts: ...

    def sample_step(
        self, network: Network, drafts: Drafts, step: Step, draw: DrawTokens, generator: torch.Generator
    ) -> float:
        """Returns the time that it reached."""

    def needs_more_steps(self, drafts: Drafts) -> bool:
        """Whether to repeat the last step after t has reached 0."""

    def likeliest_step(self, network: Network, drafts: Drafts) -> None:
        """Gives each draft with room its one likeliest token, taking its limit as its true length."""
