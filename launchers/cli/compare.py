"""`did compare`: sets runs side by side, in tables and a page of plots."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.outputs import PAGE, check_output


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the folder of a run, a sweep or a study")
    command.add_argument(
        "--out", type=Path, default=Path("comparison.html"), metavar="FILE", help="the page (default: comparison.html)"
    )
    command.add_argument(
        "--target", metavar="NAME", help="show what each run needs to reach the best bound of this one; * is a wildcard"
    )
    command.add_argument("--json", action="store_true", help="print the tables as JSON")


def run(arguments: Namespace) -> None:
    from did_megatron.comparison.printing import compare

    check_output(arguments.out, "--out", PAGE)
    compare(arguments.runs, arguments.out, arguments.json, arguments.target)
