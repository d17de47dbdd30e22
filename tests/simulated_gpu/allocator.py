"""Replays allocations under the rules of PyTorch's caching allocator (c10/cuda/CUDACachingAllocator.cpp)."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

MIB = 2**20


class Peaks(NamedTuple):
    live: int
    reserved: int


@dataclass(eq=False)
class _Block:
    segment: list  # its blocks, in order of address
    size: int
    is_free: bool = True


class _Pool:
    """The small or the large blocks of one stream. Nothing is given back, as happens only when the GPU is full."""

    def __init__(self, is_small, expandable):
        self.is_small = is_small
        self.expandable = expandable
        self.free = []
        self.reserved = 0
        self.only_segment = []

    def take(self, size):
        # The smallest that fits. The end of an expandable segment can grow, so it counts as the largest.
        fitting = [block for block in self.free if block.size >= size]
        block = min(fitting, key=lambda one: (self._can_grow(one), one.size), default=None) or self._reserve(size)
        self.free.remove(block)
        block.is_free = False
        if block.size - size > (0 if self.is_small or self.expandable else MIB):
            rest = _Block(block.segment, block.size - size)
            block.size = size
            block.segment.insert(block.segment.index(block) + 1, rest)
            self.free.append(rest)
        return block

    def give(self, block):
        place = block.segment.index(block)
        for neighbour in block.segment[max(place - 1, 0) : place + 2]:
            if neighbour.is_free:
                block.size += neighbour.size
                block.segment.remove(neighbour)
                self.free.remove(neighbour)
        block.is_free = True
        self.free.append(block)

    def _can_grow(self, block):
        return self.expandable and block is block.segment[-1]

    def _reserve(self, size):
        if self.expandable:
            segment = self.only_segment
            page = (2 if self.is_small else 20) * MIB
            size -= segment[-1].size if segment and segment[-1].is_free else 0
        else:
            segment = []
            page = (20 if MIB < size < 10 * MIB else 2) * MIB
        block = _Block(segment, -(-size // page) * page, is_free=False)
        self.reserved += block.size
        segment.append(block)
        self.give(block)
        return block


def replay(trace, expandable):
    """`trace` has a (key, stream, bytes) for each allocation, and the key again with no bytes when it is freed."""
    pools = {is_small: defaultdict(lambda small=is_small: _Pool(small, expandable)) for is_small in (True, False)}
    held = {}
    live = 0
    peak = 0
    for key, stream, size in trace:
        if size:
            size = -(-size // 512) * 512
            pool = pools[size <= MIB][stream]
            held[key] = pool, pool.take(size), size
            live += size
            peak = max(peak, live)
        elif key in held:
            pool, block, size = held.pop(key)
            pool.give(block)
            live -= size
    return Peaks(peak, sum(pool.reserved for of_size in pools.values() for pool in of_size.values()))
