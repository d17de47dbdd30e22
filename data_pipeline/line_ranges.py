"""Reads the whole lines, or records of several lines, that begin within a range of a file's bytes."""

import io
import sys
from typing import Any

_CHUNK = 2**24


class LineRange(io.BufferedIOBase):
    """A file of the records that begin in the bytes from `start` to `stop`. Adjacent ranges hold each record once.

    A record begins at every line that starts with `mark`. With no mark, each line is a record.
    """

    def __init__(self, file: Any, start: int, stop: int | None, mark: bytes = b"") -> None:
        self._file = io.BufferedReader(file)
        self._mark = mark
        self._left = (sys.maxsize if stop is None else stop) - max(start - 1, 0)
        self._is_between_records = True
        self._file.seek(max(start - 1, 0))
        # The record that is under way at `start` belongs to an earlier range.
        while start and (passed := self._file.readline(min(self._left, _CHUNK))):
            self._left -= len(passed)
            if self._ends_a_record(passed):
                break

    def readable(self) -> bool:
        return True

    def read1(self, size: int = _CHUNK) -> bytes:
        if self._left <= 0 and self._is_between_records:
            return b""
        chunk = self._file.read(min(size, self._left)) if self._left > 0 else self._file.readline(size)
        self._left -= len(chunk)
        self._is_between_records = self._ends_a_record(chunk)
        return chunk

    def _ends_a_record(self, chunk: bytes) -> bool:
        return chunk.endswith(b"\n") and (not self._mark or self._file.peek(1).startswith(self._mark))
