"""`did study`: trains, evaluates and compares several runs."""

from argparse import ArgumentParser, Namespace

from did_megatron.launchers.cli.options import PROFILES, add_overrides, add_trust
from did_megatron.recipes.yaml_files import yaml_choices


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("study", metavar="STUDY", help=yaml_choices("studies"))
    add_overrides(command, "study.seeds=3")
    place = command.add_mutually_exclusive_group()
    place.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at once on this machine (default: 1)")
    place.add_argument("--cluster", metavar="PROFILE", help=f"submit a Slurm array: {PROFILES}")
    command.add_argument("--dry-run", action="store_true", help="check everything, and say what would run")
    add_trust(command, "the study's file")


def run(arguments: Namespace) -> int:
    from did_megatron.launchers.studies.running import run_study

    return run_study(
        arguments.study, arguments.overrides, arguments.cluster, arguments.jobs, arguments.dry_run, arguments.trust
    )
