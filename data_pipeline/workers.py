"""Runs parts on this machine's cores, and shows their progress."""

import concurrent.futures as futures
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from tqdm import tqdm

from did_megatron.data_pipeline.parts import Part
from did_megatron.errors import InputError, Say

# One Python process can read and parse fast enough for about this many tokenizing threads.
_THREADS_PER_PROCESS = 4
_SECONDS_BETWEEN_LINES = 30
_SPAWN = multiprocessing.get_context("spawn")

_counters: Any = None  # shared by all processes: each part's bytes and tokens, and then a flag to stop


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def run_parts(parts: Sequence[Part], workers: int, say: Say) -> None:
    """Progress is a bar on a terminal, and otherwise a line now and then."""
    global _counters
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # our threads each encode whole blocks, which scales better
    _counters = _SPAWN.RawArray("q", 2 * len(parts) + 1)
    processes = min(len(parts), -(-workers // _THREADS_PER_PROCESS))
    total = sum(part.size for part in parts)
    last_line = time.monotonic()

    def show() -> None:
        nonlocal last_line
        bytes_read = sum(_counters[0:-1:2])
        tokens = sum(_counters[1:-1:2])
        bar.set_postfix_str(f"{tqdm.format_sizeof(tokens)} tokens", refresh=False)
        bar.update(bytes_read - bar.n)
        if bar.disable and time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"read {bytes_read / max(total, 1):.1%} of {tqdm.format_sizeof(total, 'B')}: {tokens:,} tokens")

    with tqdm(total=total, unit="B", unit_scale=True, disable=None, leave=False) as bar:
        if processes > 1:
            _run_in_processes(parts, processes, -(-workers // processes), show)
        else:
            for slot, part in enumerate(parts):
                _run(part, slot, workers, show)


def _run_in_processes(parts: Sequence[Part], processes: int, threads: int, show: Callable[[], None]) -> None:
    with futures.ProcessPoolExecutor(processes, _SPAWN, _start_worker, (_counters,)) as pool:
        try:
            jobs = {pool.submit(_run, part, slot, threads) for slot, part in enumerate(parts)}
            while jobs:
                done, jobs = futures.wait(jobs, 0.2, futures.FIRST_EXCEPTION)
                for job in done:
                    job.result()
                show()
        except BrokenProcessPool:
            advice = "The same command resumes; if memory ran out, lower --workers"
            raise InputError(f"a worker was killed. {advice}") from None
        finally:
            _counters[-1] = 1


def _start_worker(counters: Any) -> None:
    """Makes this process exit when its parent dies or sets the flag. A part can be interrupted anywhere."""
    global _counters
    _counters = counters
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    parent: Any = multiprocessing.parent_process()

    def watch_parent() -> None:
        while parent.is_alive() and not counters[-1]:
            parent.join(0.05)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


def _run(part: Part, slot: int, threads: int, show: Callable[[], None] = lambda: None) -> None:
    for progress in part.run(threads):
        _counters[2 * slot : 2 * slot + 2] = progress
        show()
