"""One dataset's examples, shuffled anew in each epoch, and read ahead in a thread."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass

import numpy as np

from did_megatron.data_pipeline.examples import Examples, Group
from did_megatron.data_pipeline.sequences import Body, offsets_of
from did_megatron.errors import OutageError

_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class _Place:
    epoch: int
    number: int  # of the pool in its epoch
    start: int  # the position of its first example
    members: list[int]  # its groups


@dataclass(frozen=True)
class _Pool:
    start: int
    groups: list[Group]
    order: np.ndarray  # of the examples, numbered through all of `groups`

    def bodies(self, first: int, count: int) -> list[Body]:
        numbers = self.order[first : first + count]
        offsets = offsets_of(np.array(list(map(len, self.groups))))
        which = np.searchsorted(offsets, numbers, side="right") - 1
        places = zip(which.tolist(), (numbers - offsets[which]).tolist(), strict=True)
        return [self.groups[group][index] for group, index in places]


class Epochs:
    """An endless sequence of one dataset's examples, in shuffled epochs.

    An epoch shuffles the groups, divides them into pools, and shuffles the examples of each pool together.
    """

    def __init__(self, examples: Examples, pool_size: int, seed: int) -> None:
        self.examples = examples
        self._pool_size = pool_size
        self._seed = seed
        self._pool = _Pool(0, [], np.empty(0, np.int64))
        self._groups: dict[int, Future[Group]] = {}
        self._has_read_ahead = False
        self.gives_up: Callable[[], bool] = lambda: False  # polled while waiting for a shard; True ends the wait

    def bodies(self, position: int) -> Iterator[Body]:
        """Yields the examples from `position` on, without end. Seeking reads only the pool that holds it."""
        while True:
            if not 0 <= position - self._pool.start < len(self._pool.order):
                self._load_pool(self.place_of(position))
            within = position - self._pool.start
            # Reading ahead starts halfway through a pool, so a caller that takes a few examples reads only one.
            if not self._has_read_ahead and 2 * within >= len(self._pool.order):
                self._has_read_ahead = True
                self._request(self.place_of(self._pool.start + len(self._pool.order)).members)
            wanted = self._pool.bodies(within, 64)
            yield from wanted
            position += len(wanted)

    def place_of(self, position: int) -> _Place:
        """The pool that holds the example at `position`."""
        counts = self.examples.counts
        epoch, within = divmod(position, self.examples.size)
        shuffled = np.random.default_rng([self._seed, epoch, 0]).permutation(len(counts))
        pools = -(-len(counts) // self._pool_size)
        edges = np.arange(pools + 1) * len(counts) // pools
        starts = offsets_of(counts[shuffled])[edges]
        number = int(np.searchsorted(starts, within, side="right")) - 1
        members = shuffled[edges[number] : edges[number + 1]].tolist()
        return _Place(epoch, number, position - within + int(starts[number]), members)

    def _load_pool(self, place: _Place) -> None:
        self._pool = _Pool(0, [], np.empty(0, np.int64))
        # A small dataset is one pool, which is read once and not every epoch.
        self._groups = {index: group for index, group in self._groups.items() if index in place.members}
        self._request(place.members)
        while wait([self._groups[index] for index in place.members], _POLL_SECONDS).not_done:
            if self.gives_up():
                raise OutageError(f"the next shards of {self.examples.dataset.location} did not arrive in time")
        groups = [self._groups[index].result() for index in place.members]
        order = np.random.default_rng([self._seed, place.epoch, 1 + place.number]).permutation(sum(map(len, groups)))
        self._pool = _Pool(place.start, groups, order)
        self._has_read_ahead = False

    def _request(self, members: list[int]) -> None:
        wanted: dict[int, Future[Group]] = {index: Future() for index in members if index not in self._groups}
        if wanted:
            self._groups |= wanted
            # A daemon, so that a download that hangs does not keep a stopped run alive.
            threading.Thread(target=self._read, args=(wanted,), name="shards", daemon=True).start()

    def _read(self, wanted: dict[int, Future[Group]]) -> None:
        """Reads groups into their futures. An error is raised only when its pool is needed."""
        try:
            for index, future in wanted.items():
                future.set_result(self.examples.read(index))
        except Exception as error:
            for future in wanted.values():
                if not future.done():
                    future.set_exception(error)
