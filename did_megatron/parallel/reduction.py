"""Sums gradients over data-parallel ranks, each of which ends with its own part. Sums are in fp32, whatever travels."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from did_megatron.recipes.schema import Recipe


@dataclass(frozen=True)
class DataGroups:
    """The ranks that hold the same weights. Their numbers in `everyone` run through one node, and then the next."""

    everyone: dist.ProcessGroup
    levels: tuple[dist.ProcessGroup, ...]  # those of this node, and one from each node; or just everyone


def reduce_scatter(gradients: Tensor, groups: DataGroups, wire: torch.dtype) -> None:
    """Leaves in this rank's part of `gradients` its sum over the ranks.

    A node adds up its own first, or eight times as much would cross the network as in a ring.
    """
    total = gradients
    for group in groups.levels:
        parts = total.view(-1, group.size(), len(gradients) // groups.everyone.size()).transpose(0, 1)
        message = parts.contiguous() if parts.dtype == wire else parts.new_empty(parts.shape, dtype=wire).copy_(parts)
        total = _exchanged(message, group).sum(0, dtype=torch.float32)
    gradients.view(groups.everyone.size(), -1)[groups.everyone.rank()].copy_(total[0])


def sends_rows(recipe: Recipe, vocab_size: int, ranks: int) -> bool:
    """Whether a data rank reads so few tokens that `reduce_scatter_rows` is the quicker for the embedding."""
    tokens = recipe.train.batch_tokens or (recipe.train.batch_size or 0) * recipe.data.seq_len
    return ranks > 1 and not recipe.model.tied_embeddings and 2 * tokens <= vocab_size * ranks


def reduce_scatter_rows(table: Tensor, group: dist.ProcessGroup, wire: torch.dtype) -> None:
    """Does the same for a table [rows, width], and sends only the rows that are not zero. It waits for the device.

    Frequent tokens have low ids, and would all go to one rank. So rank r sums rows r, r + n, ... and hands them on.
    """
    ranks, rank, width = group.size(), group.rank(), table.shape[1]
    dealt = table.view(-1, ranks, width).transpose(0, 1)  # [ranks, rows a rank, width]
    ours = dealt.any(-1).contiguous()
    theirs = _exchanged(ours.view(torch.uint8), group).view(torch.bool)
    parts = torch.zeros(dealt.shape, dtype=wire, device=table.device)
    parts[theirs] = _exchanged(dealt[ours].to(wire), group, ours.sum(1).tolist(), theirs.sum(1).tolist())
    summed = parts.sum(0, dtype=torch.float32).to(wire)

    rows = torch.arange(len(table))
    own, owners = rows.chunk(ranks)[rank], rows[rank::ranks] // len(summed)
    counts = (destination.bincount(minlength=ranks).tolist() for destination in (owners, own % ranks))
    table[own[(own % ranks).argsort(stable=True)]] = _exchanged(summed, group, *counts).float()


def _exchanged(
    message: Tensor, group: dist.ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """An all-to-all along the first dimension, in equal parts unless their sizes are given."""
    result = message.new_empty(len(message) if received is None else sum(received), *message.shape[1:])
    dist.all_to_all_single(result, message, received, sent, group=group)
    return result
