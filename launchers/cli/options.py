"""The arguments that several subcommands share."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from did_megatron.core.config import GRIDS
from did_megatron.errors import InputError
from did_megatron.recipes.yaml_files import yaml_choices

if TYPE_CHECKING:
    from did_megatron.evaluation.workers import ModelOptions

MAX_PROCESSES = 64
PROFILES = yaml_choices("clusters")
_SAMPLING = ("steps", "grid", "temperature", "top_k", "top_p", "natural_repeats", "max_tokens", "ban")
_IN_BLOCKS = ("confidence", "left_to_right")


def add_recipe(command: ArgumentParser, example: str = "data.train=DIR") -> None:
    command.add_argument("recipe", metavar="RECIPE", help=yaml_choices())
    add_overrides(command, example)
    add_trust(command, "the recipe's file")


def add_overrides(command: ArgumentParser, example: str) -> None:
    command.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=f"such as {example}")


def add_trust(command: ArgumentParser, what: str) -> None:
    command.add_argument("--trust", action="store_true", help=f"import the outside code that {what} names")


def add_model(command: ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint, a mirror, an export or a Hub name")
    command.add_argument("--weights", default="auto", choices=("auto", "ema", "raw"), help="auto prefers the EMA")
    add_trust(command, "the model")


def add_inference(command: ArgumentParser, has_sampler: bool = True) -> None:
    """Adds the options that say how a model runs."""
    command.add_argument("--device", default="auto", help="auto, cpu, cuda or, except in `did eval`, cuda:N")
    command.add_argument("--compile", action="store_true", help="torch.compile the layers, which pays off on long jobs")
    if has_sampler:
        command.add_argument("--sampler", metavar="MODULE:CLASS", help="your own sampler (default: the objective's)")


def model_options(arguments: Namespace) -> "ModelOptions":
    from did_megatron.evaluation.workers import ModelOptions

    return ModelOptions(**{name: value for name, value in vars(arguments).items() if name in ModelOptions._fields})


def add_processes(command: ArgumentParser) -> None:
    command.add_argument("--processes", type=int, default=1, metavar="N", help="that share the work, one for each GPU")


def check_processes(arguments: Namespace) -> None:
    if not 1 <= arguments.processes <= MAX_PROCESSES:
        raise InputError(f"--processes must be from 1 to {MAX_PROCESSES}")
    if arguments.device not in ("auto", "cpu", "cuda") and arguments.processes > 1:
        raise InputError("with --processes, --device must be auto, cpu or cuda")


def add_sampling(command: ArgumentParser, has_bans: bool = True) -> None:
    add_inference(command)
    add = command.add_argument_group("sampling").add_argument
    add("--steps", type=int, metavar="K", help="(default: 128; for ILM, at least its length; in blocks, for each)")
    add("--grid", choices=GRIDS, help="spacing of the steps (default: the model's own)")
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token (default: 1)")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that together have probability P")
    add("--natural-repeats", action="store_const", const=True, help="keep those three from favouring repeated tokens")
    add("--max-tokens", type=int, metavar="N", help="insert at most N; a fixed-length model inserts exactly N")
    add("--confidence", type=float, metavar="C", help="in blocks: a call also writes where the model is this sure")
    add("--left-to-right", action="store_const", const=True, help="in blocks: write as a causal model would")
    if has_bans:
        add("--ban", action="append", metavar="TEXT", help="never write this token; give it again for more")


def sampling_of(arguments: Namespace) -> dict[str, Any]:
    """The sampling options that were given."""
    return {name: value for name in _SAMPLING + _IN_BLOCKS if (value := vars(arguments).get(name)) is not None}
