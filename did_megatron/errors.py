"""The errors for mistakes that a user can fix, and for outages."""

import contextlib
import importlib.metadata
import shlex
from collections.abc import Callable, Iterator

from did_megatron.core.config import InputError as InputError

Say = Callable[[str], None]  # takes a warning, or a line of progress


class DamagedError(InputError):
    """A file is missing, or is no longer what was written."""


class OutageError(InputError):
    """A server, disk or node has failed, so the same command may work later."""


@contextlib.contextmanager
def needing_extra(extra: str, user: str) -> Iterator[None]:
    """Turns a failed import of an optional package into the command that installs it."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{user} needs a package: {install_command(extra)} ({first_line(error)})") from None


def install_command(extra: str) -> str:
    """The command that installs an extra. It names the extra's packages, since did-megatron is on no index."""
    try:
        requirements = importlib.metadata.requires("did-megatron") or []
    except importlib.metadata.PackageNotFoundError:
        requirements = []
    parts = (requirement.partition(";") for requirement in requirements)
    packages = [package.strip() for package, _, marker in parts if marker.strip() == f'extra == "{extra}"']
    if not packages:
        return f"pip install '.[{extra}]' in did-megatron's folder"
    return f"pip install {shlex.join(packages)}"


def describe(error: InputError | OSError) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
