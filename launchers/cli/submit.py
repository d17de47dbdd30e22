"""`did submit`: queues a run or a sweep on Slurm."""

import shlex
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, NoReturn

from did_megatron.errors import InputError
from did_megatron.launchers.cli.eval import add_eval_options, request_of
from did_megatron.launchers.cli.options import (
    PROFILES,
    add_recipe,
)

if TYPE_CHECKING:
    from did_megatron.launchers.slurm.evaluations import EvalJob


def add_arguments(command: ArgumentParser) -> None:
    add_recipe(command, "cluster.nodes=2")
    command.add_argument("--cluster", default="one-node", metavar="PROFILE", help=f"{PROFILES} (default: one-node)")
    command.add_argument("--sweep", action="append", default=[], metavar="key=a,b", help="a run for each; repeatable")
    command.add_argument(
        "--eval", metavar="OPTIONS", help="of `did eval`, for each kept checkpoint: --eval='--data DIR'"
    )
    command.add_argument("--dry-run", action="store_true", help="check everything, and print all that would run")


def run(arguments: Namespace) -> None:
    from did_megatron.launchers.slurm.cluster import take_cluster
    from did_megatron.launchers.slurm.submit import submit

    cluster, overrides = take_cluster(arguments.cluster, arguments.overrides)
    evaluation = None if arguments.eval is None else _evaluation(arguments.eval)
    submit(arguments.recipe, overrides, cluster, arguments.sweep, evaluation, arguments.dry_run, arguments.trust)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"--eval: {message}")


def _evaluation(options: str) -> "EvalJob":
    from did_megatron.launchers.slurm.evaluations import EvalJob

    parser = _Parser(add_help=False, allow_abbrev=False)
    add_eval_options(parser)
    parser.add_argument("--weights", choices=("auto", "ema", "raw"))
    try:
        words = shlex.split(options)
    except ValueError as error:
        raise InputError(f"--eval: {error}") from None
    return EvalJob(words, request_of(parser.parse_args(words)))
