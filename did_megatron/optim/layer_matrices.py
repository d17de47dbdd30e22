"""Gathers each matrix of the layers on one rank, from the slices that ZeRO and tensor parallelism leave."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from did_megatron.core.model import ParameterRole
from did_megatron.tensor_shards import PartitionSlice, Placement

ROUND = 2**25  # the elements that a rank gathers at once, unless one matrix has more


class _Piece(NamedTuple):
    """Consecutive elements of a rank's parameter. Sorted, they run through one tensor-parallel shard after another."""

    name: str
    corner: tuple[int, int]
    start: int
    size: int


_ByRank = list[list[_Piece]]


class LayerMatrices:
    """The attention and MLP matrices of a rank's layers."""

    def __init__(
        self,
        placements: Iterable[tuple[Tensor, Placement]],
        like: Tensor,
        slice_of: Callable[[Tensor], PartitionSlice | None] = lambda whole: PartitionSlice(whole, 0, whole.numel(), 0),
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """`group` has the ranks that share these layers. Matrices are sent with the device and type of `like`."""
        self.placements = {weight: placement for weight, placement in placements if placement.role.matrix_rows}
        self._by_name = {placement.name: placement for placement in self.placements.values()}
        self._like = like
        self._slice_of = slice_of
        self._group = group if group and group.size() > 1 else None
        self._slices = dict[str, PartitionSlice]()
        self._rounds = dict[tuple[int, ...], list[tuple[_ByRank, _ByRank]]]()

    def transform(
        self, values: Mapping[Tensor, Tensor], change: Callable[[list[tuple[Tensor, ParameterRole]]], None]
    ) -> None:
        """Has `change` rewrite whole matrices in place, each on one rank. All ranks of the group must call it.

        `values` maps partitions of the master weights to tensors with the same layout, which also take the result.
        """
        if (key := tuple(map(id, values))) not in self._rounds:
            self._rounds[key] = self._plan(values)
        for sent, received in self._rounds[key]:
            slices = (self._slices[piece.name] for piece in chain(*sent))
            own = [values[one.partition].view(-1).narrow(0, one.offset, one.size) for one in slices]
            parts = dict(zip(chain(*received), self._exchange(own, sent, received), strict=True))
            by_name = defaultdict[str, list[_Piece]](list)
            for piece in sorted(parts):
                by_name[piece.name].append(piece)
            wholes = {name: self._join(name, [parts[piece] for piece in pieces]) for name, pieces in by_name.items()}
            change([(whole, self._by_name[name].role) for name, whole in wholes.items()])
            for name, pieces in by_name.items():
                shards = wholes[name].unflatten(1, (-1, self._by_name[name].columns)).transpose(0, 1)
                parts.update(zip(pieces, shards.flatten().split([piece.size for piece in pieces]), strict=True))
            for target, result in zip(own, self._exchange(list(parts.values()), received, sent), strict=True):
                target.copy_(result)

    def _join(self, name: str, parts: list[Tensor]) -> Tensor:
        placement = self._by_name[name]
        return torch.cat(parts).view(-1, placement.shape[0], placement.columns).transpose(0, 1).flatten(1)

    def _exchange(self, parts: list[Tensor], sent: _ByRank, received: _ByRank) -> Sequence[Tensor]:
        parts = [part.to(self._like) for part in parts]
        if self._group is None:
            return parts
        leaving, arriving = ([sum(piece.size for piece in pieces) for pieces in side] for side in (sent, received))
        result = self._like.new_empty(sum(arriving))
        dist.all_to_all_single(result, torch.cat(parts or [result[:0]]), arriving, leaving, group=self._group)
        return result.split([piece.size for piece in chain(*received)])

    def _plan(self, partitions: Mapping[Tensor, Tensor]) -> list[tuple[_ByRank, _ByRank]]:
        """For each round, the pieces that this rank sends to each rank, and those that it receives from each."""
        own = []
        for weight, placement in self.placements.items():
            if (found := self._slice_of(weight)) and found.size and found.partition in partitions:
                self._slices[placement.name] = found
                own.append(_Piece(placement.name, (placement.row, placement.column), found.start, found.size))
        held = [own] * (self._group.size() if self._group else 1)
        if self._group:
            dist.all_gather_object(held, own, self._group)
        names = {piece.name for piece in chain(*held)}
        sizes = {name: one.shape[0] * one.shape[1] for name, one in self._by_name.items() if name in names}
        rounds = []
        for owned in assign_matrices(sizes, len(held)):
            to_gather = owned[self._group.rank() if self._group else 0]
            sent = [[piece for piece in own if piece.name in theirs] for theirs in owned]
            received = [[piece for piece in theirs if piece.name in to_gather] for theirs in held]
            rounds.append((sent, received))
        return rounds


def assign_matrices(sizes: Mapping[str, int], ranks: int) -> list[list[list[str]]]:
    """The names of the matrices by round and rank. They go round-robin from the largest down, to even out a round."""
    rounds = list[list[list[str]]]()
    for index, name in enumerate(sorted(sizes, key=lambda name: -sizes[name])):
        # Rank 0 gets the largest of each turn, so it is the first to be full.
        if index % ranks == 0 and (not rounds or sum(sizes[one] for one in (name, *rounds[-1][0])) > ROUND):
            rounds.append([[] for _ in range(ranks)])
        rounds[-1][index % ranks].append(name)
    return rounds
