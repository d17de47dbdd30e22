"""Ends a rank that makes no progress, with its stack."""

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
# All ranks time out together. Each stays a moment, or its death would hide the stack of the one at fault.
_LINGER_SECONDS = 2.0
_BACKSTOP_SECONDS = 5.0


class Watchdog:
    """A thread that ends the process if no progress is noted for too long."""

    def __init__(self, rank: int, seconds: float) -> None:
        self._rank, self._seconds = rank, seconds
        self._limit = max(seconds, STARTUP_SECONDS)
        self._idle = 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def note_progress(self) -> None:
        self._idle = 0.0

    def is_impatient(self) -> bool:
        """Whether it is time to give up a wait, while all ranks can still agree to save."""
        return self._idle > 0.75 * self._limit

    def end_startup(self) -> None:
        if self._limit != self._seconds:
            self._idle, self._limit = 0.0, self._seconds
            self._wind_backstop()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        # Ticks are counted, not the clock, so that a process that was suspended goes on.
        while self._idle < self._limit:
            self._wind_backstop()
            if self._stopped.wait(_TICK_SECONDS):
                faulthandler.cancel_dump_traceback_later()
                return
            self._idle += _TICK_SECONDS
        os.write(2, self._report().encode(errors="backslashreplace"))
        time.sleep(_LINGER_SECONDS)
        os._exit(HUNG_STATUS)

    def _wind_backstop(self) -> None:
        # Our thread cannot run during a hang that holds the GIL, and faulthandler's can. That one does go by
        # the clock, so on a terminal, where Ctrl-Z is likelier than such a hang, it only prints.
        faulthandler.dump_traceback_later(self._limit + _BACKSTOP_SECONDS, exit=not os.isatty(2), file=2)

    def _report(self) -> str:
        frames = sys._current_frames()
        lines = [f"error: no progress for {self._limit:g} seconds (parallel.timeout), so the job ends"]
        for thread in threading.enumerate():
            if thread is not self._thread and thread.ident in frames:
                stack = "".join(traceback.format_stack(frames[thread.ident]))
                lines += [f"stack of {thread.name}:", *stack.splitlines()]
        return "".join(f"[rank {self._rank}] {line}\n" for line in lines)
