"""Terminal output and exit statuses. Results go to standard output, and progress and errors to standard error."""

import io
import os
import re
import sys
from collections.abc import Sequence
from datetime import timedelta

from did_megatron.errors import InputError, OutageError, describe

INPUT_ERROR_STATUS = 2
IN_JOB = "DID_IN_JOB"  # an environment variable, which is set in our Slurm jobs

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # surrogates stand for bytes of a file's name
_ONE_LINE = str.maketrans({character: ascii(character).strip("'") for character in "\t\n\u2028\u2029"})


def status_after(signal_number: int) -> int:
    """The exit status by which a shell reports that a signal ended a program."""
    return 128 + signal_number


def status_for(error: InputError | OSError) -> int:
    """The exit status for an error. In a Slurm job an outage has a different status, so that the job is requeued."""
    return os.EX_TEMPFAIL if isinstance(error, OutageError | OSError) and IN_JOB in os.environ else INPUT_ERROR_STATUS


def printable(text: str) -> str:
    """Escapes control characters, so that text from a model or a file cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match.group()) % 256:02x}", text)


def format_table(rows: Sequence[Sequence[str]], right_aligned: Sequence[bool]) -> str:
    """Aligns cells in columns, with one line for each row. No cell is wrapped, cut or read as markup."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(justify="right" if right else "left") for right in right_aligned)
    table = Table(*columns, box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*(Text(printable(cell).translate(_ONE_LINE)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=sys.maxsize, force_terminal=False, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def time_left(steps: int, steps_per_second: float) -> str:
    return f"{timedelta(seconds=round(min(steps / steps_per_second, 1e12)))} left"


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def print_error(error: InputError | OSError) -> None:
    say(f"error: {describe(error)}")
