"""`did chat`: talks with a model in the terminal."""

import secrets
import sys
from argparse import ArgumentParser, Namespace

from did_megatron.console import print_error, printable, say
from did_megatron.errors import InputError
from did_megatron.launchers.cli.options import add_device, add_model, add_sampling, open_model, sampling_of


def add_arguments(command: ArgumentParser) -> None:
    add_model(command)
    add_device(command)
    command.add_argument("--system", metavar="TEXT", help="a system message to start with")
    command.add_argument("--seed", type=int, metavar="S", help="makes the answers repeatable")
    add_sampling(command)


def run(arguments: Namespace) -> None:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from did_megatron.generation.conversation import Conversation

    _, model = open_model(arguments)
    model = model.with_sampler(arguments.sampler)
    seed = secrets.randbits(63) if arguments.seed is None else arguments.seed
    conversation = Conversation(model, model.sampler_settings(**sampling_of(arguments)), seed, arguments.system, say)
    if not model.tokenizer.info.chat_template:
        say("warning: no chat template was found for this model, so it has probably learned no conversations")
    if is_typed := sys.stdin.isatty():
        import readline  # noqa: F401  (gives `input` its line editing)

        say("/clear starts a new conversation, and Ctrl-D ends")
    while True:
        try:
            line = input("> " * is_typed)
        except EOFError:
            return
        except UnicodeError:
            raise InputError("the input is not UTF-8 text") from None
        if line.strip() == "/clear":
            conversation.clear()
        elif line.strip():
            try:
                with Live(console=Console(), transient=True, auto_refresh=False) as live:
                    for answer in conversation.answer(line.removesuffix("\r")):
                        so_far = answer.text.replace("\ufffd", "")  # characters that still lack some bytes
                        live.update(Text(printable(so_far)), refresh=True)
                print(printable(answer.text), flush=True)
                if answer.is_cut:
                    say(f"warning: the answer was cut short at {answer.tokens:,} tokens")
            except InputError as error:
                if not is_typed:
                    raise
                print_error(error)
