"""A process that holds a whole model, and shares work with any other ranks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from did_megatron import console
from did_megatron.checkpoints.weights import Weights, find_weights
from did_megatron.generation.inference import InferenceModel, resolve_device
from did_megatron.ops.allocator import use_expandable_segments
from did_megatron.parallel.world import Rendezvous, World, joined_world

HANG_SECONDS = 86_400  # a download may take hours


class ModelOptions(NamedTuple):
    """Which model to open, and how. `sampler` is imported, so it must come from the user and never from a file."""

    model: str | Path
    weights: str = "auto"
    trust: bool = False
    device: str = "auto"
    compile: bool = False
    sampler: str | None = None


class Worker(NamedTuple):
    """One rank's model. Only the main rank reports."""

    weights: Weights
    model: InferenceModel
    world: World | None = None

    @classmethod
    def open(cls, options: ModelOptions, world: World | None = None) -> "Worker":
        device = world.device if world else resolve_device(options.device)
        use_expandable_segments(device)
        with together(world):
            weights = find_weights(options.model, options.weights, trust=options.trust)
        if world:  # a run may have saved again while the ranks looked
            weights = world.share(weights)[0]
        with together(world):
            model = InferenceModel.of(weights, device, options.compile).with_sampler(options.sampler)
        return cls(weights, model, world)

    @property
    def is_main(self) -> bool:
        return not self.world or self.world.is_main

    def say(self, line: str) -> None:
        if self.is_main:
            console.say(line)

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Splits the items among the ranks. Every rank must be given the same items, and gets all the results."""
        share = items[self.world.rank :: self.world.size] if self.world else items
        done = []
        with together(self.world):
            for item in tqdm(share, unit="batch", leave=False, disable=None if self.is_main else True, delay=1):
                done.append(function(item))
                if self.world:
                    self.world.watchdog.note_progress()
        shares = self.world.share(done) if self.world else [done]
        return [shares[index % len(shares)][index // len(shares)] for index in range(len(items))]


def together(world: World | None) -> contextlib.AbstractContextManager[None]:
    """Inside this context, one rank's bad input is raised on all ranks."""
    return world.together() if world else contextlib.nullcontext()


@contextlib.contextmanager
def joined_worker(ranks: Rendezvous, options: ModelOptions) -> Iterator[Worker]:
    """This rank's worker. A single rank makes no process group."""
    if ranks.size == 1:
        yield Worker.open(options)
        return
    with joined_world(ranks, options.device, HANG_SECONDS) as world:
        world.watchdog.end_startup()
        yield Worker.open(options, world)
