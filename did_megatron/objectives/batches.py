"""A batch on its way to the loss: corrupted on the host, given its targets, and packed on a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from did_megatron.errors import InputError
from did_megatron.model.roles import FREE
from did_megatron.model.transformer import Transformer
from did_megatron.objectives.pinning import PinnedSequences
from did_megatron.ops.head import SparseTargets
from did_megatron.ops.packing import Packing


@dataclass(frozen=True)
class NoisyBatch:
    """Sequences before and after their corruption."""

    clean: PinnedSequences
    noisy: PinnedSequences  # what the network reads
    t: np.ndarray  # [sequences]
    aux: np.ndarray | None = None  # [clean tokens]: anything else that the targets need to know of the corruption

    def select(self, indices: Sequence[int]) -> "NoisyBatch":
        aux = None if self.aux is None else self.aux[self.clean.token_indices(indices)]
        return NoisyBatch(self.clean.select(indices), self.noisy.select(indices), self.t[list(indices)], aux)


@dataclass(frozen=True)
class Targets:
    """The (row, token) pairs that the token head is to predict, in rising order and with no pair twice."""

    rows: np.ndarray | Tensor  # [targets]: indices into the noisy tokens
    tokens: np.ndarray | Tensor  # [targets]
    weights: np.ndarray | Tensor | None = None  # [targets]; 1 if not given
    per_sequence: Mapping[str, np.ndarray] = field(default_factory=dict)  # whatever else the loss needs


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass, on its device. A filler sequence at its end rounds its size, and must add nothing to a loss."""

    tokens: Tensor  # [tokens]
    roles: Tensor  # [tokens]
    packing: Packing
    noise: Tensor  # [sequences]: the network's time input
    targets: SparseTargets  # for `Transformer.cross_entropy`
    target_rows: Tensor  # [targets]
    target_tokens: Tensor  # [targets]
    target_weights: Tensor  # [targets]
    per_sequence: dict[str, Tensor]  # each [sequences], in float32, and 0 for the filler

    @staticmethod
    def of(
        noisy: PinnedSequences,
        noise: np.ndarray,
        targets: Targets,
        filler: int,
        network: Transformer,
        device: torch.device,
    ) -> "MicroBatch":
        def put(values: np.ndarray | Tensor) -> Tensor:
            return (
                values if isinstance(values, Tensor) and values.device == device else torch.as_tensor(values).to(device)
            )

        def with_filler(values: np.ndarray) -> Tensor:
            return put(np.append(values, 0).astype(np.float32))

        _check(targets, len(noisy.tokens), network.vocabulary.size)
        rows, tokens = put(targets.rows), put(targets.tokens)
        weights = np.ones(len(rows), np.float32) if targets.weights is None else targets.weights
        return MicroBatch(
            tokens=put(np.pad(noisy.tokens, (0, filler))),
            roles=put(np.pad(noisy.roles, (0, filler), constant_values=FREE)),
            packing=Packing.of(torch.from_numpy(np.append(noisy.lengths, filler)), device),
            noise=with_filler(noise),
            targets=SparseTargets.of(rows, tokens, network.vocabulary),
            target_rows=rows,
            target_tokens=tokens,
            target_weights=put(weights.astype(np.float32) if isinstance(weights, np.ndarray) else weights),
            per_sequence={name: with_filler(values) for name, values in targets.per_sequence.items()},
        )

    @property
    def head_rows(self) -> int:
        """How many rows reach the token head."""
        return len(self.targets.rows)

    @property
    def target_sequences(self) -> Tensor:
        """The sequence that each target is in: [targets]."""
        return self.packing.sequence[self.target_rows]


class Loss(NamedTuple):
    """A micro-batch's loss in nats, not yet divided by a number of tokens."""

    total: Tensor  # a scalar, which training minimises
    nats: Tensor  # [sequences]: this draw's estimate of each one's negative ELBO, or with no bound of its loss


def _check(targets: Targets, rows: int, vocab_size: int) -> None:
    """Refuses targets for which the sparse head would be silently wrong. Those on a device would cost a wait."""
    if isinstance(targets.rows, np.ndarray) and isinstance(targets.tokens, np.ndarray) and len(targets.rows):
        if not 0 <= targets.tokens.min() <= targets.tokens.max() < vocab_size:
            raise InputError(f"the objective's target tokens must be from 0 to {vocab_size - 1:,}")
        order = np.diff(targets.rows * vocab_size + targets.tokens, prepend=-1, append=rows * vocab_size)
        if (order <= 0).any():
            raise InputError("the objective's targets must be rows of the noisy batch, in rising order, each pair once")
