"""`did logs`: prints or follows a run's log."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.launchers.slurm import watch


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("folder", type=Path, metavar="RUN_DIR")
    command.add_argument("-f", "--follow", action="store_true", help="keep printing, until its job ends or Ctrl-C")


def run(arguments: Namespace) -> None:
    watch.logs(arguments.folder, arguments.follow)
