"""What the loop, the validation and the sampler know about an objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from did_megatron.model.network import Network, Outputs
from did_megatron.objectives.pinning import Marked
from did_megatron.ops.packing import Packing


@dataclass(frozen=True)
class Corrupted:
    clean: Marked
    noisy: Marked
    t: np.ndarray

    def select(self, indices: list[int]) -> "Corrupted":
        return Corrupted(self.clean.select(indices), self.noisy.select(indices), self.t[indices])

    @property
    def scored_tokens(self) -> np.ndarray:
        """Per sequence: its clean tokens that are not pinned."""
        return self.clean.free_counts


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass, ready on its device. Its last sequence is filler and has no loss."""

    tokens: Tensor
    roles: Tensor
    packing: Packing
    noise: Tensor  # per sequence
    head_rows: int  # how many rows reach the token head
    targets: Any  # the objective's own


class Loss(NamedTuple):
    """In nats, not yet divided by a number of tokens."""

    total: Tensor  # what training minimises
    bounds: Tensor  # per sequence, without the filler: this draw's estimate of the bound on -log p


@dataclass
class Drafts:
    """Samples in the making, packed."""

    tokens: Tensor
    roles: Tensor
    born: Tensor  # per token: the step that inserted it, or 0
    lengths: Tensor  # on the host
    limits: Tensor  # on the host: how long each may grow
    stale: Tensor  # on the host, per sequence: whether its rows of `outputs` are out of date
    outputs: Outputs
    steps: int = 0
    network_calls: int = 0

    @property
    def room(self) -> Tensor:
        return self.limits - self.lengths

    def each(self, values: Tensor) -> list[list[int]]:
        """Per-token values, by sequence."""
        return [part.tolist() for part in values.cpu().split(self.lengths.tolist())]


class Step(NamedTuple):
    t: float
    next_t: float
    may_shrink: bool = False  # whether it may stop short, where gaps would saturate


# Takes rows of hidden state, and gives a token for each.
DrawTokens = Callable[[Tensor], Tensor]


class Objective(Protocol):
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
