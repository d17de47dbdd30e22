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
from did_megatron.model.transformer import Transformer
from did_megatron.objectives.base import Objective
from did_megatron.objectives.batches import MicroBatch, NoisyBatch
from did_megatron.objectives.noise import stratified_times
from did_megatron.objectives.pinning import PinnedSequences, pin_spans
from did_megatron.parallel.layout import Layout
from did_megatron.recipes.schema import Recipe
from did_megatron.seeds import derive_seed
from did_megatron.training.load_balancing import balance, filler_for


@dataclass(frozen=True)
class StepPlan:
    """One step's data, ready for the network."""

    step: int
    position: int  # in the data stream
    corrupted: NoisyBatch  # the global batch
    batches: list[MicroBatch]  # this rank's share
    flops: float  # that share's useful work, on the one rank that reports it: no filler, and only projected rows
    imbalance: float  # how far the busiest data rank's work is above the mean, as a share of it


def corrupt_for_training(objective: Objective, batch: Batch, rng: np.random.Generator) -> NoisyBatch:
    clean = pin_spans(
        PinnedSequences.after_prompts(batch, batch.prompt_lengths), objective.settings.pinned_fraction, rng
    )
    return objective.corrupt(clean, stratified_times(len(clean), rng, objective.min_t), rng)


def _use_one_thread() -> None:
    """Keeps this thread from starting a second team of OpenMP threads, which would halve a CPU run's speed."""
    torch.get_num_threads()  # a thread takes the process's count at its first call, which would undo the next line
    torch.set_num_threads(1)


class BatchPlanner:
    """Plans steps: every rank corrupts the whole global batch, and computes the targets of its own share."""

    def __init__(
        self, recipe: Recipe, objective: Objective, network: Transformer, layout: Layout, device: torch.device
    ) -> None:
        self._recipe, self._objective, self._network = recipe, objective, network
        self._layout, self._device, self._skips = layout, device, recipe.data.skips
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def balance(self, corrupted: NoisyBatch) -> list[list[list[int]]]:
        lengths, budget = corrupted.noisy.lengths, self._recipe.train.micro_batch_tokens
        costs = self._network.architecture.layer_flops(lengths)
        # Interleaving needs a multiple of the pipeline's length, and with fewer micro-batches stages would only wait.
        return balance(lengths, costs, self._layout.dp_size, budget, multiple=self._recipe.parallel.pp)

    def micro_batch(self, corrupted: NoisyBatch, members: list[int]) -> MicroBatch:
        chosen, tp = corrupted.select(members), self._layout.tp
        filler = filler_for(len(chosen.noisy.tokens), self._recipe.data.seq_len, tp.size if tp.sequence_parallel else 1)
        return self._objective.micro_batch(self._network, chosen, filler, self._device)

    def plans(self, stream: Stream, start: Progress, last: int, gives_up: Callable[[], bool]) -> Iterator[StepPlan]:
        """Yields the plan of each step after `start`. The next is made in a thread while the caller runs this one.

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

    def plan(self, stream: Stream, step: int, position: int) -> StepPlan:
        size, tokens = self._recipe.train.batch_size, self._recipe.train.batch_tokens or 0
        for _ in range(sum(len(skip) for skip in self._skips if skip.start == step)):
            position += size or len(stream.take_tokens(position, tokens))
        clean = stream.take(position, size) if size else stream.take_tokens(position, tokens)
        rng = np.random.default_rng(derive_seed(self._recipe.run.seed, "noise", step))
        corrupted = corrupt_for_training(self._objective, clean, rng)
        assignments, architecture, own = self.balance(corrupted), self._network.architecture, self._layout.dp_rank
        with self._off_the_main_stream():
            batches = [self.micro_batch(corrupted, members) for members in assignments[own]]
        costs = architecture.layer_flops(corrupted.noisy.lengths)
        loads = np.array([sum(costs[members].sum() for members in micro_batches) for micro_batches in assignments])
        flops = loads[own] + architecture.head_flops(sum(batch.head_rows for batch in batches))
        imbalance = float(loads.max() / loads.mean() - 1)
        return StepPlan(step, position, corrupted, batches, float(flops) * self._layout.reports, imbalance)

    @contextlib.contextmanager
    def _off_the_main_stream(self) -> Iterator[None]:
        """Uses a CUDA stream of its own, so that waiting for the targets' sizes does not stall the model's kernels.

        A plan's memory is safe to reuse once its step has returned: DeepSpeed has waited for the gradient's norm.
        """
        if self._side_stream is None:
            yield
            return
        torch.cuda.set_device(self._device)  # each thread has its own current device
        with torch.cuda.stream(self._side_stream):
            yield
        self._side_stream.synchronize()
