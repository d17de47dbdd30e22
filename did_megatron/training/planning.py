"""Turns the data stream into micro-batches, one step ahead of the model."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from did_megatron.checkpoints.store import Progress
from did_megatron.data_pipeline.sequences import Batch
from did_megatron.data_pipeline.stream import Stream
from did_megatron.model.network import Network
from did_megatron.objectives.interface import Corrupted, MicroBatch, Objective
from did_megatron.objectives.noise import stratified_times
from did_megatron.objectives.pinning import Marked, pin_spans
from did_megatron.parallel.layout import Layout
from did_megatron.recipes.schema import ObjectiveSettings, Recipe
from did_megatron.seeds import derive_seed
from did_megatron.training.dealing import deal, filler_for


@dataclass(frozen=True)
class Plan:
    step: int
    position: int  # in the data stream
    corrupted: Corrupted  # the global batch
    batches: list[MicroBatch]  # this rank's share
    flops: float  # that share's useful work, on the one rank that reports it: no filler, and only projected rows
    imbalance: float  # how far the busiest data rank's work is above the mean, as a share of it


def corrupt_for_training(
    objective: Objective, settings: ObjectiveSettings, batch: Batch, rng: np.random.Generator
) -> Corrupted:
    clean = pin_spans(Marked.after_prompts(batch, batch.prompt_lengths), settings.pinned_fraction, rng)
    return objective.corrupt(clean, stratified_times(len(clean), rng, settings.lowest_t), rng)


def _use_one_thread() -> None:
    """A second team of OpenMP threads would halve the speed of training on a CPU."""
    torch.get_num_threads()  # a thread takes the process's count at its first call, which would undo the next line
    torch.set_num_threads(1)


class Planner:
    """Every rank corrupts the whole global batch, which is cheap, and computes targets for its own share."""

    def __init__(
        self, recipe: Recipe, objective: Objective, network: Network, layout: Layout, device: torch.device
    ) -> None:
        self._recipe, self._objective, self._network = recipe, objective, network
        self._layout, self._device, self._skips = layout, device, recipe.data.skips
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def deal(self, corrupted: Corrupted) -> list[list[list[int]]]:
        lengths, budget = corrupted.noisy.lengths, self._recipe.train.micro_batch_tokens
        costs = self._network.architecture.layer_flops(lengths)
        # Interleaving needs a multiple of the pipeline's length, and with fewer micro-batches stages would only wait.
        return deal(lengths, costs, self._layout.dp_size, budget, multiple=self._recipe.parallel.pp)

    def micro_batch(self, corrupted: Corrupted, members: list[int]) -> MicroBatch:
        chosen, tp = corrupted.select(members), self._layout.tp
        filler = filler_for(len(chosen.noisy.tokens), self._recipe.data.seq_len, tp.size if tp.splits_tokens else 1)
        return self._objective.micro_batch(self._network, chosen, filler, self._device)

    def plans(self, stream: Stream, start: Progress, last: int, gives_up: Callable[[], bool]) -> Iterator[Plan]:
        """The plan of each step after `start`. The next is made in a thread while the caller runs this one.

        `gives_up` ends a wait for data.
        """
        closed = threading.Event()
        for source in stream.sources:
            source.gives_up = lambda: closed.is_set() or gives_up()
        with ThreadPoolExecutor(1, "planner") as thread, contextlib.ExitStack() as stack:
            stack.callback(closed.set)
            threads = torch.get_num_threads()
            thread.submit(_use_one_thread).result()
            # That also set the count of threads yet to start, such as autograd's, and compiled graphs depend on it.
            torch.set_num_threads(threads)
            pending = thread.submit(self.plan, stream, start.step + 1, start.position)
            for step in range(start.step + 1, last + 1):
                plan = pending.result()
                if step < last:
                    pending = thread.submit(self.plan, stream, step + 1, plan.position + len(plan.corrupted.clean))
                yield plan

    def plan(self, stream: Stream, step: int, position: int) -> Plan:
        size, tokens = self._recipe.train.batch_size, self._recipe.train.batch_tokens or 0
        for _ in range(sum(len(skip) for skip in self._skips if skip.start == step)):
            position += size or len(stream.take_tokens(position, tokens))
        clean = stream.take(position, size) if size else stream.take_tokens(position, tokens)
        rng = np.random.default_rng(derive_seed(self._recipe.run.seed, "noise", step))
        corrupted = corrupt_for_training(self._objective, self._recipe.objective, clean, rng)
        hands, architecture, own = self.deal(corrupted), self._network.architecture, self._layout.dp_rank
        with self._off_the_main_stream():
            batches = [self.micro_batch(corrupted, members) for members in hands[own]]
        costs = architecture.layer_flops(corrupted.noisy.lengths)
        loads = np.array([sum(costs[members].sum() for members in hand) for hand in hands])
        flops = loads[own] + architecture.head_flops(sum(batch.head_rows for batch in batches))
        imbalance = float(loads.max() / loads.mean() - 1)
        return Plan(step, position, corrupted, batches, float(flops) * self._layout.reports, imbalance)

    @contextlib.contextmanager
    def _off_the_main_stream(self) -> Iterator[None]:
        """Reading the N-ratio's sizes then waits for this stream only, and the model's kernels keep running.

        A plan's memory is safe to reuse once its step has returned: DeepSpeed has waited for the gradient's norm.
        """
        if self._side_stream is None:
            yield
            return
        torch.cuda.set_device(self._device)  # each thread has its own current device
        with torch.cuda.stream(self._side_stream):
            yield
        self._side_stream.synchronize()
