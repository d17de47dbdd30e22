"""`did prepare`: turns text into token shards."""

import contextlib
import dataclasses
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.console import say
from did_megatron.data_pipeline.chat import DEFAULT_TEMPLATE, ChatFormat
from did_megatron.data_pipeline.prepare import Preparation
from did_megatron.data_pipeline.readers import BadRecord, ReadOptions
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.launchers.cli.layouts import FirstRecords
from did_megatron.launchers.cli.options import PROFILES
from did_megatron.launchers.cli.reading import add_inputs, find_corpus
from did_megatron.launchers.preparing import prepare_here, submit_preparation
from did_megatron.launchers.tokenizers_by_name import find_tokenizer


def add_arguments(command: ArgumentParser) -> None:
    add_inputs(command)
    add = command.add_argument
    add("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")
    add(
        "--tokenizer",
        default="bytes",
        metavar="HUB_NAME|FILE|DIR|bytes",
        help="such as openai-community/gpt2, or a run, an export or prepared data (default: bytes)",
    )
    add("--valid-fraction", type=float, default=0.0, metavar="F", help="hold out this share of documents in DIR/valid")
    add("--allow-unknown", action="store_true", help="accept data in which over 1%% of the tokens are unknown")

    add = command.add_argument_group("working").add_argument
    add("--workers", type=int, metavar="N", help="cores to use (default: all)")
    add("--shard-tokens", type=int, default=2**24, metavar="N", help="tokens in a shard, roughly (default: 2^24)")
    add("--cluster", metavar="PROFILE", help=f"submit a Slurm array, a task for each of cluster.nodes: {PROFILES}")
    command.set_defaults(overrides=[])


def run(arguments: Namespace) -> None:
    if arguments.workers is not None and not 1 <= arguments.workers <= 4096:
        raise InputError("--workers must be from 1 to 4,096")
    words = [*arguments.inputs, *arguments.overrides]
    overrides = [word for word in words if re.match(r"cluster\.[\w.-]+=", word)]
    if overrides and not arguments.cluster:
        raise InputError(f"{overrides[0]} goes with --cluster")
    sources, settings, first = find_corpus([word for word in words if word not in overrides], arguments)
    settings = dataclasses.replace(
        settings,
        valid_fraction=arguments.valid_fraction,
        shard_tokens=arguments.shard_tokens,
        allows_unknown=arguments.allow_unknown,
    )
    tokenizer = find_tokenizer(arguments.tokenizer)
    if settings.content == "chat":
        tokenizer = _for_chat(tokenizer, first, settings.read)
    elif settings.content == "text" and settings.has_prompts and tokenizer.info.file:
        tokenizer = tokenizer.with_info(joins_pairs=True)
    preparation = Preparation(sources, settings, tokenizer, arguments.out)
    if arguments.cluster:
        submit_preparation(preparation, arguments.cluster, overrides, arguments.workers)
    else:
        prepare_here(preparation, arguments.workers)


def _for_chat(tokenizer: Tokenizer, first: FirstRecords, read: ReadOptions) -> Tokenizer:
    """The tokenizer with a chat template, which is tried before any work is queued."""
    whose = "the tokenizer's own" if tokenizer.info.chat_template else "the default"
    say(f"reading conversations, with {whose} chat template")
    template = tokenizer.info.chat_template or DEFAULT_TEMPLATE
    if unprinted := first.unprinted_by(template, read):
        say(f"warning: this template does not print {' or '.join(unprinted)}")
    tokenizer = tokenizer.with_info(chat_template=template)
    with contextlib.suppress(BadRecord):  # a template may refuse the trial, and accept real conversations
        ChatFormat(tokenizer).answer_in([])
    return tokenizer
