"""Token sequences laid end to end."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


@dataclass(frozen=True)
class Sequences:
    """Token sequences of any lengths, held as one flat array and its offsets."""

    tokens: np.ndarray
    offsets: np.ndarray  # from 0 to len(tokens)

    @staticmethod
    def of(sequences: Iterable[np.ndarray | list[int]]) -> "Sequences":
        parts = [np.asarray(sequence, dtype=np.int64) for sequence in sequences]
        lengths = np.array([len(part) for part in parts], dtype=np.int64)
        return Sequences(np.concatenate([np.empty(0, np.int64), *parts]), offsets_of(lengths))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]


@dataclass(frozen=True)
class Batch(Sequences):
    """Examples, each of which starts with BOS."""

    prompt_lengths: np.ndarray  # without the BOS; 0 for plain text

    @classmethod
    def after(cls, bos: int, bodies: "list[Body]") -> "Batch":
        start = np.array([bos], bodies[0].tokens.dtype)
        tokens = np.concatenate([part for body in bodies for part in (start, body.tokens)]).astype(np.int64)
        offsets = offsets_of(np.array([len(body.tokens) + 1 for body in bodies]))
        return cls(tokens, offsets, np.array([body.prompt_length for body in bodies], np.int64))


class Body(NamedTuple):
    """An example without its BOS."""

    tokens: np.ndarray
    prompt_length: int
