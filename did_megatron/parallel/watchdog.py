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
_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle", "debugpy")


class Watchdog:
    """A thread that ends the process if no progress is noted for too long. Time in a debugger does not count.

    A process that is not the run's own, such as a notebook's, only gets a warning.
    """

    def __init__(self, rank: int, seconds: float, owns_process: bool = True) -> None:
        self._rank, self._seconds, self._owns_process = rank, seconds, owns_process
        self._watched = threading.get_ident()
        self._limit = max(seconds, STARTUP_SECONDS)
        self._idle = 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def note_progress(self) -> None:
        self._idle = 0.0

    def is_near_timeout(self) -> bool:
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
        self._wind_backstop()
        while not self._stopped.wait(_TICK_SECONDS):
            self._wind_backstop()
            before = self._idle
            self._idle += _TICK_SECONDS
            is_halfway = before < self._limit / 2 <= self._idle
            is_overdue = before < self._limit <= self._idle
            # Only these two times, since walking the stack of a running thread can crash Python 3.11.
            if (is_halfway or is_overdue) and self._is_in_debugger():
                self._idle = 0.0
            elif is_overdue:
                self._sound_alarm()
        if self._owns_process:
            faulthandler.cancel_dump_traceback_later()

    def _sound_alarm(self) -> None:
        problem = f"no progress for {self._limit:g} seconds (parallel.timeout)"
        if not self._owns_process:
            print(self._report(f"warning: {problem}"), end="", file=sys.stderr)
            return
        os.write(2, self._report(f"error: {problem}, so the job ends").encode(errors="backslashreplace"))
        time.sleep(_LINGER_SECONDS)
        os._exit(HUNG_STATUS)

    def _is_in_debugger(self) -> bool:
        frame = sys._current_frames().get(self._watched)
        while frame and str(frame.f_globals.get("__name__")).partition(".")[0] not in _DEBUGGERS:
            frame = frame.f_back
        return frame is not None

    def _wind_backstop(self) -> None:
        if not self._owns_process:
            return
        # Our thread cannot run during a hang that holds the GIL, and faulthandler's can. That one does go by
        # the clock, so on a terminal, where Ctrl-Z is likelier than such a hang, it only prints.
        # So it does under an editor's debugger, which stops our thread too.
        ends = not os.isatty(2) and "pydevd" not in sys.modules
        faulthandler.dump_traceback_later(self._limit + _BACKSTOP_SECONDS, exit=ends, file=2)

    def _report(self, heading: str) -> str:
        frames, lines = sys._current_frames(), [heading]
        for thread in threading.enumerate():
            if thread is not self._thread and thread.ident in frames:
                stack = "".join(traceback.format_stack(frames[thread.ident]))
                lines += [f"stack of {thread.name}:", *stack.splitlines()]
        return "".join(f"[rank {self._rank}] {line}\n" for line in lines)
