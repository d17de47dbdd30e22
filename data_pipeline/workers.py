"""Runs parts on this machine's cores, and shows their progress."""

import concurrent.futures as futures
import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from tqdm import tqdm

from did_megatron.data_pipeline.parts import Part
from did_megatron.errors import InputError, Say

# One Python process can read and parse for about this many tokenizing threads.
_THREADS_PER_PROCESS = 4
_LINE_SECONDS = 30
_SPAWN = multiprocessing.get_context("spawn")

_counters: Any = None  # shared by all processes: each part's bytes and tokens, and then a flag to stop


class _Stopped(Exception):
    pass


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def run_parts(parts: Sequence[Part], workers: int, say: Say) -> None:
    global _counters
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # our threads take whole blocks, and do not wait for each other
    _counters = _SPAWN.RawArray("q", 2 * len(parts) + 1)
    processes = min(len(parts), -(-workers // _THREADS_PER_PROCESS))
    pool: futures.Executor = futures.ThreadPoolExecutor(1)
    if processes > 1:
        pool = futures.ProcessPoolExecutor(processes, _SPAWN, _join_pool, (_counters,))
    with _progress(sum(part.size for part in parts), say) as show:
        try:
            jobs = [pool.submit(_run, part, slot, -(-workers // processes)) for slot, part in enumerate(parts)]
            while (state := futures.wait(jobs, 0.2, futures.FIRST_EXCEPTION)).not_done:
                if any(job.exception() for job in state.done):
                    break
                show(sum(_counters[0:-1:2]), sum(_counters[1:-1:2]))
        finally:
            _counters[-1] = 1
            pool.shutdown(cancel_futures=True)
    for error in (job.exception() for job in jobs if not job.cancelled()):
        if isinstance(error, BrokenProcessPool):
            raise InputError("a worker was killed. The same command resumes; if memory ran out, lower --workers")
        if error and not isinstance(error, _Stopped):
            raise error


def _join_pool(counters: Any) -> None:
    global _counters
    _counters = counters
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and sets the flag

    def die_with_parent() -> None:
        parent: Any = multiprocessing.parent_process()
        parent.join()
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()


def _run(part: Part, slot: int, threads: int) -> None:
    def report(bytes_read: int, tokens: int) -> None:
        if _counters[-1]:
            raise _Stopped
        _counters[2 * slot : 2 * slot + 2] = [bytes_read, tokens]

    part.run(threads, report)


@contextlib.contextmanager
def _progress(total: int, say: Say) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that shows progress: as a bar on a terminal, and otherwise as a line now and then."""
    said = time.monotonic()

    def show(bytes_read: int, tokens: int) -> None:
        nonlocal said
        if not bar.disable:
            bar.set_postfix_str(f"{tqdm.format_sizeof(tokens)} tokens", refresh=False)
            bar.update(min(bytes_read, total) - bar.n)
        elif time.monotonic() > said + _LINE_SECONDS:
            said = time.monotonic()
            say(f"read {bytes_read / max(total, 1):.1%} of {tqdm.format_sizeof(total, 'B')}: {tokens:,} tokens")

    with tqdm(total=total, unit="B", unit_scale=True, disable=None, leave=False) as bar:
        yield show
