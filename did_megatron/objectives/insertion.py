"""Growing packed drafts by insertion."""

import numpy as np
import torch
from torch import Tensor

from data_pipeline.errors import InputError
from did_megatron.model.network import Network, Outputs
from did_megatron.model.roles import FREE
from did_megatron.objectives.interface import Drafts
from did_megatron.objectives.pinning import Marked
from did_megatron.ops.head import chunk_rows, token_log_probs
from did_megatron.ops.packing import Packing

# An adaptive step lets the average new token come from a gap that had this chance to fire.
TYPICAL_CHANCE = 0.5


def start_drafts(network: Network, given: Marked, limits: np.ndarray) -> Drafts:
    weight = network.token_head.weight
    tokens, roles = (torch.from_numpy(array).to(weight.device) for array in (given.tokens, given.roles))
    outputs = Outputs(weight.new_zeros(len(tokens), weight.shape[1]), torch.zeros_like(tokens, dtype=torch.float32))
    lengths, stale = torch.from_numpy(given.lengths), torch.ones(len(given), dtype=torch.bool)
    return Drafts(tokens, roles, torch.zeros_like(tokens), lengths, torch.from_numpy(limits), stale, outputs)


def refresh_outputs(network: Network, drafts: Drafts, packing: Packing, chosen: Tensor, noise: Tensor) -> None:
    """Runs the network on the chosen sequences alone."""
    if not chosen.any():
        return
    device, lengths = drafts.tokens.device, drafts.lengths[chosen]
    rows = chosen.to(device)[packing.sequence].nonzero().squeeze(1)
    fresh = network(drafts.tokens[rows], drafts.roles[rows], Packing.of(lengths, device), noise[chosen].to(device))
    if not fresh.rate_logit.isfinite().all():
        raise InputError("the model's outputs are not finite, so it cannot be sampled: its weights have diverged")
    for held, new in zip(drafts.outputs, fresh, strict=True):
        held[rows] = new.to(held.dtype)
    drafts.stale &= ~chosen
    drafts.network_calls += 1


def unsaturated_share(rates: Tensor) -> float:
    """How much of what is missing one step can insert, given that a gap takes one token at most."""
    total, squares = torch.stack([rates.sum(), rates.square().sum()]).tolist()
    return TYPICAL_CHANCE * total / squares if squares else 1.0


def likeliest(network: Network, drafts: Drafts, packing: Packing, rates: Tensor) -> tuple[Tensor, Tensor]:
    """The gap and the token with the highest score, in each draft that has any."""
    gaps, weight = rates.nonzero().squeeze(1), network.token_head.weight
    chunks = drafts.outputs.hidden[gaps].split(chunk_rows(weight))
    best = [token_log_probs(rows, weight, network.vocabulary).max(-1) for rows in chunks]
    log_p, tokens = (torch.cat(parts) for parts in zip(*best, strict=True))
    order = (rates[gaps].log() + log_p).argsort(descending=True, stable=True)
    sequence, within = packing.sequence[gaps[order]].sort(stable=True)
    winners = order[within][torch.searchsorted(sequence, sequence.unique())]
    return gaps[winners], tokens[winners]


def fire_gaps(chance: Tensor, packing: Packing, room: Tensor, generator: torch.Generator) -> Tensor:
    """The gaps that take a token, in order. Where more fire than a sequence has room for, a random subset stays."""
    device = chance.device
    fired = (torch.rand(len(chance), dtype=chance.dtype, device=device, generator=generator) < chance).nonzero()[:, 0]
    fired = fired[torch.randperm(len(fired), device=device, generator=generator)]
    sequence, order = packing.sequence[fired].sort(stable=True)
    place_in_sequence = torch.arange(len(fired), device=device) - torch.searchsorted(sequence, sequence)
    return fired[order][place_in_sequence < room[sequence]].sort().values


def insert(drafts: Drafts, packing: Packing, gaps: Tensor, tokens: Tensor) -> None:
    # Each token before a fired gap is doubled, and the copy overwritten.
    copies = torch.ones_like(drafts.tokens).index_fill_(0, gaps, 2)
    source = torch.repeat_interleave(copies, output_size=len(copies) + len(gaps))
    drafts.tokens, drafts.roles, drafts.born = drafts.tokens[source], drafts.roles[source], drafts.born[source]
    new = gaps + torch.arange(1, len(gaps) + 1, device=gaps.device)
    drafts.tokens[new], drafts.roles[new], drafts.born[new] = tokens, FREE, drafts.steps
    drafts.outputs = Outputs(*(held[source] for held in drafts.outputs))
    grown = torch.bincount(packing.sequence[gaps], minlength=len(drafts.lengths)).cpu()
    drafts.lengths = drafts.lengths + grown
    drafts.stale |= grown > 0
