"""Keeps other work from starting OpenMP threads. A second pool of them, even idle, halves a CPU model's speed."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch


@contextlib.contextmanager
def without_openmp() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def side_thread(name: str) -> ThreadPoolExecutor:
    """An executor with one thread, which never starts OpenMP threads."""
    executor = ThreadPoolExecutor(1, name)
    with without_openmp():
        executor.submit(torch.get_num_threads).result()  # a thread adopts the process's count at its first call
    return executor
