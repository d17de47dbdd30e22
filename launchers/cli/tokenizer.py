"""`did tokenizer`: fits a byte-level BPE to some text, or makes a vocabulary of a pattern's matches."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.console import printable, say
from did_megatron.data_pipeline.bpe import fit_bpe
from did_megatron.data_pipeline.fitting import Corpus
from did_megatron.data_pipeline.patterns import fit_pattern
from did_megatron.errors import InputError
from did_megatron.launchers.cli.reading import add_inputs, find_corpus


def add_arguments(command: ArgumentParser) -> None:
    add_inputs(command)
    add = command.add_argument
    add("--pattern", metavar="REGEX", help="make each match a token, such as . for characters (default: fit a BPE)")
    add(
        "--vocab-size",
        type=int,
        metavar="N",
        help="the number of ids, with 256 bytes and a separator. With --pattern, the most ids (default: all matches)",
    )
    add("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder, for did prepare --tokenizer")


def run(arguments: Namespace) -> None:
    if arguments.pattern is None and arguments.vocab_size is None:
        raise InputError("give --vocab-size to fit a BPE, or --pattern to make a vocabulary of its matches")
    sources, settings, _ = find_corpus(arguments.inputs, arguments)
    corpus = Corpus(sources, settings, say)
    if arguments.pattern is None:
        summary = fit_bpe(corpus, arguments.vocab_size, arguments.out, say)
    else:
        summary = fit_pattern(corpus, arguments.pattern, arguments.vocab_size, arguments.out, say)
    print(printable(f"{arguments.out}: {summary}"))
