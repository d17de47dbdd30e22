"""`did tokenizer`: fits a byte-level BPE to some text."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.console import printable, say
from did_megatron.data_pipeline.bpe import fit_bpe
from did_megatron.launchers.cli.layouts import FirstRecords
from did_megatron.launchers.cli.reading import add_inputs, names_no_field, read_options, sources_of


def add_arguments(command: ArgumentParser) -> None:
    add_inputs(command)
    add = command.add_argument
    add("--vocab-size", required=True, type=int, metavar="N", help="ids, with the 256 bytes and the separator")
    add("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder, for did prepare --tokenizer")


def run(arguments: Namespace) -> None:
    options, sources = read_options(arguments), sources_of(arguments.inputs, arguments)
    content, options = FirstRecords(sources, options).content(names_no_field(arguments))
    fitted = fit_bpe(sources, options, content, arguments.skip_bad_records, arguments.vocab_size, arguments.out, say)
    print(printable(f"{arguments.out}: {fitted}"))
