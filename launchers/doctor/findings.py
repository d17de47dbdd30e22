"""A check is a generator of findings. `python -m ...findings FOLDER MODULE:CHECK JSON_ARGUMENTS` runs one alone."""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from did_megatron.errors import first_line

Finding = dict[str, Any]
Findings = Iterator[Finding]
MODULE = "did_megatron.launchers.doctor.findings"
# In the folder of a check that runs alone. Each finding is a line of JSON, so that a crash loses none.
FINDINGS_FILE = "findings.jsonl"
OUTPUT_FILE = "output.log"


def finding(passed: bool, text: str, metrics: dict[str, Any] | None = None) -> Finding:
    return {"status": "ok" if passed else "FAILED", "text": text, "metrics": metrics}


def skipped(text: str) -> Finding:
    return finding(True, text) | {"status": "skipped"}


def crashed(error: Exception, prefix: str = "") -> Finding:
    traceback.print_exception(error)
    return finding(False, f"{prefix}{type(error).__name__}: {first_line(error)}")


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGQUIT)  # which asks for the stack when the time is up
    os.chdir(sys.argv[1])
    with Path(FINDINGS_FILE).open("a", buffering=1) as file:
        try:
            for found in pkgutil.resolve_name(sys.argv[2])(*json.loads(sys.argv[3])):
                print(json.dumps(found), file=file)
        except Exception as error:
            print(json.dumps(crashed(error)), file=file)
            sys.exit(1)
