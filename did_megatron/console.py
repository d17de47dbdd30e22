"""How commands speak: results on standard output, progress and errors on standard error."""

import os
import re
import sys
from datetime import timedelta

from did_megatron.errors import InputError, OutageError, describe

INPUT_ERROR_STATUS = 2
# A job's script requeues an outage and not a mistake, so there the two end differently.
IN_JOB, _OUTAGE_STATUS = "DID_IN_JOB", os.EX_TEMPFAIL

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # the last stand for bytes of a file's name


def status_after(signal_number: int) -> int:
    """The exit status by which a shell reports that a signal ended a program."""
    return 128 + signal_number


def status_for(error: InputError | OSError) -> int:
    return _OUTAGE_STATUS if isinstance(error, OutageError | OSError) and IN_JOB in os.environ else INPUT_ERROR_STATUS


def printable(text: str) -> str:
    """Spells out control characters, so that text from a model or a file cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match.group()) % 256:02x}", text)


def time_left(steps: int, steps_per_second: float) -> str:
    return f"{timedelta(seconds=round(min(steps / steps_per_second, 1e12)))} left"


def say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def print_error(error: InputError | OSError) -> None:
    say(f"error: {describe(error)}")
