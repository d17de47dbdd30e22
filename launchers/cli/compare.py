"""`did compare`: sets runs side by side, in tables and a page of plots."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.outputs import PAGE, check_output


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="the folder of a run, a sweep or a study")
    add("--out", type=Path, default="comparison.html", metavar="FILE", help="the page (default: comparison.html)")
    add("--target", metavar="NAME", help="show what each run needs to reach this run's best bound; * is a wildcard")
    add("--json", action="store_true", help="print the tables as JSON")


def run(arguments: Namespace) -> None:
    from did_megatron.comparison.printing import compare

    check_output(arguments.out, "--out", PAGE)
    compare(arguments.runs, arguments.out, arguments.json, arguments.target)
