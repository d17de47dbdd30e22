"""Turns the data stream into micro-batches, one step ahead of the model."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from data_pipeline.stream import Stream
from did_megatron.checkpoints.store import Progress
from did_megatron.model.network import Network
from did_megatron.objectives.interface import Corrupted, MicroBatch, Objective
from did_megatron.parallel.world import World
from did_megatron.recipes.schema import Recipe
from did_megatron.seeds import derive_seed
from did_megatron.training.dealing import deal, filler_for


@dataclass(frozen=True)
class Plan:
    step: int
    corrupted: Corrupted  # the global batch
    batches: list[MicroBatch]  # this rank's share
    flops: float  # this rank's useful work: no filler, and only the rows that reach the head


class Planner:
    """Every rank corrupts the whole global batch, which is cheap, and computes targets for its own share."""

    def __init__(self, recipe: Recipe, objective: Objective, network: Network, world: World) -> None:
        self._recipe, self._objective, self._world = recipe, objective, world
        self._architecture, self._kernels = network.architecture, network.kernels
        self._side_stream = torch.cuda.Stream(world.device) if world.device.type == "cuda" else None

    def own_share(self, corrupted: Corrupted) -> list[list[int]]:
        lengths = corrupted.noisy.lengths
        costs = self._architecture.layer_flops(lengths)
        return deal(lengths, costs, self._world.size, self._recipe.train.micro_batch_tokens)[self._world.rank]

    def micro_batch(self, corrupted: Corrupted, members: list[int]) -> MicroBatch:
        chosen = corrupted.select(members)
        filler = filler_for(len(chosen.noisy.tokens), self._architecture.seq_len)
        return self._objective.micro_batch(chosen, filler, self._world.device, self._kernels)

    def plans(self, stream: Stream, start: Progress) -> Iterator[Plan]:
        """The plan of each step after `start`. The next is made in a thread while the caller runs this one."""
        first, last, size = start.step + 1, self._recipe.train.steps, self._recipe.train.batch_size
        position = start.sequences
        # A second team of OpenMP threads would halve the speed of training on a CPU.
        with ThreadPoolExecutor(1, "planner", initializer=torch.set_num_threads, initargs=(1,)) as thread:
            pending = thread.submit(self._plan, stream, first, position)
            for step in range(first, last + 1):
                plan = pending.result()
                position += size
                if step < last:
                    pending = thread.submit(self._plan, stream, step + 1, position)
                yield plan

    def _plan(self, stream: Stream, step: int, position: int) -> Plan:
        rng = np.random.default_rng(derive_seed(self._recipe.run.seed, "noise", step))
        clean = stream.take(position, self._recipe.train.batch_size)
        corrupted = self._objective.corrupt(clean, rng, self._recipe.objective.min_t)
        share = self.own_share(corrupted)
        with self._off_the_main_stream():
            batches = [self.micro_batch(corrupted, members) for members in share]
        flops = self._architecture.head_flops(sum(batch.head_rows for batch in batches))
        flops += sum(self._architecture.layer_flops(corrupted.noisy.lengths[members]).sum() for members in share)
        return Plan(step, corrupted, batches, float(flops))

    @contextlib.contextmanager
    def _off_the_main_stream(self) -> Iterator[None]:
        """Reading the N-ratio's sizes then waits for this stream only, and the model's kernels keep running.

        A plan's memory is safe to reuse once its step has returned: DeepSpeed has waited for the gradient's norm.
        """
        if self._side_stream is None:
            yield
            return
        torch.cuda.set_device(self._world.device)  # each thread has its own current device
        with torch.cuda.stream(self._side_stream):
            yield
        self._side_stream.synchronize()
