"""Pins random spans of training examples, to teach a model prompts and infilling."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from did_megatron.core.batch import CLOSED, FREE, OPEN, PinnedSequences

PROMPT_SHARE = 0.4  # of the examples with pinned spans; the others are templates
ANOTHER_BLANK = 0.7  # the chance that a template has one more blank
# The rest are for `objective.spans=mixed`.
MIXED_PROMPT_SHARE = 0.25
OPEN_END = 0.2  # the share of templates whose text goes on after them
SHORT_BLANKS = (0.01, 0.52, 0.23, 0.12, 0.04, 0.025)  # the chance of each length from 0. The others are longer
_SHORT_EDGES = np.cumsum(SHORT_BLANKS)

# How many tokens after BOS are given, how many are then free, how many are given, and so on. The last are given.
# A run may be empty.
Runs = np.ndarray


@dataclass(frozen=True)
class SpanDrawer:
    """Chooses which parts of examples are given."""

    fraction: float
    is_mixed: bool
    seq_len: int

    def draw(self, lengths: np.ndarray, prompts: np.ndarray, rng: np.random.Generator) -> dict[int, Runs]:
        """Turns a share of the examples that have no prompt into prompts and templates."""
        if not self.fraction:
            return {}
        chosen = np.flatnonzero((prompts == 0) & (rng.random(len(lengths)) < self.fraction)).tolist()
        draw_runs = self._mixed_runs if self.is_mixed else _even_runs
        return {index: draw_runs(int(lengths[index]) - 1, rng) for index in chosen}

    def pinned_shares(self, length: int) -> np.ndarray:
        """Ten equally likely shares of an example's tokens that are given, if it has spans."""
        tenths = (np.arange(10) + 0.5) / 10
        if not self.is_mixed:
            return tenths
        rng = np.random.default_rng(0)
        return np.quantile([given_in(self._mixed_runs(length, rng)) for _ in range(200)], tenths) / max(length, 1)

    def _mixed_runs(self, length: int, rng: np.random.Generator) -> Runs:
        """Most blanks are short. Where the text goes on, the given part's length says nothing of the text's."""
        is_prompt = rng.random() < MIXED_PROMPT_SHARE
        goes_on = is_prompt or rng.random() < OPEN_END
        end = _log_uniform(1, self.seq_len, rng) if goes_on else length
        if end > length:  # to draw again would make short prompts common in short texts
            return np.array([0, length, 0])
        blanks = []
        for _ in range(0 if is_prompt else rng.geometric(1 - ANOTHER_BLANK)):
            size = int(_SHORT_EDGES.searchsorted(rng.random()))
            size = _log_uniform(size, max(size, end), rng) if size == len(SHORT_BLANKS) else size
            if size < end:  # a given token follows, since a blank at the end means all the rest of a text
                start = int(rng.integers(end - size))
                blanks.append((start, start + size))
        edges: list[int] = []
        for start, stop in sorted(blanks):
            if not edges or start > edges[-1]:  # joining blanks that touch would make long ones common
                edges += [start, stop]
        if goes_on or not edges:
            edges += [end if goes_on else 0, length]
        return np.diff(edges, prepend=0, append=length)


@dataclass(frozen=True)
class BlockShifter:
    """Gives some examples a prompt that is shorter than a block. In blocks, a prompt only moves where they start."""

    fraction: float
    block: int

    def draw(self, lengths: np.ndarray, prompts: np.ndarray, rng: np.random.Generator) -> dict[int, Runs]:
        chosen = np.flatnonzero((prompts == 0) & (rng.random(len(lengths)) < self.fraction)).tolist()
        given = rng.integers(np.minimum(lengths, self.block))
        return {index: np.array([given[index], lengths[index] - 1 - given[index], 0]) for index in chosen}

    def pinned_shares(self, length: int) -> np.ndarray:
        return (np.arange(10) + 0.5) / 10 * min(self.block - 1, length) / max(length, 1)


def _log_uniform(low: int, high: int, rng: np.random.Generator) -> int:
    """An integer from `low` to below `high`, or `low` if they are equal. Each doubling is as likely as any other."""
    return int(low * (high / low) ** rng.random())


def _even_runs(length: int, rng: np.random.Generator) -> Runs:
    """The given share is drawn evenly, and is cut at random places. So is the rest."""

    def split(total: int, parts: int) -> np.ndarray:
        return np.diff(np.sort(rng.integers(0, total + 1, max(0, parts - 1))), prepend=0, append=total)

    given = int(rng.integers(0, length + 1))
    if rng.random() < PROMPT_SHARE:
        return np.array([given, length - given, 0])
    blanks = int(rng.geometric(1 - ANOTHER_BLANK))
    starts_blank = int(rng.random() < 0.2)
    ends_blank = int(rng.random() < 0.4)
    spans = split(given, blanks + 1 - starts_blank - ends_blank)
    runs = np.zeros(2 * blanks + 1, np.int64)
    runs[2 * starts_blank :: 2][: len(spans)] = spans
    runs[1::2] = split(length - given, blanks)
    return runs


def given_in(runs: Runs) -> int:
    """The number of pinned tokens, besides BOS."""
    return int(runs[::2].sum())


def pin_spans(examples: PinnedSequences, spans: Mapping[int, Runs]) -> PinnedSequences:
    pinned = replace(examples, roles=examples.roles.copy())
    for index, runs in spans.items():
        roles = pinned.roles_of(index)
        roles[:] = np.append(CLOSED, np.repeat(np.resize([CLOSED, FREE], len(runs)), runs))
        before_blanks = runs.cumsum()[:-1:2]
        roles[before_blanks[roles[before_blanks] == CLOSED]] = OPEN
    return pinned
