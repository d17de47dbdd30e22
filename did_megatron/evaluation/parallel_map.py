"""Shares an evaluation's work among ranks that each hold the whole model."""

from collections.abc import Callable, Sequence
from typing import Any

from tqdm import tqdm

from did_megatron.objectives.elbo import ParallelMap
from did_megatron.parallel.world import World


def with_progress(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [function(item) for item in tqdm(items, unit="batch", leave=False, disable=None)]


def map_over_ranks(world: World) -> ParallelMap:
    """A parallel map over the ranks. Every rank must be given the same items, and gets all the results."""

    def parallel_map(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        own, results = items[world.rank :: world.size], [None] * len(items)

        def work(item: Any) -> Any:
            world.watchdog.note_progress()
            return function(item)

        with world.together():
            done = with_progress(work, own) if world.is_main else list(map(work, own))
        for rank, theirs in enumerate(world.share(done)):
            results[rank :: world.size] = theirs
        return results

    return parallel_map
