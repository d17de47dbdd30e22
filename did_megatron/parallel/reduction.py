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
        received = torch.empty_like(message)
        dist.all_to_all_single(received, message, group=group)
        total = received.sum(0, dtype=torch.float32)
    gradients.view(groups.everyone.size(), -1)[groups.everyone.rank()].copy_(total[0])


def wire_type(recipe: Recipe) -> torch.dtype:
    """The type in which gradients travel. DeepSpeed's own reductions sum in that type, so they always get fp32."""
    is_halved = recipe.parallel.overlaps and recipe.parallel.reduce_precision == recipe.train.precision == "bf16"
    return torch.bfloat16 if is_halved else torch.float32
