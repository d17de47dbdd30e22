"""`did prepare`: turns text into token shards."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.console import say
from did_megatron.data_pipeline.parts import Settings
from did_megatron.data_pipeline.prepare import Preparation
from did_megatron.data_pipeline.readers import ReadOptions
from did_megatron.data_pipeline.sources import FORMATS, TEXT_UNITS, FindOptions, find_sources
from did_megatron.errors import InputError
from did_megatron.launchers.cli.options import (
    PROFILES,
)
from did_megatron.launchers.preparing import find_tokenizer, prepare_here, submit_preparation


def add_arguments(command: ArgumentParser) -> None:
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
    add("--cluster", metavar="PROFILE", help=f"submit a Slurm array, a task for each of cluster.nodes: {PROFILES}")
    command.set_defaults(overrides=[])


def run(arguments: Namespace) -> None:
    fields: tuple[str, ...] = (arguments.prompt_field, arguments.response_field)
    if set(fields) == {None}:
        fields = ("text" if arguments.text_field is None else arguments.text_field,)
    elif None in fields or arguments.text_field is not None:
        raise InputError("--prompt-field and --response-field go together, and in place of --text-field")
    if arguments.workers is not None and not 1 <= arguments.workers <= 4096:
        raise InputError("--workers must be from 1 to 4,096")
    words = [*arguments.inputs, *arguments.overrides]
    overrides = [word for word in words if re.match(r"cluster\.[\w.-]+=", word)]
    if overrides and not arguments.cluster:
        raise InputError(f"{overrides[0]} goes with --cluster")
    read = ReadOptions(fields, arguments.encoding, arguments.delimiter, not arguments.no_quotes)
    settings = Settings(read, arguments.valid_fraction, arguments.shard_tokens, arguments.skip_bad_records)
    finding = FindOptions(arguments.format, arguments.text_unit, arguments.config, arguments.split)
    sources = find_sources([word for word in words if word not in overrides], finding, say)
    preparation = Preparation(sources, settings, find_tokenizer(arguments.tokenizer), arguments.out)
    if arguments.cluster:
        submit_preparation(preparation, arguments.cluster, overrides, arguments.workers)
    else:
        prepare_here(preparation, arguments.workers)
