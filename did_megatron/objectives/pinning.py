"""Which tokens of a sequence are given: BOS, a prompt, or the spans around some blanks."""

from collections.abc import Sequence
from dataclasses import dataclass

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
        past_prompt = np.arange(len(sequences.tokens)) - np.repeat(
            sequences.offsets[:-1] + prompt_lengths, sequences.lengths
        )
        roles = np.select([past_prompt < 0, past_prompt == 0], [CLOSED, OPEN], FREE)
        return cls(sequences.tokens, sequences.offsets, roles.astype(np.int8))

    @property
    def free_counts(self) -> np.ndarray:
        return np.diff(offsets_of(self.roles == FREE)[self.offsets])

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


def pin_spans(examples: PinnedSequences, fraction: float, rng: np.random.Generator) -> PinnedSequences:
    """Turns that share of the examples that have no prompt into prompts and templates."""
    if not fraction:
        return examples
    pinned = PinnedSequences(examples.tokens, examples.offsets, examples.roles.copy())
    has_no_prompt = examples.roles[examples.offsets[:-1]] == OPEN
    for index in np.flatnonzero(has_no_prompt & (rng.random(len(examples)) < fraction)).tolist():
        roles = pinned.roles_of(index)
        roles[:] = _template_roles(len(roles) - 1, rng)
    return pinned


def _template_roles(length: int, rng: np.random.Generator) -> np.ndarray:
    """Draws roles for BOS and `length` tokens, of which any number are pinned. A blank or a span may be empty."""

    def split(total: int, parts: int) -> np.ndarray:
        return np.diff(np.sort(rng.integers(0, total + 1, parts - 1)), prepend=0, append=total)

    given = int(rng.integers(0, length + 1))
    if rng.random() < PROMPT_SHARE:
        blanks, spans = 1, np.array([given, 0])
    else:
        blanks, starts_blank, ends_blank = int(rng.geometric(1 - ANOTHER_BLANK)), *(rng.random(2) < (0.2, 0.4))
        inner = max(1, blanks + 1 - int(starts_blank) - int(ends_blank))
        spans = np.zeros(blanks + 1, np.int64)
        spans[int(starts_blank) :][:inner] = split(given, inner)
    runs = np.empty(2 * blanks + 1, np.int64)
    runs[0::2], runs[1::2] = spans, split(length - given, blanks)
    runs[0] += 1
    roles = np.repeat(np.resize([CLOSED, FREE], len(runs)), runs)
    before_blanks = runs.cumsum()[:-1:2] - 1
    roles[before_blanks[roles[before_blanks] == CLOSED]] = OPEN
    return roles
