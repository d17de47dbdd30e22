"""`did cancel`: lets a run or a sweep save, and ends its Slurm job."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.launchers.slurm import watch


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("folder", type=Path, metavar="RUN_DIR")


def run(arguments: Namespace) -> None:
    watch.cancel(arguments.folder)
