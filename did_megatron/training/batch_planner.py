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

from did_megatron.checkpoints.store import Progress, Skipped
from did_megatron.core.batch import MicroBatch, NoisyBatch
from did_megatron.core.model import Transformer
from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline.sequences import Body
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
    corrupted: NoisyBatch  # the share of this rank's team, which is all of a small batch
    batches: list[MicroBatch]  # this rank's share
    load: float  # that share's FLOPs in the layers
    # Its useful work, on the one rank that reports it: no filler, and only projected rows.
    kept_tokens: int
    flops: float


class BatchPlanner:
    """Plans steps: a rank corrupts its team's share of the global batch, and computes the targets of its own."""

    def __init__(
        self,
        recipe: Recipe,
        objective: Objective,
        network: Transformer,
        mesh: Mesh,
        device: torch.device,
        skipped: Sequence[Skipped] = (),
    ) -> None:
        self._recipe, self._objective, self._network = recipe, objective, network
        self._mesh, self._device, self._skipped = mesh, device, skipped
        self._skips = [skip for skip in recipe.data.skips if all(skip != one.steps for one in skipped)]
        self._side_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pending = deque[Future[StepPlan]]()
        self._start_next: Iterator[Future[StepPlan]] = iter(())

    @property
    def is_ready(self) -> bool:
        """Whether the next of `plans` can be had at once, and with no error."""
        return not self._pending or (self._pending[0].done() and not self._pending[0].exception())

    def balance(self, corrupted: NoisyBatch, teams: int = 1) -> list[list[list[int]]]:
        lengths, budget = corrupted.noisy.lengths, self._recipe.train.micro_batch_tokens
        costs = self._network.architecture.layer_flops(lengths)
        # Interleaving needs a multiple of the pipeline's length, and with fewer micro-batches stages would only wait.
        return balance(lengths, costs, self._mesh.dp_size // teams, budget, multiple=self._recipe.parallel.pp)

    def micro_batch(self, corrupted: NoisyBatch, members: list[int]) -> MicroBatch:
        chosen, tp = corrupted.select(members), self._mesh.tp
        kernels: Any = self._network.kernels
        divisor = math.lcm(tp.size if tp.sequence_parallel else 1, kernels.pack_multiple)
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
        each = self._plan_each(stream, steps, start.position)
        with side_thread("planner") as thread, contextlib.ExitStack() as stack:
            stack.callback(closed.set)
            self._start_next = (thread.submit(next, each) for _ in steps)
            self._pending = deque(itertools.islice(self._start_next, 2))
            for _ in steps:
                yield self._pending.popleft().result()

    def plan_ahead(self) -> None:
        """Starts on one more plan. Planning takes the GIL, so call it only when a step's kernels are all launched."""
        self._pending.extend(itertools.islice(self._start_next, 1))

    def _plan_each(self, stream: Stream, steps: range, position: int) -> Iterator[StepPlan]:
        for step in steps:
            plan = self.plan(stream, step, position)
            position = plan.end
            yield plan

    def plan(self, stream: Stream, step: int, position: int) -> StepPlan:
        mesh, architecture = self._mesh, self._network.architecture
        position, bodies, end = self._examples(stream, step, position)
        clean_tokens = sum(len(body.tokens) + 1 for body in bodies)
        teams = count_groups(self._recipe, self._objective, clean_tokens, mesh.dp_size)
        team, place = divmod(mesh.dp_rank, mesh.dp_size // teams)
        rng = np.random.default_rng(derive_seed(self._recipe.run.seed, "noise", step))
        _, corrupted, free = corrupt_share(self._objective, bodies, stream.tokenizer.info.bos, rng, team, teams)
        own = self.balance(corrupted, teams)[place]
        with self._off_the_main_stream():
            batches = [self.micro_batch(corrupted, members) for members in own]
        kept = corrupted.noisy.lengths[list(itertools.chain(*own))]
        load = float(architecture.layer_flops(kept).sum())
        flops = load + architecture.head_flops(sum(batch.head_rows for batch in batches))
        work = load, int(kept.sum()) * mesh.reports, flops * mesh.reports
        return StepPlan(step, position, end, len(bodies), clean_tokens, free, corrupted, batches, *work)

    def _examples(self, stream: Stream, step: int, position: int) -> tuple[int, list[Body], int]:
        """A step's examples, between their first position and their end, once skipped batches are passed over."""
        train, batches = self._recipe.train, Batches(stream, self._skipped)
        for skipped in itertools.chain(*(skip for skip in self._skips if skip.start == step)):
            position = batches.end_of(train, skipped, position)
        position, _ = batches.next_stretch(position)
        return position, *batches.take(train, step, position)

    @contextlib.contextmanager
    def _off_the_main_stream(self) -> Iterator[None]:
        """Uses a CUDA stream of its own, so that waiting for the targets' sizes does not stall the model's kernels.

        A plan's memory is safe to reuse once its step has returned: the engine has waited for the gradient's norm.
        """
        if self._side_stream is None:
            yield
            return
        torch.cuda.set_device(self._device)  # each thread has its own current device
        with torch.cuda.stream(self._side_stream):
            yield
        self._side_stream.synchronize()
