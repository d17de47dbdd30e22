"""`did chat`: talks with a model in the terminal."""

import secrets
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from did_megatron.console import print_error, printable, say
from did_megatron.errors import InputError
from did_megatron.launchers.cli.options import add_model, add_sampling, model_options, sampling_of


def add_arguments(command: ArgumentParser) -> None:
    add_model(command)
    add = command.add_argument
    add("--system", metavar="TEXT", help="a system message to start with")
    add("--seed", type=int, default=secrets.randbits(63), metavar="S", help="makes the answers repeatable")
    add_sampling(command)


def run(arguments: Namespace) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from did_megatron.evaluation.workers import Worker
    from did_megatron.generation.answers import Conversation

    model = Worker.open(model_options(arguments)).model
    settings = model.sampler_settings(**sampling_of(arguments))
    conversation = Conversation(model, settings, arguments.seed, arguments.system)
    if not model.tokenizer.info.chat_template:
        say("warning: no chat template was found for this model, so it has probably learned no conversations")
    for line in filter(str.strip, _lines()):
        if line.strip() == "/clear":
            conversation.turns.clear()
            continue
        try:
            with Live(console=Console(), transient=True, auto_refresh=False) as live:
                for answer in conversation.answer(line):
                    so_far = answer.text.replace("\ufffd", "")  # characters that still lack some bytes
                    live.update(Text(printable(so_far)), refresh=True)
            print(printable(answer.text), flush=True)
            if answer.is_cut:
                say(f"warning: the answer was cut short at {answer.tokens:,} tokens")
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            print_error(error)


def _lines() -> Iterator[str]:
    if sys.stdin.isatty():
        import readline  # noqa: F401  (gives `input` its line editing)

        say("/clear starts a new conversation, and Ctrl-D ends")
    try:
        while True:
            yield input("> " if sys.stdin.isatty() else "").removesuffix("\r")
    except EOFError:
        return
    except UnicodeError:
        raise InputError("the input is not UTF-8 text") from None
