"""Lists the subcommands, and imports and runs only the one that is asked for."""

import argparse
import importlib
import os
import signal
import sys

from did_megatron.console import INPUT_ERROR_STATUS, print_error, status_after
from did_megatron.errors import InputError
from did_megatron.recipes.places import looks_like_url
from did_megatron.versions import versions

# Each command is a module with `add_arguments` and `run`. Only `run` imports torch, so that help is quick.
COMMANDS = {
    "prepare": "Turn text into token shards. Run the same command again to resume.",
    "tokenizer": "Fit a tokenizer to some text: a byte-level BPE, or the matches of a pattern.",
    "inspect": "Show what prepared data holds, and check it.",
    "train": "Train a model. Run the same command again to resume.",
    "plan": "Estimate a run's size, memory and time. It needs no GPU and no data.",
    "submit": "Queue a run on Slurm, to be requeued until it ends.",
    "status": "Show the state of a run or a sweep.",
    "logs": "Print a run's log.",
    "cancel": "Let a run or a sweep save, and end its job for good.",
    "sample": "Generate text, or fill the blanks of a template.",
    "score": "Say how likely a model finds each text of a file.",
    "chat": "Talk with a model in the terminal.",
    "serve": "Put a model behind OpenAI's API, with a page to try it.",
    "eval": "Measure a model: its likelihood bound, its samples, or tasks of lm-evaluation-harness.",
    "export": "Write a model as a folder for the Hugging Face Hub, which transformers opens too.",
    "study": "Train, evaluate and compare several runs. Run the same command again to resume.",
    "compare": "Set runs side by side, in a table and a page of plots.",
    "bench": "Time our code beside the paper's algorithm in plain torch.",
    "doctor": "Say what was found on this machine, what will be used, and how to get the rest.",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        found = versions()
        commit = f" (commit {found['commit']})" if "commit" in found else ""
        print(f"did-megatron {found.get('did-megatron', 'not installed')}{commit}")
        parser.exit()


def build_parser(chosen: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="did", description="Pretrain and sample Deletion-Insertion Diffusion models.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version, and the commit if there is one")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        # No abbreviations: a later flag would break the scripts that used them.
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(f"{__package__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser


def _check_outputs_are_local(arguments: argparse.Namespace) -> None:
    for name in ("out", "html"):
        if path := getattr(arguments, name, None):
            if looks_like_url(str(path)):
                raise InputError(f"--{name} must be a local path, and not a URL: write it here, and then upload it")
            setattr(arguments, name, path.expanduser())


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    parser = build_parser(next((word for word in words if word in COMMANDS), None))
    arguments, rest = parser.parse_known_args(words)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # overrides that follow a flag
        arguments.overrides = [*arguments.overrides, *rest]
    arguments.words = words
    try:
        _check_outputs_are_local(arguments)
        status = arguments.run(arguments) or 0
        sys.stdout.flush()
    except BrokenPipeError:  # as in `did inspect --dump | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (InputError, OSError) as error:
        print_error(error)
        return INPUT_ERROR_STATUS
    except KeyboardInterrupt:
        return status_after(signal.SIGINT)
    return status
