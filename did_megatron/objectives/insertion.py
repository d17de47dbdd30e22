"""Growing packed drafts by insertion."""

import torch
from torch import Tensor

from did_megatron.model.network import Network, Outputs
from did_megatron.model.roles import FREE
from did_megatron.objectives.drafts import Drafts, best_of_each, likeliest_tokens
from did_megatron.ops.packing import Packing

# An adaptive step lets the average new token come from a gap that had this chance to fire.
TYPICAL_CHANCE = 0.5


def unsaturated_share(rates: Tensor) -> float:
    """How much of what is missing one step can insert, given that a gap takes one token at most."""
    total, squares = torch.stack([rates.sum(), rates.square().sum()]).tolist()
    return TYPICAL_CHANCE * total / squares if squares else 1.0


def likeliest(network: Network, drafts: Drafts, packing: Packing, rates: Tensor) -> tuple[Tensor, Tensor]:
    """The gap and the token with the highest score, in each draft that has any."""
    gaps = rates.nonzero().squeeze(1)
    log_p, tokens = likeliest_tokens(network, drafts.outputs.hidden[gaps])
    winners = best_of_each(rates[gaps].log() + log_p, packing.sequence[gaps])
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
