"""`did cancel`: lets a run or a sweep save, and ends its Slurm job."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.console import printable
from did_megatron.launchers.slurm.jobs import cancel_jobs, queued_jobs, runs_in


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("folder", type=Path, metavar="RUN_DIR")


def run(arguments: Namespace) -> None:
    runs = runs_in(arguments.folder)
    queue = queued_jobs(runs)
    cancel_jobs(queue)
    for run_dir in runs:
        if run_dir in queue:
            print(printable(f"cancelled job {queue[run_dir][0].id} for {run_dir}; submit it again to resume"))
        else:
            print(printable(f"{run_dir} has no job in the queue"))
