"""Brings each matrix of the layers whole to one rank, from the stretches that ZeRO and tensor parallelism leave."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from did_megatron.core.layers import ParameterRole
from did_megatron.tensor_shards import PartitionSlice, Placement

ROUND = 2**25  # the elements that a rank holds whole at once, unless one matrix has more


class _Stretch(NamedTuple):
    """Consecutive elements of a rank's parameter. Sorted, they run through one tensor-parallel shard after another."""

    name: str
    corner: tuple[int, int]
    start: int
    size: int
    rank: int


class _Round(NamedTuple):
    """For each rank, the stretches that this one sends it and receives from it."""

    sent: list[list[_Stretch]]
    received: list[list[_Stretch]]


class LayerMatrices:
    """The attention and MLP matrices of a rank's layers."""

    def __init__(
        self,
        placements: Iterable[tuple[Tensor, Placement]],
        like: Tensor,
        slice_of: Callable[[Tensor], PartitionSlice | None] = lambda whole: PartitionSlice(whole, 0, whole.numel(), 0),
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """`group` has the ranks that share these layers, and matrices travel with the device and type of `like`."""
        self.placements = {weight: placement for weight, placement in placements if placement.role.matrix_rows}
        self._by_name = {placement.name: placement for placement in self.placements.values()}
        self._like, self._slice_of, self._group = like, slice_of, group if group and group.size() > 1 else None
        self._slices = dict[str, PartitionSlice]()
        self._rounds = dict[tuple[int, ...], list[_Round]]()

    def transform(
        self, values: Mapping[Tensor, Tensor], change: Callable[[list[tuple[Tensor, ParameterRole]]], None]
    ) -> None:
        """Has `change` rewrite whole matrices in place, each on one rank. All ranks of the group must call it.

        `values` gives for some partitions of the master weights a tensor that is laid out alike, and takes the result.
        """
        if (key := tuple(map(id, values))) not in self._rounds:
            self._rounds[key] = self._plan(values)
        for sent, received in self._rounds[key]:
            slices = (self._slices[stretch.name] for stretches in sent for stretch in stretches)
            own = [values[one.partition].view(-1).narrow(0, one.offset, one.size) for one in slices]
            order = [stretch for stretches in received for stretch in stretches]
            parts = dict(zip(order, self._exchanged(own, sent, received), strict=True))
            by_name = defaultdict[str, list[_Stretch]](list)
            for stretch in sorted(order):
                by_name[stretch.name].append(stretch)
            wholes = {name: self._joined(name, [parts[one] for one in ones]) for name, ones in by_name.items()}
            change([(whole, self._by_name[name].role) for name, whole in wholes.items()])
            for name, ones in by_name.items():
                shards = wholes[name].unflatten(1, (-1, self._by_name[name].columns)).transpose(0, 1)
                parts.update(zip(ones, shards.flatten().split([one.size for one in ones]), strict=True))
            for target, result in zip(own, self._exchanged([parts[one] for one in order], received, sent), strict=True):
                target.copy_(result)

    def _joined(self, name: str, parts: list[Tensor]) -> Tensor:
        placement = self._by_name[name]
        return torch.cat(parts).view(-1, placement.shape[0], placement.columns).transpose(0, 1).flatten(1)

    def _exchanged(
        self, parts: list[Tensor], sent: list[list[_Stretch]], received: list[list[_Stretch]]
    ) -> Sequence[Tensor]:
        parts = [part.to(self._like) for part in parts]
        if self._group is None:
            return parts
        leaving, arriving = ([sum(one.size for one in ones) for ones in side] for side in (sent, received))
        result = self._like.new_empty(sum(arriving))
        dist.all_to_all_single(result, torch.cat(parts or [result[:0]]), arriving, leaving, group=self._group)
        return result.split([one.size for ones in received for one in ones])

    def _plan(self, partitions: Mapping[Tensor, Tensor]) -> list[_Round]:
        rank, ranks = (self._group.rank(), self._group.size()) if self._group else (0, 1)
        own = []
        for weight, placement in self.placements.items():
            if (found := self._slice_of(weight)) and found.size and found.partition in partitions:
                self._slices[placement.name] = found
                own.append(_Stretch(placement.name, (placement.row, placement.column), found.start, found.size, rank))
        everyones = [own] * ranks
        if self._group:
            dist.all_gather_object(everyones, own, self._group)
        names = {stretch.name for stretches in everyones for stretch in stretches}
        places = deal({name: one.shape for name, one in self._by_name.items() if name in names}, ranks)
        count = 1 + max((turn for _, turn in places.values()), default=-1)
        rounds = [_Round([[] for _ in range(ranks)], [[] for _ in range(ranks)]) for _ in range(count)]
        for stretch in (stretch for stretches in everyones for stretch in stretches):
            owner, turn = places[stretch.name]
            if stretch.rank == rank:
                rounds[turn].sent[owner].append(stretch)
            if owner == rank:
                rounds[turn].received[stretch.rank].append(stretch)
        return rounds


def deal(shapes: Mapping[str, tuple[int, ...]], ranks: int) -> dict[str, tuple[int, int]]:
    """Each matrix's rank and round. They are dealt from the largest down, so that a round's shares are even."""
    order = sorted(shapes, key=lambda name: -shapes[name][0] * shapes[name][1])
    places, turn, held = {}, 0, 0
    for index, name in enumerate(order):
        if index % ranks == 0:  # the first rank's is the largest of each lap
            size = shapes[name][0] * shapes[name][1]
            turn, held = (turn + 1, size) if held and held + size > ROUND else (turn, held + size)
        places[name] = index % ranks, turn
    return places
