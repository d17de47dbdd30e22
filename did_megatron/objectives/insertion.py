"""Growing packed drafts by insertion."""

import torch
from torch import Tensor

from data_pipeline.errors import InputError
from data_pipeline.sequences import Sequences
from did_megatron.model.network import Network, Outputs
from did_megatron.objectives.interface import Drafts
from did_megatron.ops.packing import Packing


def start_drafts(network: Network, prompts: Sequences) -> Drafts:
    """Only the gap at the end of each prompt is open."""
    weight = network.token_head.weight
    tokens = torch.from_numpy(prompts.tokens).to(weight.device)
    is_open = torch.zeros_like(tokens, dtype=torch.bool)
    is_open[prompts.offsets[1:] - 1] = True
    outputs = Outputs(weight.new_zeros(len(tokens), weight.shape[1]), torch.zeros_like(tokens, dtype=torch.float32))
    return Drafts(
        tokens, torch.from_numpy(prompts.lengths), is_open, torch.ones(len(prompts), dtype=torch.bool), outputs
    )


def refresh_outputs(network: Network, drafts: Drafts, packing: Packing, chosen: Tensor, noise: float) -> None:
    """Runs the network on the chosen sequences alone."""
    if not chosen.any():
        return
    device, lengths = drafts.tokens.device, drafts.lengths[chosen]
    rows = chosen.to(device)[packing.sequence].nonzero().squeeze(1)
    fresh = network(drafts.tokens[rows], Packing.of(lengths, device), torch.full(lengths.shape, noise, device=device))
    if not fresh.rate_logit.isfinite().all():
        raise InputError("the model's outputs are not finite, so it cannot be sampled: its weights have diverged")
    for held, new in zip(drafts.outputs, fresh, strict=True):
        held[rows] = new.to(held.dtype)
    drafts.stale &= ~chosen
    drafts.network_calls += 1


def fire_gaps(chance: Tensor, packing: Packing, room: Tensor, generator: torch.Generator) -> Tensor:
    """The gaps that take a token, in order. Where more fire than a sequence has room for, a random subset stays."""
    device = chance.device
    fired = (torch.rand(len(chance), dtype=chance.dtype, device=device, generator=generator) < chance).nonzero()[:, 0]
    fired = fired[torch.randperm(len(fired), device=device, generator=generator)]
    sequence, order = packing.sequence[fired].sort(stable=True)
    place_in_sequence = torch.arange(len(fired), device=device) - torch.searchsorted(sequence, sequence)
    return fired[order][place_in_sequence < room[sequence]].sort().values


def insert(drafts: Drafts, packing: Packing, gaps: Tensor, tokens: Tensor) -> None:
    # Each token before a fired gap is doubled, and the copy overwritten. So the new gap is open too.
    copies = torch.ones_like(drafts.tokens).index_fill_(0, gaps, 2)
    source = torch.repeat_interleave(copies, output_size=len(copies) + len(gaps))
    drafts.tokens = drafts.tokens[source]
    drafts.tokens[gaps + torch.arange(1, len(gaps) + 1, device=gaps.device)] = tokens
    drafts.is_open = drafts.is_open[source]
    drafts.outputs = Outputs(*(held[source] for held in drafts.outputs))
    grown = torch.bincount(packing.sequence[gaps], minlength=len(drafts.lengths)).cpu()
    drafts.lengths = drafts.lengths + grown
    drafts.stale |= grown > 0
