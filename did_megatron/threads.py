"""Threads for work beside the model's, which leave it the only team of OpenMP threads."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch


def side_thread(name: str) -> ThreadPoolExecutor:
    """One thread, which starts no second team of OpenMP threads: that would halve a CPU run's speed."""
    thread, threads = ThreadPoolExecutor(1, name), torch.get_num_threads()
    thread.submit(_use_one_thread).result()
    # That also set the count of threads yet to start, such as autograd's, and compiled graphs depend on it.
    torch.set_num_threads(threads)
    return thread


@contextlib.contextmanager
def without_team() -> Iterator[None]:
    """Keeps this thread from starting a team, which would outlive the work and, even idle, slow another's."""
    threads = torch.get_num_threads()
    _use_one_thread()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _use_one_thread() -> None:
    torch.get_num_threads()  # a thread takes the process's count at its first call, which would undo the next line
    torch.set_num_threads(1)
