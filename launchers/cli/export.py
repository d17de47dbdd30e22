"""`did export`: writes a model as a folder for the Hugging Face Hub."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.console import printable
from did_megatron.launchers.cli.options import add_model


def add_arguments(command: ArgumentParser) -> None:
    add_model(command)
    command.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    command.add_argument("--average", type=int, default=1, metavar="N", help="take the mean of the last N checkpoints")
    command.add_argument("--remote-code", action="store_true", help="give a causal model our class, and not Llama's")
    command.add_argument("--precision", default="fp32", choices=("fp32", "bf16"), help="(default: fp32)")
    command.add_argument("--shard-gb", type=float, default=5.0, metavar="GB", help="a file's largest size (default: 5)")


def run(arguments: Namespace) -> None:
    from did_megatron.checkpoints.weights import find_weights
    from did_megatron.exporting.export import export

    weights = find_weights(arguments.model, arguments.weights, trust=arguments.trust)
    info = export(
        weights, arguments.out, arguments.precision, arguments.shard_gb, arguments.average, arguments.remote_code
    )
    print(printable(f"exported the {weights.kind} weights of {info.origin} to {arguments.out}"))
