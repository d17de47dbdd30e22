"""What the loop, the validation and the sampler know about an objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from data_pipeline.sequences import Sequences
from did_megatron.model.network import Network, Outputs
from did_megatron.ops.packing import Packing


@dataclass(frozen=True)
class Corrupted:
    clean: Sequences
    noisy: Sequences
    t: np.ndarray

    def select(self, indices: list[int]) -> "Corrupted":
        return Corrupted(self.clean.select(indices), self.noisy.select(indices), self.t[indices])

    @property
    def scored_tokens(self) -> np.ndarray:
        """Per sequence: its clean tokens other than BOS."""
        return self.clean.lengths - 1


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass, ready on its device. Its last sequence is filler and has no loss."""

    tokens: Tensor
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
    lengths: Tensor  # on the host
    is_open: Tensor  # per token: whether its gap may be filled
    stale: Tensor  # on the host, per sequence: whether its rows of `outputs` are out of date
    outputs: Outputs
    network_calls: int = 0


# Takes rows of hidden state, and gives a token for each.
DrawTokens = Callable[[Tensor], Tensor]


class Objective(Protocol):
    def corrupt(self, clean: Sequences, rng: np.random.Generator, min_t: float) -> Corrupted: ...

    def micro_batch(self, network: Network, corrupted: Corrupted, filler: int, device: torch.device) -> MicroBatch: ...

    def loss(self, network: Network, batch: MicroBatch) -> Loss: ...

    def start_drafts(self, network: Network, prompts: Sequences) -> Drafts: ...

    def sample_step(
        self, network: Network, drafts: Drafts, t: float, next_t: float, draw: DrawTokens, generator: torch.Generator
    ) -> None: ...

    def needs_more_steps(self, drafts: Drafts) -> bool:
        """Whether to repeat the last step after t has reached 0."""
