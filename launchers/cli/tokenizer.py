"""`did tokenizer`: fits a byte-level BPE to some text."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.console import printable, say
from did_megatron.data_pipeline.bpe import fit_bpe
from did_megatron.launchers.cli.reading import add_inputs, find_corpus


def add_arguments(command: ArgumentParser) -> None:
    add_inputs(command)
    add = command.add_argument
    add("--vocab-size", required=True, type=int, metavar="N", help="the number of ids, with 256 bytes and a separator")
    add("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder, for did prepare --tokenizer")


def run(arguments: Namespace) -> None:
    sources, settings, _ = find_corpus(arguments.inputs, arguments)
    summary = fit_bpe(sources, settings, arguments.vocab_size, arguments.out, say)
    print(printable(f"{arguments.out}: {summary}"))
