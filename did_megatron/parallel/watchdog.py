"""Ends a rank that makes no progress, and prints its stack."""

import faulthandler
import os
import sys
import threading
import time
import traceback

HUNG_STATUS = 124
# Reading the data's index, loading a checkpoint and compiling all come before the first step ends.
STARTUP_SECONDS = 1800.0
_TICK_SECONDS = 0.25
# All ranks time out together. Each waits a moment, or its exit would hide the stack of the one at fault.
_LINGER_SECONDS = 2.0
_FAULTHANDLER_DELAY = 5.0
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle", "debugpy")


class Watchdog:
    """A thread that ends the process if no progress is noted for too long. Time in a debugger does not count.

    If the run does not own its process, as in a notebook, the watchdog only warns.
    """

    def __init__(self, rank: int, seconds: float, owns_process: bool = True) -> None:
        self._rank = rank
        self._seconds = seconds
        self._owns_process = owns_process
        self._watched = threading.get_ident()
        self._limit = max(seconds, STARTUP_SECONDS)
        self._idle = 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._reset_faulthandler()
        self._thread.start()

    def note_progress(self) -> None:
        self._idle = 0.0

    def is_near_timeout(self) -> bool:
        """Whether a wait for data should end now, while all ranks still have time to save."""
        return self._idle > 0.75 * self._limit

    def end_startup(self) -> None:
        if self._limit != self._seconds:
            self._idle = 0.0
            self._limit = self._seconds
            self._reset_faulthandler()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        # Time is counted in ticks, so that the time for which a process is suspended does not count.
        while not self._stopped.wait(_TICK_SECONDS):
            self._reset_faulthandler()
            before = self._idle
            self._idle += _TICK_SECONDS
            is_halfway = before < self._limit / 2 <= self._idle
            is_overdue = before < self._limit <= self._idle
            # Only these two times, since walking the stack of a running thread can crash Python 3.11.
            if (is_halfway or is_overdue) and self._is_in_debugger():
                self._idle = 0.0
            elif is_overdue and self._owns_process:
                os.write(2, self._report("error", ", so the job ends").encode(errors="backslashreplace"))
                time.sleep(_LINGER_SECONDS)
                os._exit(HUNG_STATUS)
            elif is_overdue:
                print(self._report("warning"), end="", file=sys.stderr)
        if self._owns_process:
            faulthandler.cancel_dump_traceback_later()

    def _is_in_debugger(self) -> bool:
        frame = sys._current_frames().get(self._watched)
        while frame and str(frame.f_globals.get("__name__")).partition(".")[0] not in _DEBUGGERS:
            frame = frame.f_back
        return frame is not None

    def _reset_faulthandler(self) -> None:
        """Restarts faulthandler's timer, which catches a hang that holds the GIL and so stops the watchdog's thread."""
        if self._owns_process:
            # Ctrl-Z and an editor's debugger look the same to that timer. Where they are likely, it only prints.
            exits = not os.isatty(2) and "pydevd" not in sys.modules
            faulthandler.dump_traceback_later(self._limit + _FAULTHANDLER_DELAY, exit=exits, file=2)

    def _report(self, level: str, consequence: str = "") -> str:
        lines = [f"{level}: no progress for {self._limit:g} seconds (parallel.timeout){consequence}"]
        frames = sys._current_frames()
        for thread in threading.enumerate():
            if thread is not self._thread and thread.ident in frames:
                stack = "".join(traceback.format_stack(frames[thread.ident]))
                lines += [f"stack of {thread.name}:", *stack.splitlines()]
        return "".join(f"[rank {self._rank}] {line}\n" for line in lines)
