"""Which tokens of a sequence are given: BOS, a prompt, or the spans around some blanks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from did_megatron.data_pipeline.sequences import Sequences, offsets_of
from did_megatron.model.roles import CLOSED, FREE, OPEN

# Of the examples with pinned spans, this share are prompts. In the others, each further blank has this chance.
PROMPT_SHARE, ANOTHER_BLANK = 0.4, 0.7


@dataclass(frozen=True)
class PinnedSequences(Sequences):
    """Sequences laid end to end, with a role for each token that says whether it is free or pinned."""

    roles: np.ndarray  # [tokens]

    @classmethod
    def after_prompts(cls, sequences: Sequences, prompt_lengths: np.ndarray | int = 0) -> "PinnedSequences":
        """Pins BOS and the next `prompt_lengths` tokens."""
        ends = np.minimum(np.add.outer(prompt_lengths, [0, 1, len(sequences.tokens)]), sequences.lengths[:, None])
        roles = np.tile(np.array([CLOSED, OPEN, FREE], np.int8), len(sequences))
        return cls(sequences.tokens, sequences.offsets, roles.repeat(np.diff(ends, prepend=0).ravel()))

    @property
    def free_counts(self) -> np.ndarray:
        return self.lengths - np.diff(self.segment_offsets.searchsorted(self.offsets))

    @property
    def segment_offsets(self) -> np.ndarray:
        """The offsets of the segments, each of which starts at a pinned token."""
        return np.append(np.flatnonzero(self.roles != FREE), len(self.roles))

    def roles_of(self, index: int) -> np.ndarray:
        return self.roles[self.offsets[index] : self.offsets[index + 1]]

    def token_indices(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """The indices of the tokens of those sequences."""
        starts, lengths = self.offsets[indices], self.lengths[indices]
        return np.arange(lengths.sum()) + np.repeat(starts - offsets_of(lengths)[:-1], lengths)

    def select(self, indices: Sequence[int] | np.ndarray) -> "PinnedSequences":
        chosen = self.token_indices(indices)
        return PinnedSequences(self.tokens[chosen], offsets_of(self.lengths[indices]), self.roles[chosen])

    def keep(self, kept: np.ndarray) -> "PinnedSequences":
        return PinnedSequences(self.tokens[kept], offsets_of(kept)[self.offsets], self.roles[kept])

    def extended(self, lengths: np.ndarray, token: int) -> "PinnedSequences":
        """The sequences with free copies of `token` at their ends, up to these lengths."""
        offsets = offsets_of(lengths)
        old = np.arange(len(self.tokens)) + np.repeat(offsets[:-1] - self.offsets[:-1], self.lengths)
        tokens, roles = np.full(offsets[-1], token, np.int64), np.full(offsets[-1], FREE, np.int8)
        tokens[old], roles[old] = self.tokens, self.roles
        return PinnedSequences(tokens, offsets, roles)

    def per_token(self, values: np.ndarray) -> np.ndarray:
        """Repeats each sequence's value over its tokens: [sequences] to [tokens]."""
        return np.repeat(values, self.lengths)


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
    pinned = PinnedSequences(examples.tokens, examples.offsets, examples.roles.copy())
    for index, drawn in spans.items():
        roles = pinned.roles_of(index)
        roles[:] = _template_roles(len(roles) - 1, drawn)
    return pinned


def _draw(length: int, rng: np.random.Generator) -> Spans:
    given, blanks, starts_blank, span_cuts = int(rng.integers(0, length + 1)), 1, 0, np.empty(0, np.int64)
    if rng.random() >= PROMPT_SHARE:
        blanks, starts_blank, ends_blank = int(rng.geometric(1 - ANOTHER_BLANK)), rng.random() < 0.2, rng.random() < 0.4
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
