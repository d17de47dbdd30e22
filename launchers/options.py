"""The flags of the commands that use a trained model."""

import argparse
from pathlib import Path
from typing import Any

DEFAULT_JUDGE = "openai-community/gpt2-large"
_SAMPLING = ("steps", "grid", "temperature", "top_k", "top_p", "max_tokens")


def add_model(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL", help="a run folder, a checkpoint, an export or a Hub name")
    command.add_argument(
        "--weights", default="auto", choices=("auto", "ema", "raw"), help="auto takes the averaged ones, if it has any"
    )


def add_sample_options(command: argparse.ArgumentParser) -> None:
    add_model(command)
    command.add_argument("-n", type=int, help="how many samples (default: 4, or 1 with --prompts or --watch)")
    add = command.add_mutually_exclusive_group().add_argument
    add("--prompt", default="", metavar="TEXT", help="what every sample starts with")
    add("--prompts", metavar="FILE", help="a prompt on each line, or in the field `prompt` of JSON Lines or a table")
    add("--infill", metavar="TEMPLATE", help="text with blanks to fill, as in 'Once ___ a cat ___'")
    add = command.add_argument
    add("--blank", default="___", metavar="MARK", help="what marks a blank (default: ___)")
    add("--seed", type=int, metavar="S", help="makes the samples repeatable")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--json", action="store_true", help='print {"text", "tokens"} on each line, and a template\'s "fills"')
    add("--watch", action="store_true", help="show each sample growing, step by step")
    add("--html", type=Path, metavar="FILE", help="save that as a page")
    _add_sampling(command)


def add_eval_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--data", metavar="DIR", help="prepared data: the likelihood bound on all of it")
    add("--convention", default="bound", choices=("bound", "paper"), help="paper: t from 0.001, and BOS is counted")
    add("--samples", type=int, metavar="N", help="the quality of N samples, beside that of --data")
    add("--judge", metavar="NAME", help=f"a causal model, or none (default: {DEFAULT_JUDGE})")
    add(
        "--tasks",
        nargs="+",
        action="extend",
        default=[],
        metavar="TASK[=FILE]",
        help="of lm-evaluation-harness, a task's YAML file, paper-perplexity, paper-downstream or paper-gsm8k",
    )
    add("--limit", type=int, metavar="N", help="only each task's first N documents")
    add("--shots", type=int, metavar="N", help="examples in a task's prompt (default: the task's own)")
    add("--draws", type=int, metavar="K", help="corruptions of each sequence (default: 8; of a task's answer, 128)")
    add("--seed", type=int, default=0, metavar="S", help="(default: 0)")
    add("--device", default="auto", choices=("auto", "cpu", "cuda"))
    add("--processes", type=int, default=1, metavar="N", help="ranks that share the work, one for each GPU")
    add("--out", type=Path, metavar="DIR", help="for the results (default: evaluations, in the run folder or here)")
    add("--json", action="store_true", help="print the results as JSON")
    _add_sampling(command)


def _add_sampling(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("sampling").add_argument
    add("--steps", type=int, metavar="K", help="(default: 128)")
    add("--grid", choices=("uniform", "cosine", "adaptive"), help="spacing of the steps in time (default: uniform)")
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token (default: 1)")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest P of the mass")
    add("--max-tokens", type=int, metavar="N", help="insert at most N; a fixed-length model inserts exactly N")
    add("--compile", action="store_true", help="torch.compile the layers, which pays on long jobs")


def sampling_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    return {name: value for name in _SAMPLING if (value := getattr(arguments, name)) is not None}
