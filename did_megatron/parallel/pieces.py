"""Rectangles of whole tensors: what any layout's share of a weight comes down to. A vector counts as one column."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    name: str
    row: int  # of its first element, in the whole tensor
    column: int
    values: Tensor  # [rows, columns]

    def take_overlap(self, other: "Piece") -> int:
        """Copies from `other` the elements that both cover, and returns their number."""
        top, left = max(self.row, other.row), max(self.column, other.column)
        bottom = min(piece.row + piece.values.shape[0] for piece in (self, other))
        right = min(piece.column + piece.values.shape[1] for piece in (self, other))
        if top >= bottom or left >= right:
            return 0
        target, source = (
            piece.values[top - piece.row : bottom - piece.row, left - piece.column : right - piece.column]
            for piece in (self, other)
        )
        target.copy_(source)
        return target.numel()


@dataclass(frozen=True)
class Place:
    """Where a rank's parameter lies in the whole model's."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor, without the vocabulary's padding
    row: int
    column: int
    columns: int  # of the rank's parameter
    is_copy: bool  # whether another tensor-parallel rank answers for the same elements

    def pieces(self, flat: Tensor, start: int = 0) -> Iterator[Piece]:
        """Views of `flat`, the parameter's elements from `start` on: a part-row, whole rows, a part-row."""
        end = min(start + len(flat), (self.shape[0] - self.row) * self.columns)
        here = start
        while here < end:
            row, column = divmod(here, self.columns)
            width = min(self.columns - column, end - here)
            height = (end - here) // width if width == self.columns else 1
            values = flat[here - start :][: height * width].view(height, width)
            yield Piece(self.name, self.row + row, self.column + column, values)
            here += height * width
