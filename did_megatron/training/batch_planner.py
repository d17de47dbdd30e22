"""Turns the data stream into micro-batches, ahead of the model."""

import contextlib
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from did_megatron.checkpoints.progress import Progress, Skipped
from did_megatron.core.batch import MicroBatch, NoisyBatch
from did_megatron.core.model import Transformer
from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline.stream import Stream
from did_megatron.objectives.base import Objective
from did_megatron.parallel.load_balancing import balance, count_groups, filler_for
from did_megatron.parallel.mesh import Mesh
from did_megatron.recipes.schema import Recipe
from did_megatron.threads import side_thread
from did_megatron.training.batches import Batches
from did_megatron.training.corruption import corrupt_share


@dataclass(frozen=True)
class StepPlan:
    """One step's data, ready for the network."""

    step: int
    position: int  # of its first example in the data stream
    end: int  # the position after its last. Skipped examples may lie between the two
    sequences: int  # this and the next two are of the global batch
    clean_tokens: int
    free_tokens: int
    corrupted: NoisyBatch  # the share of this rank's group, which is all of a small batch
    batches: list[MicroBatch]  # this rank's share
    load: float  # that share's FLOPs in the layers
    # The share's useful work, without filler or unprojected rows. It is 0 on the ranks that do not report it.
    kept_tokens: int
    flops: float


class BatchPlanner:
    """Plans steps: a rank corrupts its group's share of the global batch, and computes its own sequences' targets."""

    def __init__(
        self,
        recipe: Recipe,
        objective: Objective,
        network: Transformer,
        mesh: Mesh,
        device: torch.device,
        skipped: Sequence[Skipped] = (),
    ) -> None:
        self._recipe = recipe
        self._objective = objective
        self._network = network
        self._mesh = mesh
        self._device = device
        self._skipped = skipped
        self._new_skips = [skip for skip in recipe.data.skips if all(skip != one.steps for one in skipped)]
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pending = deque[Future[StepPlan]]()
        self._start_next: Iterator[Future[StepPlan]] = iter(())

    @property
    def is_ready(self) -> bool:
        """Whether the next of `plans` is ready, and has not failed."""
        return not self._pending or (self._pending[0].done() and not self._pending[0].exception())

    def balance(self, corrupted: NoisyBatch, groups: int = 1) -> list[list[list[int]]]:
        """The sequences' indices by rank of a group, and by micro-batch."""
        lengths = corrupted.noisy.lengths
        costs = self._network.architecture.layer_flops(lengths)
        budget = self._recipe.train.micro_batch_tokens
        # Interleaving needs a multiple of the pipeline's length, and with fewer micro-batches stages would only wait.
        return balance(lengths, costs, self._mesh.dp_size // groups, budget, multiple=self._recipe.parallel.pp)

    def micro_batch(self, corrupted: NoisyBatch, members: list[int]) -> MicroBatch:
        chosen = corrupted.select(members)
        kernels: Any = self._network.kernels
        divisor = math.lcm(self._mesh.tp.size if self._mesh.tp.sequence_parallel else 1, kernels.pack_multiple)
        filler = filler_for(len(chosen.noisy.tokens), self._recipe.data.seq_len, divisor)
        return self._objective.micro_batch(self._network, chosen, filler, self._device)

    def plans(self, stream: Stream, start: Progress, last: int, gives_up: Callable[[], bool]) -> Iterator[StepPlan]:
        """Yields the plan of each step after `start`. They are made in a thread, two steps ahead.

        The caller must call `plan_ahead` once in each step. `gives_up` ends a wait for data.
        """
        closed = threading.Event()
        for source in stream.sources:
            source.gives_up = lambda: closed.is_set() or gives_up()
        steps = range(start.step + 1, last + 1)
        position = start.position

        def plan_next(step: int) -> StepPlan:
            nonlocal position
            plan = self.plan(stream, step, position)
            position = plan.end
            return plan

        with side_thread("planner") as thread, contextlib.ExitStack() as stack:
            stack.callback(closed.set)
            self._start_next = (thread.submit(plan_next, step) for step in steps)
            self._pending = deque(itertools.islice(self._start_next, 2))
            for _ in steps:
                yield self._pending.popleft().result()

    def plan_ahead(self) -> None:
        """Starts on one more plan. Planning takes the GIL, so call it only when a step's kernels are all launched."""
        self._pending.extend(itertools.islice(self._start_next, 1))

    def plan(self, stream: Stream, step: int, position: int) -> StepPlan:
        cutter = Batches(stream, self._skipped)
        for skipped_step in itertools.chain(*(skip for skip in self._new_skips if skip.start == step)):
            position = cutter.end_of(self._recipe.train, skipped_step, position)
        position, _ = cutter.next_stretch(position)
        bodies, end = cutter.take(self._recipe.train, step, position)

        clean_tokens = sum(len(body.tokens) + 1 for body in bodies)
        groups = count_groups(self._recipe, self._objective, clean_tokens, self._mesh.dp_size)
        group, rank_in_group = divmod(self._mesh.dp_rank, self._mesh.dp_size // groups)
        rng = np.random.default_rng(derive_seed(self._recipe.run.seed, "noise", step))
        _, corrupted, free = corrupt_share(self._objective, bodies, stream.tokenizer.info.bos, rng, group, groups)
        own = self.balance(corrupted, groups)[rank_in_group]
        with self._off_the_main_stream():
            batches = [self.micro_batch(corrupted, members) for members in own]

        kept = corrupted.noisy.lengths[list(itertools.chain(*own))]
        load = float(self._network.architecture.layer_flops(kept).sum())
        flops = load + self._network.architecture.head_flops(sum(batch.head_rows for batch in batches))
        useful_work = (int(kept.sum()), flops) if self._mesh.reports else (0, 0.0)
        return StepPlan(step, position, end, len(bodies), clean_tokens, free, corrupted, batches, load, *useful_work)

    @contextlib.contextmanager
    def _off_the_main_stream(self) -> Iterator[None]:
        """Uses a separate CUDA stream, so that waiting for the targets' sizes does not stall the model's kernels.

        A plan's memory is safe to reuse once its step has returned: the engine has waited for the gradient's norm.
        """
        if self._side_stream is None:
            yield
            return
        torch.cuda.set_device(self._device)  # each thread has its own current device
        with torch.cuda.stream(self._side_stream):
            yield
        self._side_stream.synchronize()
