"""The arguments that several subcommands share."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from did_megatron.core.config import GRIDS
from did_megatron.recipes.yaml_files import yaml_choices

if TYPE_CHECKING:
    from did_megatron.checkpoints.weights import Weights
    from did_megatron.generation.inference import InferenceModel

MAX_PROCESSES = 64
PROFILES = yaml_choices("clusters")
_SAMPLING = ("steps", "grid", "temperature", "top_k", "top_p", "natural_repeats", "max_tokens")


def add_recipe(command: ArgumentParser, example: str = "data.train=DIR") -> None:
    command.add_argument("recipe", metavar="RECIPE", help=yaml_choices())
    add_overrides(command, example)
    add_trust(command, "the recipe's file")


def add_overrides(command: ArgumentParser, example: str) -> None:
    command.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=f"such as {example}")


def add_trust(command: ArgumentParser, what: str) -> None:
    command.add_argument("--trust", action="store_true", help=f"import the outside code that {what} names")


def add_model(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint, an export or a Hub name")
    command.add_argument(
        "--weights", default="auto", choices=("auto", "ema", "raw"), help="auto takes the EMA, if it has one"
    )
    add_trust(command, "the model")


def add_device(command: ArgumentParser) -> None:
    command.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")


def add_compile(command: ArgumentParser) -> None:
    command.add_argument("--compile", action="store_true", help="torch.compile the layers, which pays on long jobs")


def open_model(arguments: Namespace) -> "tuple[Weights, InferenceModel]":
    """Opens what `add_model`, `add_device` and `add_compile` ask for."""
    from did_megatron.checkpoints.weights import find_weights
    from did_megatron.generation.inference import InferenceModel, resolve_device
    from did_megatron.ops.allocator import use_expandable_segments

    device = resolve_device(arguments.device)
    use_expandable_segments(device)
    weights = find_weights(arguments.model, arguments.weights, trust=arguments.trust)
    return weights, InferenceModel.of(weights, device, arguments.compile)


def add_sampling(command: ArgumentParser) -> None:
    add = command.add_argument_group("sampling").add_argument
    add("--steps", type=int, metavar="K", help="(default: 128; for ILM, at least its length)")
    add("--grid", choices=GRIDS, help="spacing of the steps (default: the model's own)")
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token (default: 1)")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest P of the mass")
    add("--natural-repeats", action="store_const", const=True, help="those three make a repeated token no likelier")
    add("--max-tokens", type=int, metavar="N", help="insert at most N; a fixed-length model inserts exactly N")
    add_sampler(command)
    add_compile(command)


def add_sampler(command: ArgumentParser) -> None:
    command.add_argument("--sampler", metavar="MODULE:CLASS", help="a sampler of your own (default: the objective's)")


def sampling_of(arguments: Namespace) -> dict[str, Any]:
    """The sampling options that were given."""
    return {name: value for name in _SAMPLING if (value := getattr(arguments, name)) is not None}
