"""The arguments that say which text to read, and how: for `did prepare` and `did tokenizer`."""

from argparse import ArgumentParser, Namespace

from did_megatron.console import say
from did_megatron.data_pipeline.readers import ReadOptions
from did_megatron.data_pipeline.sources import FORMATS, TEXT_UNITS, FindOptions, Source, find_sources
from did_megatron.errors import InputError


def add_inputs(command: ArgumentParser) -> None:
    command.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="files, folders, globs or hf:DATASET, read in this order"
    )
    add = command.add_argument_group("reading").add_argument
    add("--skip-bad-records", action="store_true", help="count them and go on, rather than stop")
    add(
        "--text-field",
        metavar="NAME",
        help="the field or column to read; a.b for a nested one (default: text, or else a well-known layout of "
        "conversations, token ids or pairs, such as ShareGPT's or Alpaca's)",
    )
    add(
        "--prompt-field",
        action="append",
        metavar="NAME",
        help="with --response-field: read pairs for fine-tuning. Give it again to join several fields into the prompt",
    )
    add("--response-field", metavar="NAME")
    add("--text-unit", choices=TEXT_UNITS, help="a document of plain text (default: file; in an hf: dataset, line)")
    add("--format", choices=FORMATS, help="of all the files, whatever their names")
    add("--encoding", default="utf-8", help="of the files (default: utf-8)")
    add("--delimiter", metavar="CHARACTER", help="of a CSV (default: found from its header)")
    add("--no-quotes", action="store_true", help="in a CSV or TSV, quotes are text like any other")
    add("--config", metavar="NAME", help="of an hf: dataset")
    add("--split", metavar="NAME", help="of an hf: dataset (default: train)")


def read_options(arguments: Namespace) -> ReadOptions:
    prompt, response, text = arguments.prompt_field, arguments.response_field, arguments.text_field
    if (prompt is None) != (response is None) or (prompt and text is not None):
        raise InputError("--prompt-field and --response-field go together, and in place of --text-field")
    fields = (*prompt, response) if prompt else ("text" if text is None else text,)
    return ReadOptions(fields, arguments.encoding, arguments.delimiter, not arguments.no_quotes)


def names_no_field(arguments: Namespace) -> bool:
    return arguments.text_field is None and arguments.prompt_field is None


def sources_of(inputs: list[str], arguments: Namespace) -> list[Source]:
    return find_sources(
        inputs, FindOptions(arguments.format, arguments.text_unit, arguments.config, arguments.split), say
    )
