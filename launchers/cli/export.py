"""`did export`: writes a model as a folder for the Hugging Face Hub."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.console import printable
from did_megatron.launchers.cli.options import (
    add_model,
)


def add_arguments(command: ArgumentParser) -> None:
    add_model(command)
    command.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")


def run(arguments: Namespace) -> None:
    from did_megatron.checkpoints.export import export
    from did_megatron.checkpoints.weights import find_weights

    export(weights := find_weights(arguments.model, arguments.weights, trust=arguments.trust), arguments.out)
    print(printable(f"exported the {weights.kind} weights of step {weights.progress.step:,} to {arguments.out}"))
