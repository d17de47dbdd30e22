"""Samples in the making, and the network's outputs on them, which are kept until they are out of date."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from did_megatron.errors import InputError
from did_megatron.model.network import Network, Outputs
from did_megatron.objectives.pinning import Marked
from did_megatron.ops.head import chunk_rows, token_log_probs
from did_megatron.ops.packing import Packing


@dataclass
class Drafts:
    """Packed."""

    tokens: Tensor
    roles: Tensor
    born: Tensor  # per token: the step that wrote it, or 0
    lengths: Tensor  # on the host
    limits: Tensor  # on the host: how long each may grow
    stale: Tensor  # on the host, per sequence: whether its rows of `outputs` are out of date
    outputs: Outputs
    steps: int = 0
    network_calls: int = 0

    @staticmethod
    def of(network: Network, given: Marked, limits: np.ndarray) -> "Drafts":
        weight = network.token_head.weight
        tokens, roles = (torch.from_numpy(array).to(weight.device) for array in (given.tokens, given.roles))
        logits = weight.new_zeros(len(tokens), network.architecture.gap_logits, dtype=torch.float32)
        outputs = Outputs(weight.new_zeros(len(tokens), weight.shape[1]), logits)
        lengths, stale = torch.from_numpy(given.lengths), torch.ones(len(given), dtype=torch.bool)
        return Drafts(tokens, roles, torch.zeros_like(tokens), lengths, torch.from_numpy(limits), stale, outputs)

    @property
    def room(self) -> Tensor:
        return self.limits - self.lengths

    def each(self, values: Tensor) -> list[list[int]]:
        """Per-token values, by sequence."""
        return [part.tolist() for part in values.cpu().split(self.lengths.tolist())]


def refresh_outputs(network: Network, drafts: Drafts, packing: Packing, chosen: Tensor, noise: Tensor) -> None:
    """Runs the network on the chosen sequences alone."""
    if not chosen.any():
        return
    device, lengths = drafts.tokens.device, drafts.lengths[chosen]
    rows = chosen.to(device)[packing.sequence].nonzero().squeeze(1)
    fresh = network(drafts.tokens[rows], drafts.roles[rows], Packing.of(lengths, device), noise[chosen].to(device))
    if not (fresh.hidden.sum(-1).isfinite().all() & fresh.logits.isfinite().all()):
        raise InputError("the model's outputs are not finite, so it cannot be sampled: its weights have diverged")
    for held, new in zip(drafts.outputs, fresh, strict=True):
        held[rows] = new.to(held.dtype)
    drafts.stale &= ~chosen
    drafts.network_calls += 1


def likeliest_tokens(network: Network, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """For each row: the highest log-probability, and its token."""
    weight = network.token_head.weight
    best = [token_log_probs(rows, weight, network.vocabulary).max(-1) for rows in hidden.split(chunk_rows(weight))]
    log_p, tokens = (torch.cat(parts) for parts in zip(*best, strict=True))
    return log_p, tokens


def best_of_each(scores: Tensor, sequence: Tensor) -> Tensor:
    """The index of the highest score of each sequence that has any, in order."""
    order = scores.argsort(descending=True, stable=True)
    sequence, within = sequence[order].sort(stable=True)
    return order[within][torch.searchsorted(sequence, sequence.unique())]
