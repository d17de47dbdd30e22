"""Shares an evaluation's work among ranks that each hold the whole model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from did_megatron.checkpoints.weights import Weights, find_weights
from did_megatron.objectives.elbo import ParallelMap
from did_megatron.parallel.world import World

HANG_SECONDS = 86_400  # a download may take hours


def shared_weights(world: World, name: str | Path, kind: str, trust: bool) -> Weights:
    """The same weights on every rank, though a run may save again between two ranks' looks."""
    world.watchdog.end_startup()
    with world.together():
        weights = find_weights(name, kind, trust=trust)
    return world.share(weights)[0]


def with_progress(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [function(item) for item in tqdm(items, unit="batch", leave=False, disable=None, delay=1)]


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
