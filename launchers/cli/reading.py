"""The arguments that say which text to read, and how: for `did prepare` and `did tokenizer`."""

from argparse import ArgumentParser, Namespace

from did_megatron.console import say
from did_megatron.data_pipeline.contents import Content, find_content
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
        help="the field or column to read; a.b for a nested one (default: text, or else messages, conversations, "
        "input_ids or tokens)",
    )
    add("--prompt-field", metavar="NAME", help="with --response-field: read pairs for fine-tuning")
    add("--response-field", metavar="NAME")
    add("--text-unit", choices=TEXT_UNITS, help="a document of plain text (default: file; in an hf: dataset, line)")
    add("--format", choices=FORMATS, help="of all the files, whatever their names")
    add("--encoding", default="utf-8", help="of the files (default: utf-8)")
    add("--delimiter", metavar="CHARACTER", help="of a CSV (default: found from its header)")
    add("--no-quotes", action="store_true", help="in a CSV or TSV, quotes are text like any other")
    add("--config", metavar="NAME", help="of an hf: dataset")
    add("--split", metavar="NAME", help="of an hf: dataset (default: train)")


def read_options(arguments: Namespace) -> ReadOptions:
    fields: tuple[str, ...] = (arguments.prompt_field, arguments.response_field)
    if set(fields) == {None}:
        fields = ("text" if arguments.text_field is None else arguments.text_field,)
    elif None in fields or arguments.text_field is not None:
        raise InputError("--prompt-field and --response-field go together, and in place of --text-field")
    return ReadOptions(fields, arguments.encoding, arguments.delimiter, not arguments.no_quotes)


def content_of(sources: list[Source], options: ReadOptions, arguments: Namespace) -> tuple[Content, ReadOptions]:
    return find_content(sources, options, may_choose=arguments.text_field is None and arguments.prompt_field is None)


def sources_of(inputs: list[str], arguments: Namespace) -> list[Source]:
    return find_sources(
        inputs, FindOptions(arguments.format, arguments.text_unit, arguments.config, arguments.split), say
    )
