"""DID's quantities from their definitions, in integer arithmetic. Nothing here uses the product's code."""

import itertools
import math
from collections import defaultdict
from fractions import Fraction

import numpy as np


def count(y, x):
    """The ways that y is a subsequence of x, where the first token of each matches only the other's."""
    ways = [1] + [0] * (len(y) - 1)
    for token in x[1:]:
        for i in range(len(y) - 1, 0, -1):
            if y[i] == token:
                ways[i] += ways[i - 1]
    return ways[-1]


def ratios_by_definition(x, y):
    inserted = {(i, v): count([*y[: i + 1], v, *y[i + 1 :]], x) for i in range(len(y)) for v in set(x[1:])}
    return {key: Fraction(ways, count(y, x)) for key, ways in inserted.items() if ways}


def _prefix_table(x, y):
    """table[i, j]: the ways that y[:i] lies in x[:j]."""
    table = np.zeros((len(y) + 1, len(x) + 1), dtype=object)
    table[0] = 1
    for i, token in enumerate(y):
        table[i + 1, 1:] = np.cumsum(np.where(x == token, table[i, :-1], 0))
    return table


def ratios_by_full_table(x, y):
    """The same from whole tables of big integers, for longer inputs."""
    x, y = np.array(x[1:]), np.array(y[1:])
    before, after = _prefix_table(x, y), _prefix_table(x[::-1], y[::-1])[::-1, ::-1]
    ways = defaultdict(int)
    for i, j in zip(*np.nonzero((before[:, :-1] != 0) & (after[:, 1:] != 0)), strict=True):
        ways[int(i), int(x[j])] += before[i, j] * after[i, j + 1]
    return {key: value / before[-1, -1] for key, value in ways.items()}


def corruptions(x):
    """Each distinct result of deleting from x."""
    kept = (itertools.combinations(x[1:], size) for size in range(len(x)))
    return sorted({(x[0], *body) for body in itertools.chain.from_iterable(kept)})


def chance_of(y, x, deleted):
    return count(y, x) * deleted ** (len(x) - len(y)) * (1 - deleted) ** (len(y) - 1)


def segments(tokens, roles):
    """Each pinned token, with the free ones after it."""
    starts = [place for place, role in enumerate(roles) if role] + [len(tokens)]
    return [tuple(tokens[start:end]) for start, end in itertools.pairwise(starts)]


def true_score(fills, y_segments, deleted, vocab_size):
    """s*[i, v] for a distribution over tuples of segments. It is all zero where y cannot occur."""
    score, total = np.zeros((sum(map(len, y_segments)), vocab_size)), 0
    for x_segments, chance in fills.items():
        pairs = list(zip(x_segments, y_segments, strict=True))
        if weight := chance * math.prod(deleted ** len(x) * count(y, x) for x, y in pairs):
            total, first = total + weight, 0
            for x, y in pairs:
                for (gap, token), ratio in ratios_by_definition(x, y).items():
                    score[first + gap, token] += weight * ratio
                first += len(y)
    return score / (total or 1)
