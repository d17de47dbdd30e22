"""The `did` command's arguments. Each command imports what it needs only when it runs."""

import argparse
import os
import signal
import sys
from pathlib import Path

from did_megatron.data_pipeline.sources import FORMATS, TEXT_UNITS
from did_megatron.launchers import commands
from did_megatron.launchers.options import add_eval_options, add_model, add_sample_options

from did_megatron.console import INPUT_ERROR_STATUS, print_error, status_after
from did_megatron.errors import InputError

_RECIPES = (
    "a YAML file, tiny, {small,medium,large}-{fixed,variable}, 1.1b, 1.1b-{8e20,1.2e21,1.6e21}, gsm8k, "
    "radd-{small,medium,large}, smdm-1.1b or ilm-small"
)
_STUDIES = "a YAML file, laptop, cpu-books, cpu-stories, openwebtext, stories or slimpajama"
_PROFILES = "a YAML file, cpu, one-node or eight-nodes"


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from did_megatron.versions import versions

        found = versions()
        commit = f" (commit {found['commit']})" if "commit" in found else ""
        print(f"did-megatron {found.get('did-megatron', 'not installed')}{commit}")
        parser.exit()


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="did", description="Pretrain and sample Deletion-Insertion Diffusion models.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version, and the commit if there is one")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        # No abbreviations: a later flag would break the scripts that used them.
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=getattr(commands, "evaluate" if name == "eval" else name))
        return command

    _add_prepare_options(add("prepare", "Turn text into token shards. Run the same command again to resume."))

    inspect = add("inspect", "Show what prepared data holds, and check it.")
    inspect.add_argument("location", metavar="DIR", help="a prepared folder, or its URL")
    form = inspect.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the counts as JSON")
    form.add_argument("--dump", action="store_true", help="print every document as a line of JSON")
    inspect.add_argument("--check", action="store_true", help="read every shard, even if they are over 1 GiB in all")

    def add_with_recipe(name: str, summary: str, example: str = "data.train=DIR") -> argparse.ArgumentParser:
        command = add(name, summary)
        command.add_argument("recipe", metavar="RECIPE", help=_RECIPES)
        command.add_argument("overrides", nargs="*", default=[], metavar="key=value", help=f"such as {example}")
        return command

    add_with_recipe("train", "Train a model. Run the same command again to resume.")

    plan = add_with_recipe("plan", "Estimate a run's size, memory and time. It needs no GPU and no data.")
    plan.add_argument("--gpus", type=int, metavar="N", help="in the whole job (default: as `did train` would use)")
    plan.add_argument("--gpu-memory", type=float, default=79, metavar="GIB", help="of each (default: 79, an H100's)")
    plan.add_argument("--tflops", type=float, default=989, metavar="T", help="a GPU's peak (default: 989, an H100's)")
    plan.add_argument("--mfu", type=float, default=0.4, metavar="M", help="the share of it in use (default: 0.4)")
    plan.add_argument("--json", action="store_true", help="print the figures as JSON")

    submit = add_with_recipe("submit", "Queue a run on Slurm, to be requeued until it ends.", "cluster.nodes=2")
    submit.add_argument("--cluster", default="one-node", metavar="PROFILE", help=f"{_PROFILES} (default: one-node)")
    submit.add_argument("--sweep", action="append", default=[], metavar="key=a,b", help="a run for each; repeatable")
    submit.add_argument(
        "--eval", metavar="OPTIONS", help="of `did eval`, for each kept checkpoint: --eval='--data DIR'"
    )
    submit.add_argument("--dry-run", action="store_true", help="check everything, and print all that would run")

    add("status", "Show the state of a run or a sweep.").add_argument("folder", type=Path, metavar="RUN_DIR")
    logs = add("logs", "Print a run's log.")
    logs.add_argument("folder", type=Path, metavar="RUN_DIR")
    logs.add_argument("-f", "--follow", action="store_true", help="keep printing, until its job ends or Ctrl-C")
    add("cancel", "Let a run or a sweep save, and end its job for good.").add_argument(
        "folder", type=Path, metavar="RUN_DIR"
    )

    add_sample_options(add("sample", "Generate text, or fill the blanks of a template."))
    evaluation = add("eval", "Measure a model: its likelihood bound, its samples, or tasks of lm-evaluation-harness.")
    add_model(evaluation)
    add_eval_options(evaluation)
    export = add("export", "Write a model's weights, config, tokenizer and card, for the Hugging Face Hub.")
    add_model(export)
    export.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")

    study = add("study", "Train, evaluate and compare several runs. Run the same command again to resume.")
    study.add_argument("study", metavar="STUDY", help=_STUDIES)
    study.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as study.seeds=3")
    place = study.add_mutually_exclusive_group()
    place.add_argument("--jobs", type=int, default=1, metavar="N", help="runs at once on this machine (default: 1)")
    place.add_argument("--cluster", metavar="PROFILE", help=f"submit a Slurm array: {_PROFILES}")
    study.add_argument("--dry-run", action="store_true", help="check everything, and say what would run")

    compare = add("compare", "Set runs side by side, in a table and a page of plots.")
    compare.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="the folder of a run, a sweep or a study")
    compare.add_argument(
        "--out", type=Path, default=Path("comparison.html"), metavar="FILE", help="the page (default: comparison.html)"
    )
    compare.add_argument("--json", action="store_true", help="print the tables as JSON")

    _add_bench_options(add("bench", "Time our code beside the paper's algorithm in plain torch."))

    doctor = add("doctor", "Say what was found on this machine, what will be used, and how to get the rest.")
    doctor.add_argument("--full", action="store_true", help="test kernels, ranks, training and speed, in minutes")
    doctor.add_argument("--out", type=Path, metavar="DIR", help="with --full: a new or empty folder for the report")
    doctor.add_argument("--distributed", action="store_true", help="check bandwidth, kernels and layouts on all GPUs")
    doctor.add_argument("--cluster", metavar="PROFILE", help=f"submit that check to Slurm: {_PROFILES}")
    doctor.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as kernels.norm=apex")
    return parser


