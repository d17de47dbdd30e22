"""The process of one part: `python -m did_megatron.launchers.doctor.acceptance.worker ASSIGNMENT_AS_JSON`."""

import faulthandler
import pkgutil
import signal
import sys

from did_megatron.launchers.doctor.acceptance.findings import Assignment

if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGQUIT)  # how it is asked for its stack, when its time is up
    assignment = Assignment.model_validate_json(sys.argv[1])
    try:
        pkgutil.resolve_name(assignment.function)(assignment)
    except Exception as problem:
        assignment.report_crash(problem)
