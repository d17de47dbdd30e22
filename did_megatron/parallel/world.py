"""The ranks of a run: joining them, sharing results, and reporting a mistake once."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from data_pipeline.errors import InputError, describe
from did_megatron.console import print_error
from did_megatron.ops.kernels import choose_device

_LINGER_SECONDS = 10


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
            store, rank, size = next(dist.rendezvous("env://"))
        except (ValueError, dist.DistError) as error:
            raise InputError(f"WORLD_SIZE is set, but the ranks could not meet: {error}") from None
        # torchrun keeps its store across restarts, and a new attempt must not read the last one's keys.
        store = dist.PrefixStore(f"did/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        local_size = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or size
        return cls(store, rank, size, int(os.environ.get("LOCAL_RANK", 0)), int(local_size))

    def report_once(self, error: InputError | OSError) -> None:
        """The first rank here prints. None leaves before that, since a launcher kills the rest when one does."""
        if self.store.add("errors", 1) == 1:
            print_error(error)
            self.store.set("error printed", "")
        self.store.wait(["error printed"])
        # Rank 0 may be hosting the store, so it leaves last.
        deadline = time.monotonic() + _LINGER_SECONDS
        leaving = self.store.add("leaving", 1)
        while self.rank == 0 and leaving < self.size and time.monotonic() < deadline:
            time.sleep(0.05)
            leaving = self.store.add("leaving", 0)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """Every rank's values, stacked, on the host."""
        values = values.to(self.device)
        gathered = [torch.empty_like(values) for _ in range(self.size)]
        dist.all_gather(gathered, values)
        return torch.stack(gathered).cpu()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If any rank meets bad input or a failing disk inside, all raise it, and none is left waiting."""
        problems: list[str | None] = [None] * self.size
        problem = None
        try:
            yield
        except (InputError, OSError) as error:
            problem = describe(error)
        dist.all_gather_object(problems, problem)
        if first := next(filter(None, problems), None):
            raise InputError(first)


@contextlib.contextmanager
def joined_world(ranks: Rendezvous, device_name: str) -> Iterator[World]:
    choose_device(device_name, ranks.local_size - 1)  # so that all ranks of a node with too few GPUs refuse
    device = choose_device(device_name, ranks.local_rank)
    os.environ["LOCAL_RANK"] = str(ranks.local_rank)  # DeepSpeed reads it
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks.local_size))
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=ranks.store, rank=ranks.rank, world_size=ranks.size)
    try:
        yield World(ranks.rank, ranks.size, device)
        dist.destroy_process_group()
    finally:
        # gloo's threads need the GIL to drop their last tensors, and abort the process if Python is already exiting.
        time.sleep(0.2)
