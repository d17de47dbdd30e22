"""The ranks of a run: joining them, sharing results, and reporting a mistake once."""

import atexit
import contextlib
import faulthandler
import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist

from did_megatron.console import print_error, status_for
from did_megatron.devices import choose_device
from did_megatron.errors import InputError, OutageError, describe
from did_megatron.ops.allocator import use_expandable_segments
from did_megatron.parallel.watchdog import STARTUP_SECONDS, Watchdog

T = TypeVar("T")
_LINGER_SECONDS = 10
_RUN_NUMBERS = itertools.count()


@functools.cache
def _launchers_store() -> tuple[dist.Store, int, int]:
    return next(dist.rendezvous("env://"))


@dataclass(frozen=True)
class Rendezvous:
    """The ranks before they have devices. It is made first, so that even a bad recipe is reported only once."""

    store: dist.Store
    rank: int
    size: int
    local_rank: int
    local_size: int

    @classmethod
    def alone(cls) -> "Rendezvous":
        return cls(dist.HashStore(), 0, 1, 0, 1)

    @classmethod
    def from_launcher(cls) -> "Rendezvous":
        if "WORLD_SIZE" not in os.environ:
            return cls.alone()
        try:
            store, rank, size = _launchers_store()
        except (ValueError, dist.DistError) as error:
            raise OutageError(f"WORLD_SIZE is set, but the ranks could not meet: {error}") from None
        # torchrun keeps its store across restarts, and a script may train twice. Neither may read earlier keys.
        prefix = f"did/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_RUN_NUMBERS)}"
        local_size = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or size
        return cls(dist.PrefixStore(prefix, store), rank, size, int(os.environ.get("LOCAL_RANK", 0)), int(local_size))

    def report_once(self, error: InputError | OSError) -> None:
        """Prints an error on the first rank to get here. The others wait for that, since an exit would end them all."""
        if self.store.add("errors", 1) == 1:
            print_error(error)
            self.store.set("error printed", "")
        self.store.wait(["error printed"])
        # Rank 0 may be hosting the store, so it leaves last.
        deadline = time.monotonic() + _LINGER_SECONDS
        self.store.add("leaving", 1)
        while self.rank == 0 and self.store.add("leaving", 0) < self.size and time.monotonic() < deadline:
            time.sleep(0.05)


def as_rank(work: Callable[[Rendezvous], int]) -> int:
    """Joins the other ranks and runs `work`. Returns the exit status."""
    faulthandler.enable(2)  # a rank that crashes in native code leaves its stack
    ranks = Rendezvous.alone()
    try:
        ranks = Rendezvous.from_launcher()
        return work(ranks)
    except (InputError, OSError) as error:
        ranks.report_once(error)
        return status_for(error)


def collective_timeout(seconds: float) -> timedelta:
    """The time limit of a collective. It is longer than the watchdog's, whose report is more useful."""
    return timedelta(seconds=max(seconds, STARTUP_SECONDS) + 60)


@dataclass(frozen=True)
class World(Rendezvous):
    """The ranks with their devices, and the collectives over all of them."""

    device: torch.device
    watchdog: Watchdog

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """Every rank's values, stacked, on the host."""
        values = values.to(self.device)
        gathered = [torch.empty_like(values) for _ in range(self.size)]
        dist.all_gather(gathered, values)
        return torch.stack(gathered).cpu()

    def largest(self, number: int) -> int:
        """The largest of all ranks' numbers. The watchdog counts this call as progress."""
        if self.size > 1:
            agreed = torch.tensor(number, device=self.device)
            dist.all_reduce(agreed, dist.ReduceOp.MAX)
            number = int(agreed)
        self.watchdog.note_progress()
        return number

    def share(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        dist.all_gather_object(values, value)
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block hits bad input or a failing disk on any rank, all ranks raise that error."""
        problem: InputError | None = None
        try:
            yield
        except (InputError, OSError) as error:
            problem = (OutageError if isinstance(error, OutageError | OSError) else InputError)(describe(error))
        if problem := self.first(problem):
            raise problem

    def first(self, problem: T | None) -> T | None:
        """The problem of the first rank that has one."""
        return next(filter(None, self.share(problem))) if self.largest(int(bool(problem))) else None


@contextlib.contextmanager
def joined_world(ranks: Rendezvous, device_name: str, timeout: float, owns_process: bool = True) -> Iterator[World]:
    choose_device(device_name, ranks.local_size - 1)  # so that all ranks of a node with too few GPUs refuse
    device = choose_device(device_name, ranks.local_rank)
    os.environ["LOCAL_RANK"] = str(ranks.local_rank)  # DeepSpeed reads it
    if device.type == "cuda":
        torch.cuda.set_device(device)
    use_expandable_segments(device)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks.local_size))
    backend = "nccl" if device.type == "cuda" else "gloo"
    watchdog = Watchdog(ranks.rank, timeout, owns_process)
    try:
        dist.init_process_group(
            backend, store=ranks.store, rank=ranks.rank, world_size=ranks.size, timeout=collective_timeout(timeout)
        )
        yield World(**vars(ranks), device=device, watchdog=watchdog)
        dist.destroy_process_group()
    finally:
        if ranks.size == 1 and dist.is_initialized():  # after an error; a script may go on to another run
            dist.destroy_process_group()
        watchdog.stop()
        atexit.unregister(_let_gloo_finish)  # once is enough
        atexit.register(_let_gloo_finish)


def _let_gloo_finish() -> None:
    """gloo's threads need the GIL to drop their last tensors, and abort the process if Python is already exiting."""
    time.sleep(0.2)
