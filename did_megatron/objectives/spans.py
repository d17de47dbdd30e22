"""Pins random spans of training examples, to teach a model prompts and infilling."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from did_megatron.core.batch import CLOSED, FREE, OPEN, PinnedSequences

PROMPT_SHARE = 0.4  # of the examples with pinned spans; the others are templates
ANOTHER_BLANK = 0.7  # the chance that a template has one more blank


class Spans(NamedTuple):
    """What is drawn for an example with pinned spans. A blank or a span may be empty."""

    given: int  # pinned tokens, besides BOS
    first: int  # 1 if it starts with a blank
    span_cuts: np.ndarray
    blank_cuts: np.ndarray


def draw_spans(lengths: np.ndarray, prompts: np.ndarray, fraction: float, rng: np.random.Generator) -> dict[int, Spans]:
    """Chooses that share of the examples that have no prompt, to become prompts and templates."""
    chosen = np.flatnonzero((prompts == 0) & (rng.random(len(lengths)) < fraction)).tolist() if fraction else []
    return {index: _draw(int(lengths[index]) - 1, rng) for index in chosen}


def pin_spans(examples: PinnedSequences, spans: Mapping[int, Spans]) -> PinnedSequences:
    pinned = replace(examples, roles=examples.roles.copy())
    for index, drawn in spans.items():
        roles = pinned.roles_of(index)
        roles[:] = _template_roles(len(roles) - 1, drawn)
    return pinned


def _draw(length: int, rng: np.random.Generator) -> Spans:
    given = int(rng.integers(0, length + 1))
    blanks = 1
    starts_blank = False
    span_cuts = np.empty(0, np.int64)
    if rng.random() >= PROMPT_SHARE:
        blanks = int(rng.geometric(1 - ANOTHER_BLANK))
        starts_blank = rng.random() < 0.2
        ends_blank = rng.random() < 0.4
        span_cuts = rng.integers(0, given + 1, max(0, blanks - starts_blank - ends_blank))
    return Spans(given, int(starts_blank), span_cuts, rng.integers(0, length - given + 1, blanks - 1))


def _template_roles(length: int, drawn: Spans) -> np.ndarray:
    """The roles of BOS and `length` tokens."""

    def split(total: int, cuts: np.ndarray) -> np.ndarray:
        return np.diff(np.sort(cuts), prepend=0, append=total)

    runs = np.zeros(2 * len(drawn.blank_cuts) + 3, np.int64)
    runs[2 * drawn.first :: 2][: len(drawn.span_cuts) + 1] = split(drawn.given, drawn.span_cuts)
    runs[1::2] = split(length - drawn.given, drawn.blank_cuts)
    runs[0] += 1
    roles = np.repeat(np.resize([CLOSED, FREE], len(runs)), runs)
    before_blanks = runs.cumsum()[:-1:2] - 1
    roles[before_blanks[roles[before_blanks] == CLOSED]] = OPEN
    return roles
