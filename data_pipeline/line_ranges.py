"""Reads the whole lines that begin within a range of a file's bytes."""

import io
import sys
from typing import Any

_CHUNK = 2**24


class LineRange(io.BufferedIOBase):
    """A file of the lines that begin in the bytes from `start` to `stop`. Adjacent ranges hold each line once."""

    def __init__(self, file: Any, start: int, stop: int | None) -> None:
        self._file = io.BufferedReader(file)
        self._left = (sys.maxsize if stop is None else stop) - max(start - 1, 0)
        self._is_at_line_start = True
        self._file.seek(max(start - 1, 0))
        # The line that is under way at `start` belongs to an earlier range.
        while start and (passed := self._file.readline(min(self._left, _CHUNK))):
            self._left -= len(passed)
            if passed.endswith(b"\n"):
                break

    def readable(self) -> bool:
        return True

    def read1(self, size: int = _CHUNK) -> bytes:
        if self._left <= 0 and self._is_at_line_start:
            return b""
        chunk = self._file.read(min(size, self._left)) if self._left > 0 else self._file.readline(size)
        self._left -= len(chunk)
        self._is_at_line_start = chunk.endswith(b"\n")
        return chunk
