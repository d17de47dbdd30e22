"""Token sequences laid end to end."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


@dataclass(frozen=True)
class Sequences:
    tokens: np.ndarray
    offsets: np.ndarray  # from 0 to len(tokens)

    @classmethod
    def of(cls, sequences: Iterable[np.ndarray | list[int]]) -> "Sequences":
        parts = [np.asarray(sequence, dtype=np.int64) for sequence in sequences]
        lengths = np.array([len(part) for part in parts], dtype=np.int64)
        return cls(np.concatenate([np.empty(0, np.int64), *parts]), offsets_of(lengths))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def select(self, indices: Iterable[int]) -> "Sequences":
        return Sequences.of(self[index] for index in indices)
