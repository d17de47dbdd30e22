"""The arguments of `did prepare` and `did tokenizer` that say which text to read, and how."""

from argparse import ArgumentParser, Namespace

from did_megatron.console import say
from did_megatron.data_pipeline.parts import Settings
from did_megatron.data_pipeline.readers import ReadOptions
from did_megatron.data_pipeline.sources import FORMATS, TEXT_UNITS, FindOptions, Source, find_sources
from did_megatron.errors import InputError
from did_megatron.launchers.cli.layouts import FirstRecords


def add_inputs(command: ArgumentParser) -> None:
    command.add_argument(
        "inputs", nargs="+", metavar="INPUT", help="files, folders, globs or hf:DATASET, read in this order"
    )
    add = command.add_argument_group("reading").add_argument
    add("--skip-bad-records", action="store_true", help="count bad records and continue, rather than stop")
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
    add("--response-field", metavar="NAME", help="the field that holds a pair's response")
    add(
        "--text-unit",
        choices=TEXT_UNITS,
        help="what one document of plain text is (default: file; in an hf: dataset, line)",
    )
    add("--format", choices=FORMATS, help="the format of all files, whatever their names")
    add("--encoding", default="utf-8", help="the encoding of the files (default: utf-8)")
    add("--delimiter", metavar="CHARACTER", help="the delimiter of a CSV (default: found from its header)")
    add("--no-quotes", action="store_true", help="in a CSV or TSV, quotes are text like any other")
    add("--config", metavar="NAME", help="the config of an hf: dataset")
    add("--split", metavar="NAME", help="the split of an hf: dataset (default: train)")


def find_corpus(inputs: list[str], arguments: Namespace) -> tuple[list[Source], Settings, FirstRecords]:
    """The files that `inputs` name, the settings with which to read them, and their first records."""
    prompt = arguments.prompt_field
    text = arguments.text_field
    if (prompt is None) != (arguments.response_field is None) or (prompt and text is not None):
        raise InputError("--prompt-field and --response-field go together, and in place of --text-field")
    fields = (*prompt, arguments.response_field) if prompt else ("text" if text is None else text,)
    options = ReadOptions(fields, arguments.encoding, arguments.delimiter, not arguments.no_quotes)
    finding = FindOptions(arguments.format, arguments.text_unit, arguments.config, arguments.split)
    sources = find_sources(inputs, finding, say)
    first = FirstRecords(sources, options)
    content, options = first.content(may_choose=prompt is None and text is None)
    return sources, Settings(options, content=content, skips_bad_records=arguments.skip_bad_records), first
