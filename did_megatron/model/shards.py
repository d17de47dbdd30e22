"""A rank's share of a weight, in any layout, as rectangles of the whole tensor. A vector counts as one column."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class TensorShard(NamedTuple):
    """A rectangle of the tensor called `name`."""

    name: str
    row: int  # of its first element, in the whole tensor
    column: int
    values: Tensor  # [rows, columns]

    def copy_overlap(self, other: "TensorShard") -> int:
        """Copies from `other` the elements that both cover, and returns their number."""
        top, left = max(self.row, other.row), max(self.column, other.column)
        bottom = min(shard.row + shard.values.shape[0] for shard in (self, other))
        right = min(shard.column + shard.values.shape[1] for shard in (self, other))
        if top >= bottom or left >= right:
            return 0
        target, source = (
            shard.values[top - shard.row : bottom - shard.row, left - shard.column : right - shard.column]
            for shard in (self, other)
        )
        target.copy_(source)
        return target.numel()

    def part_of(self, column: Tensor) -> Tensor:
        """Of one value for each row of the whole tensor, those for its own rows, on its device: [rows, 1]."""
        return column.view(-1, 1)[self.row :][: len(self.values)].to(self.values.device)


class PartitionSlice(NamedTuple):
    """Where a rank holds a parameter: `partition[offset : offset + size]` has its elements from `start` on."""

    partition: Tensor
    offset: int
    size: int
    start: int


@dataclass(frozen=True)
class Placement:
    """Where a rank's parameter lies in the whole model's."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor, without the vocabulary's padding
    columns: int  # of the rank's parameter
    row: int = 0  # of its first element, in the whole tensor
    column: int = 0
    is_replica: bool = False  # whether another tensor-parallel rank or pipeline stage saves the same elements

    def shards(self, flat: Tensor, start: int = 0) -> Iterator[TensorShard]:
        """Views of `flat`, the parameter's elements from `start` on: a part-row, whole rows, a part-row."""
        end = min(start + len(flat), (self.shape[0] - self.row) * self.columns)
        here = start
        while here < end:
            row, column = divmod(here, self.columns)
            width = min(self.columns - column, end - here)
            height = (end - here) // width if width == self.columns else 1
            values = flat[here - start :][: height * width].view(height, width)
            yield TensorShard(self.name, self.row + row, self.column + column, values)
            here += height * width
