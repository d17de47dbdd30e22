"""A run's output: lines on the terminal, a progress bar, and train.log."""

import contextlib
import sys
import time
from pathlib import Path

from tqdm import tqdm

from did_megatron.console import printable


class RunLog:
    """Prints lines and keeps them in a file. A log with no file is silent, and a `quiet` one prints only warnings."""

    def __init__(self, file: Path | None = None, quiet: bool = False) -> None:
        self._file = file
        self._quiet = quiet
        self.bar = tqdm(disable=True)

    def say(self, message: str) -> None:
        if self._file and (not self._quiet or message.startswith("warning")):
            tqdm.write(printable(message), file=sys.stderr)
        self.write(message)

    def write(self, message: str) -> None:
        """Adds a line to the file alone."""
        if not self._file:
            return
        # On a full disk, the save or the metrics will say so on all ranks.
        with contextlib.suppress(OSError), self._file.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), printable(message), file=file)

    def show_progress(self, step: int, steps: int) -> None:
        if self._file:
            self.bar = tqdm(initial=step, total=steps, unit="step", dynamic_ncols=True, disable=None)
