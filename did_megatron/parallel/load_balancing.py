"""Load balancing: shares a noisy global batch among ranks and micro-batches, so that the ranks finish together."""

import heapq
import math

import numpy as np

from did_megatron.core.process import Process, TokenwiseNoise
from did_megatron.recipes.constraints import divisors
from did_megatron.recipes.schema import Recipe

# A group's clean tokens: few enough to corrupt within a step, and enough to keep its work near the expected work.
GROUP_TOKENS = 600_000


def count_groups(recipe: Recipe, objective: Process, tokens: float, ranks: int) -> int:
    """Among how many groups of data-parallel ranks a batch is split. Each corrupts and balances only its share."""
    # Under ZeRO 2 and 3 all ranks must make as many passes. An objective's own `corrupt` may draw in any order.
    if recipe.parallel.zero > 1 or type(objective).corrupt is not TokenwiseNoise.corrupt:
        return 1
    return next((groups for groups in divisors(ranks) if tokens <= groups * GROUP_TOKENS), ranks)


def balance(
    lengths: np.ndarray, costs: np.ndarray, ranks: int, budget: int, multiple: int = 1
) -> list[list[list[int]]]:
    """Returns sequence indices by rank and micro-batch. All ranks get as many micro-batches, some perhaps empty.

    A micro-batch stays within `budget` tokens, unless it is a single longer sequence. A rank's number of
    micro-batches is a multiple of `multiple`.
    """
    order = np.argsort(-costs, kind="stable").tolist()
    rounds = max(1, math.ceil(np.minimum(lengths, budget).sum() / (ranks * multiple * budget)))
    while (bins := _fill(order, lengths.tolist(), costs.tolist(), ranks * multiple * rounds, budget)) is None:
        rounds += 1 + rounds // 16

    assignments: list[list[list[int]]] = [[] for _ in range(ranks)]
    loads = np.zeros(ranks)
    for first in range(0, len(bins), ranks):
        for rank, (cost, members) in zip(np.argsort(loads, kind="stable"), bins[first : first + ranks], strict=True):
            assignments[rank].append(members)
            loads[rank] += cost
    return assignments


def _fill(
    order: list[int], lengths: list[int], costs: list[float], count: int, budget: int
) -> list[tuple[float, list[int]]] | None:
    """Puts each sequence into the cheapest bin so far. Returns the bins by falling cost, or None on an overflow."""
    bins: list[tuple[float, int, int, list[int]]] = [(0.0, number, 0, []) for number in range(count)]
    for index in order:
        cost, number, tokens, members = bins[0]
        if members and tokens + lengths[index] > budget:
            return None
        members.append(index)
        heapq.heapreplace(bins, (cost + costs[index], number, tokens + lengths[index], members))
    return [(cost, members) for cost, _, _, members in sorted(bins, reverse=True)]


def filler_for(tokens: int, seq_len: int, divisor: int = 1) -> int:
    """How many tokens round a micro-batch up to one of a few sizes: at least one, and at most 1/64 of a large one.

    The filler is a sequence of its own, so an empty micro-batch still touches every parameter. Each of the `divisor`
    ranks that split a micro-batch gets two tokens or more, since a single token would be compiled again.
    """
    multiple = 1 << max(0, min(tokens // 64, seq_len, 256).bit_length() - 1)
    multiple = max(1, multiple // divisor) * divisor
    return max(multiple - tokens % multiple, 2 * divisor - tokens)
