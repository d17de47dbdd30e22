"""Detects Git LFS pointers, the few lines that a clone made without LFS holds in place of each large file."""

import re

from did_megatron.errors import DamagedError

POINTER_BYTES = 1024  # by its specification, a pointer is smaller
_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+(ext-.*\s+)*oid sha256:\w+\s+size \d+\s*")


def refuse_pointer(start: bytes, name: object) -> None:
    if _POINTER.fullmatch(start[:POINTER_BYTES]):
        raise DamagedError(
            f"{name} is a Git LFS pointer, and not the file that it stands for: run `git lfs pull` in its repository"
        )
