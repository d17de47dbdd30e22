"""What a run says: on the terminal, under a progress bar, and in train.log."""

import contextlib
import sys
import time
from pathlib import Path

from tqdm import tqdm

from did_megatron.console import printable


class RunLog:
    """Prints lines and keeps them in a file. With no file it is silent, and if `quiet` it prints only warnings."""

    def __init__(self, file: Path | None = None, quiet: bool = False) -> None:
        self._file, self._quiet = file, quiet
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
