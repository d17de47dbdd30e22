"""Describes a rank's share of a weight as rectangles of the whole tensor, in any layout. A vector is one column."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from did_megatron.core.model import ParameterRole, Transformer


class TensorShard(NamedTuple):
    """A rectangle of the tensor called `name`."""

    name: str
    row: int  # of its first element, in the whole tensor
    column: int
    values: Tensor  # [rows, columns]

    def copy_overlap(self, other: "TensorShard") -> int:
        """Copies from `other` the elements that both cover, and returns their number."""
        top = max(self.row, other.row)
        left = max(self.column, other.column)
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
        """Takes one value for each row of the whole tensor, and returns those for this shard's rows: [rows, 1]."""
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
    role: ParameterRole
    shape: tuple[int, ...]  # of the whole tensor, without the vocabulary's padding
    columns: int  # of the rank's parameter
    row: int  # of the parameter's first element, in the whole tensor
    column: int
    is_replica: bool  # whether another tensor-parallel rank or pipeline stage saves the same elements

    def shards(self, flat: Tensor, start: int = 0) -> Iterator[TensorShard]:
        """Cuts `flat`, the parameter's elements from `start` on, into a partial row, whole rows and a partial row."""
        end = min(start + len(flat), (self.shape[0] - self.row) * self.columns)
        here = start
        while here < end:
            row, column = divmod(here, self.columns)
            width = min(self.columns - column, end - here)
            height = (end - here) // width if width == self.columns else 1
            values = flat[here - start :][: height * width].view(height, width)
            yield TensorShard(self.name, self.row + row, self.column + column, values)
            here += height * width


def placements_of(network: Transformer) -> list[tuple[Tensor, Placement]]:
    """Each parameter of a model or of a pipeline stage, and its place in the whole model."""
    sharding = network.sharding
    placements: list[tuple[Tensor, Placement]] = []
    for name, parameter, role in network.declared_parameters():
        shape = list(parameter.shape)
        corner = [0, 0]
        if role.split is not None:
            corner[role.split] = sharding.rank * shape[role.split]
            shape[role.split] *= sharding.size
        shape[0] = role.real_rows or shape[0]
        is_replica = bool(role.tied_to) or (role.split is None and sharding.rank > 0)
        placement = Placement(
            role.tied_to or name, role, tuple(shape), parameter[0].numel(), corner[0], corner[1], is_replica
        )
        placements.append((parameter, placement))
    return placements


def shards_of(network: Transformer) -> Iterator[TensorShard]:
    """Views of a model's weights, through which they can be read or set."""
    for parameter, placement in placements_of(network):
        yield from placement.shards(parameter.detach().view(-1))
