"""Parts for the acceptance test's runner, which import little."""

import json
import os
import signal
import time


def crash(assignment):
    assignment.report(True, "so far | so <good>")
    os.kill(os.getpid(), signal.SIGSEGV)


def hang(assignment):
    (assignment.work / "command.log").write_text("its last words\n")
    time.sleep(600)


def raise_an_error(_):
    raise RuntimeError("no kernel image\nand more")


def find_nothing(_):
    pass


def skip(assignment):
    assignment.skip("it needs a bigger GPU")


def read_the_report(assignment):
    report = json.loads((assignment.out / "report.json").read_text())
    assignment.report(True, f"{report['verdict']}: {report['parts'][0]['status']}")