def _add_prepare_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files, folders, globs or hf:DATASET, read in this order")
    add("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    add(
        "--tokenizer",
        default="bytes",
        metavar="HUB_NAME|FILE|DIR|bytes",
        help="such as openai-community/gpt2, or a run, an export or prepared data (default: bytes)",
    )
    add("--valid-fraction", type=float, default=0.0, metavar="F", help="hold out this share of documents in DIR/valid")
    add("--skip-bad-records", action="store_true", help="count them and go on, rather than stop")

    add = command.add_argument_group("reading").add_argument
    add("--text-field", metavar="NAME", help="the field or column to read; a.b for a nested one (default: text)")
    add("--prompt-field", metavar="NAME", help="with --response-field: make pairs for fine-tuning")
    add("--response-field", metavar="NAME")
    add("--text-unit", choices=TEXT_UNITS, help="a document of plain text (default: file; in an hf: dataset, line)")
    add("--format", choices=FORMATS, help="of all the files, whatever their names")
    add("--encoding", default="utf-8", help="of the files (default: utf-8)")
    add("--delimiter", metavar="CHARACTER", help="of a CSV (default: found from its header)")
    add("--no-quotes", action="store_true", help="in a CSV or TSV, quotes are text like any other")
    add("--config", metavar="NAME", help="of an hf: dataset")
    add("--split", metavar="NAME", help="of an hf: dataset (default: train)")

    add = command.add_argument_group("working").add_argument
    add("--workers", type=int, metavar="N", help="cores to use (default: all)")
    add("--shard-tokens", type=int, default=2**24, metavar="N", help="about this many in a shard (default: 2^24)")
    add("--cluster", metavar="PROFILE", help=f"submit a Slurm array, a task for each of cluster.nodes: {_PROFILES}")
    command.set_defaults(overrides=[])


def _add_bench_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("what", choices=("n-ratio", "train", "sample"))
    add("overrides", nargs="*", default=[], metavar="key=value", help="such as train.batch_size=8 or data.train=DIR")
    add("--recipe", help="the model to time (default: small-fixed on a GPU, tiny on a CPU)")
    add("--rounds", type=int, default=5, metavar="N", help="timed turns for each side (default: 5)")
    add("--steps", type=int, metavar="K", help="sample: steps for a sample (default: 64)")
    add("--masked", action="store_true", help="train: also time masked diffusion on our trainer")
    add("--bare", action="store_true", help="train: also time our forward, backward and optimizer kernels alone")
    add("--no-baseline", action="store_true", help="for sizes at which it does not fit")
    add("--json", action="store_true", help="print the figures as JSON")


def main(argv: list[str] | None = None) -> int:
    parser = build_parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # overrides that follow a flag
        arguments.overrides = [*arguments.overrides, *rest]
    arguments.words = sys.argv[1:] if argv is None else argv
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


if __name__ == "__main__":
    sys.exit(main())
