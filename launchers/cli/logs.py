"""`did logs`: prints or follows a run's log."""

import codecs
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.console import printable, say
from did_megatron.errors import InputError
from did_megatron.launchers.slurm.jobs import POLL_SECONDS, Job, queued_jobs, runs_in
from did_megatron.training.run_folder import LOG_FILE


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("folder", type=Path, metavar="RUN_DIR")
    command.add_argument("-f", "--follow", action="store_true", help="keep printing until the job ends, or Ctrl-C")


def run(arguments: Namespace) -> None:
    if (runs := runs_in(arguments.folder)) != [arguments.folder]:
        raise InputError(f"{arguments.folder} holds several runs: name one, such as {runs[0]}")
    job = Job.of(arguments.folder)
    path = job.log if job else arguments.folder / LOG_FILE
    if job and not path.exists():
        say(f"job {job.id} has written nothing yet")
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    follow = arguments.follow
    position = 0
    next_poll = 0.0
    while True:
        if follow and job and time.monotonic() > next_poll:
            follow = bool(queued_jobs(runs))
            next_poll = time.monotonic() + POLL_SECONDS
        if path.exists():
            with path.open("rb") as file:  # reopened each time, or NFS may not show what was added
                file.seek(position)
                while chunk := file.read(2**20):
                    print(printable(decoder.decode(chunk)), end="", flush=True)
                position = file.tell()
        if not follow:
            return
        time.sleep(0.25)
