"""The signals that ask a run to save and stop."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from did_megatron.console import status_after

# Slurm jobs get SIGUSR2 ahead of their time limit.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


@dataclass
class StopRequest:
    """Whether a signal has asked the run to stop."""

    number: int = 0  # of the first signal, or 0


@contextlib.contextmanager
def stop_requests(owns_process: bool = True) -> Iterator[StopRequest]:
    """Records stop signals for the training loop to act on, since a save inside a handler would hang.

    A second Ctrl-C quits at once. In a process that is not ours, such as a notebook's, it raises KeyboardInterrupt.
    """
    request = StopRequest()
    interrupted = False

    def record(number: int, _: FrameType | None) -> None:
        nonlocal interrupted
        request.number = request.number or number
        if number == signal.SIGINT and interrupted:
            if owns_process:
                os._exit(status_after(number))
            raise KeyboardInterrupt
        interrupted |= number == signal.SIGINT

    is_main = threading.current_thread() is threading.main_thread()  # only the main thread may set a handler
    previous = {number: signal.signal(number, record) for number in STOP_SIGNALS if is_main}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
