"""Parts for the acceptance test's runner, which import little."""

import json
import os
import signal
import time
from pathlib import Path

from did_megatron.launchers.doctor.findings import finding, skipped


def crash(*_):
    yield finding(True, "so far | so <good>")
    os.kill(os.getpid(), signal.SIGSEGV)


def hang(*_):
    print("its last words", flush=True)
    time.sleep(600)


def raise_an_error(*_):
    raise RuntimeError("no kernel image\nand more")


def exit_early(*_):
    yield finding(True, "so far so good")
    os._exit(1)


def find_nothing(*_):
    return []


def skip(*_):
    yield skipped("it needs a bigger GPU")


def read_the_report(_, out):
    report = json.loads(Path(out, "report.json").read_text())
    yield finding(True, f"{report['passed']}: {report['parts'][0]['status']}, {report['parts'][-1]['status']}")
