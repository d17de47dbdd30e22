"""How long collectives take among data-parallel ranks, and how many bytes each layout sends."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from did_megatron.parallel.buckets import wire_type
from did_megatron.recipes.schema import Recipe


@dataclass(frozen=True)
class Network:
    """The links between GPUs. Bandwidths are a ring's, in bytes a second: between nodes, all of a node's together."""

    within_node: float = 300e9
    between_nodes: float = 100e9
    latency: float = 100e-6  # of a collective between nodes
    node_gpus: int = 8


@dataclass(frozen=True)
class RankGroup:
    """Some ranks, each `stride` after the last. Their methods give the seconds of a collective on so many bytes."""

    network: Network
    size: int
    stride: int = 1

    def ring(self, size: float) -> float:
        """One trip: an all-gather or a reduce-scatter, or half of an all-reduce."""
        if self._nodes == 1:
            return size * _others(self.size) / self.network.within_node
        return size * _others(self.size) / self._own_bandwidth + self.network.latency

    def reduce_scatter(self, size: float) -> float:
        """Ours: an all-to-all within each node, and then one between them."""
        between = size * _others(self._nodes) / self._own_bandwidth + self.network.latency * (self._nodes > 1)
        return size * _others(self.size // self._nodes) / self.network.within_node + between

    def all_to_all(self, size: float) -> float:
        """Straight to every rank, so that all of a node's ranks send their own bytes over its links."""
        return self.ring(size * (1 if self._nodes == 1 else self.size // self._nodes))

    @property
    def _nodes(self) -> int:
        if self.size * self.stride <= self.network.node_gpus:
            return 1
        return self.size // math.gcd(self.size, max(1, self.network.node_gpus // self.stride))

    @property
    def _own_bandwidth(self) -> float:
        return self.network.between_nodes / min(self.stride, self.network.node_gpus)  # the other groups send too


def _others(ranks: int) -> float:
    return (ranks - 1) / ranks


class Traffic(NamedTuple):
    """The bytes that a data rank sends for each weight in a step, before the factor (ranks - 1) / ranks."""

    gradients: float
    weights: float
    hides_gradients: bool = False
    hides_weights: bool = False

    @classmethod
    def of(cls, recipe: Recipe, passes: float) -> "Traffic":
        parallel, size = recipe.parallel, 2 if recipe.train.precision == "bf16" else 4
        wire = wire_type(recipe).itemsize
        if parallel.overlaps:
            return cls(wire, size, True, True)
        if parallel.zero == 3:  # a pass gathers the weights twice
            return cls(wire * passes, 2 * size * passes)
        return cls(2 * wire * (passes if parallel.zero == 2 else 1), size)  # DeepSpeed all-reduces
