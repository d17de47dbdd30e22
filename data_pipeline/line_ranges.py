"""Reads the whole lines that begin within a range of a file's bytes."""

import io
import sys
from collections.abc import Callable
from typing import Any

_STEP = 2**24


class LineRange(io.BufferedIOBase):
    """A file of the lines that begin from byte `start` and before `stop`. Ranges that meet hold each line once."""

    def __init__(self, file: Any, start: int, stop: int | None, while_waiting: Callable[[], None]) -> None:
        self._file, self._while_waiting = io.BufferedReader(file), while_waiting
        self._left = (sys.maxsize if stop is None else stop) - max(start - 1, 0)
        self._last = b"\n"
        self.line_ends = 0  # so far, as the text readers count them: LF, CRLF or CR
        if not start:
            return
        for place in [*range(0, start - 1, _STEP), start - 1]:  # in steps, as a compressed file seeks by reading
            while_waiting()
            self._file.seek(place)
        # The line under way is an earlier range's. If it outlasts this one, its end is not looked for.
        while passed := self._file.readline(min(self._left, _STEP)):
            self._left -= len(passed)
            if passed.endswith(b"\n"):
                break

    def readable(self) -> bool:
        return True

    def read1(self, size: int = _STEP) -> bytes:
        if self._left > 0:
            chunk = self._file.read(min(size, self._left))
        else:
            chunk = b"" if self._last == b"\n" else self._file.readline(size)
        self.line_ends += chunk.count(b"\n") - (self._last == b"\r" and chunk.startswith(b"\n"))
        if b"\r" in chunk:
            self.line_ends += chunk.count(b"\r") - chunk.count(b"\r\n")
        self._left, self._last = self._left - len(chunk), chunk[-1:] or self._last
        return chunk

    def count_line_ends(self) -> int:
        while self.read1():
            self._while_waiting()
        return self.line_ends
