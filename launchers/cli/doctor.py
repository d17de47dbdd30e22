"""`did doctor`: checks this machine or a cluster."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.errors import InputError
from did_megatron.launchers.cli.options import PROFILES, add_overrides


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("--full", action="store_true", help="test kernels, ranks, training and speed, in minutes")
    command.add_argument("--out", type=Path, metavar="DIR", help="with --full: a new or empty folder for the report")
    command.add_argument("--distributed", action="store_true", help="check bandwidth, kernels and layouts on all GPUs")
    command.add_argument("--cluster", metavar="PROFILE", help=f"submit that check to Slurm: {PROFILES}")
    add_overrides(command, "kernels.norm=apex")


def run(arguments: Namespace) -> int:
    if arguments.full != (arguments.out is not None):
        raise InputError("--full and --out DIR go together")
    if arguments.full:
        if arguments.distributed or arguments.cluster:
            raise InputError("--full tests this machine alone, so it takes neither --distributed nor --cluster")
        from did_megatron.launchers.doctor.acceptance import accept

        return accept(arguments.out, arguments.overrides)
    if not (arguments.distributed or arguments.cluster or arguments.overrides):
        from did_megatron.launchers.doctor.environment import examine

        return examine()
    if not arguments.distributed:
        raise InputError("--cluster goes with --distributed, and key=value with that or --full")

    from did_megatron.launchers.doctor.launch import check_here, submit_check
    from did_megatron.launchers.slurm.cluster import take_cluster

    if not arguments.cluster:
        return check_here(arguments.overrides)
    submit_check(*take_cluster(arguments.cluster, arguments.overrides))
    return 0
