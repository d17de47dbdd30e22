"""The `did` command's arguments. Each command imports what it needs only when it runs."""

import argparse
import os
import signal
import sys
from pathlib import Path

from data_pipeline.errors import InputError
from data_pipeline.readers import TEXT_UNITS
from did_megatron.console import INPUT_ERROR_STATUS, print_error, status_after
from launchers import commands


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="did", description="Pretrain and sample Deletion-Insertion Diffusion models.")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        # No abbreviations: a later flag would break the scripts that used them.
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=getattr(commands, name))
        return command

    prepare = add("prepare", "Turn JSON Lines or plain text into token shards.")
    prepare.add_argument(
        "inputs", nargs="+", type=Path, metavar="INPUT", help=".jsonl or .txt files, read in this order"
    )
    prepare.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    prepare.add_argument(
        "--tokenizer",
        default="bytes",
        metavar="HUB_NAME|FILE|bytes",
        help="such as openai-community/gpt2 (default: bytes)",
    )
    prepare.add_argument("--text-field", default="text", metavar="NAME", help="the JSON field to read (default: text)")
    prepare.add_argument(
        "--text-unit", default="file", choices=TEXT_UNITS, help="a document of plain text (default: file)"
    )
    prepare.add_argument("--encoding", default="utf-8", help="the files' encoding (default: utf-8)")

    inspect = add("inspect", "Show what a prepared folder holds.")
    inspect.add_argument("folder", type=Path, metavar="DIR")
    form = inspect.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the counts as JSON")
    form.add_argument("--dump", action="store_true", help="print every document as a line of JSON")

    train = add("train", "Train a model. Run the same command again to resume.")
    train.add_argument("recipe", metavar="RECIPE", help="a YAML file, tiny, or {small,medium,large}-{fixed,variable}")
    train.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as data.train=DIR")

    sample = add("sample", "Generate text from a trained model.")
    sample.add_argument("model", type=Path, metavar="MODEL", help="a run folder or a checkpoint")
    sample.add_argument("-n", type=int, default=4, help="how many samples (default: 4)")
    sample.add_argument("--steps", type=int, default=128, metavar="K", help="sampling steps (default: 128)")
    sample.add_argument("--prompt", default="", metavar="TEXT", help="what every sample starts with")
    sample.add_argument("--seed", type=int, metavar="S", help="makes the samples repeatable")
    sample.add_argument("--grid", default="uniform", choices=("uniform", "cosine"), help="spacing of the steps in time")
    sample.add_argument("--temperature", type=float, default=1.0, metavar="T", help="0 takes the likeliest token")
    sample.add_argument("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    sample.add_argument("--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest P of the mass")
    sample.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    sample.add_argument("--json", action="store_true", help='print {"text", "tokens"} on each line')

    add("doctor", "Say what was found on this machine, what will be used, and how to get the rest.")
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    try:
        status = arguments.run(arguments)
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
