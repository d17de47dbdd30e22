"""`did score`: how likely a model finds each text of a file."""

import math
import re
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from did_megatron.console import say
from did_megatron.data_pipeline.rows import Row, read_rows
from did_megatron.data_pipeline.tokenizer import common_start
from did_megatron.errors import InputError
from did_megatron.launchers.cli.bulk import Worker, add_bulk_options, run_workers, write_records
from did_megatron.launchers.cli.options import add_compile, add_device, add_model

if TYPE_CHECKING:
    from did_megatron.generation.inference import InferenceModel


def add_arguments(command: ArgumentParser) -> None:
    add_model(command)
    add = command.add_argument
    add("file", metavar="FILE", help="a text on each line, or JSON Lines or a table")
    add("--text-field", metavar="NAME", help="what to score (default: completion, beside a prompt; or else text)")
    add("--prompt-field", metavar="NAME", help="what is given (default: prompt, where there is one)")
    add("--draws", type=int, default=128, metavar="K", help="corruptions of each text (default: 128)")
    add("--seed", type=int, default=0, metavar="S", help="(default: 0)")
    add_device(command)
    add_compile(command)
    add_bulk_options(command)


def run(arguments: Namespace) -> int:
    rows = read_rows(arguments.file, arguments.text_field or "text", say)
    texts = [_prompt_and_text(row, arguments.prompt_field, arguments.text_field) for row in rows]

    def work(worker: Worker) -> None:
        from did_megatron.evaluation.reports import without_nans

        model = worker.model
        pairs = [_encoded(model, row, *pair) for row, pair in zip(rows, texts, strict=True)]
        for row, (prompt, text) in zip(rows, pairs, strict=True):
            model.check_fits(len(prompt) + len(text), f"{row.place}: the text{' with its prompt' * bool(prompt)}")
        bounds = worker.parallel_map(
            lambda pair: model.conditional_elbo(pair[0], pair[1], arguments.draws, worker.seed), pairs
        )
        if not worker.is_main:
            return
        results = ({"log_prob": -one.nats, "stderr": math.sqrt(one.variance), "tokens": one.tokens} for one in bounds)
        write_records(map(Row.joined, rows, map(without_nans, results)), arguments.out)
        nats, tokens = sum(one.nats for one in bounds), sum(one.tokens for one in bounds)
        kind = "exactly" if model.objective.is_autoregressive else "at most"
        say(f"{len(rows):,} texts of {tokens:,} tokens: {kind} {nats / max(tokens, 1):.4f} nats a token")

    if arguments.draws < 1:
        raise InputError(f"--draws must be at least 1, not {arguments.draws}")
    return run_workers(arguments, arguments.file, arguments.seed, work)


def _encoded(model: "InferenceModel", row: Row, prompt: str, text: str) -> tuple[list[int], list[int]]:
    """The ids to score. A sample's text may encode to more ids than were drawn; if those do not fit, its own serve."""
    given, ids = model.encode_pair(prompt, text)
    own, known = row.fields.get("tokens"), range(model.tokenizer.info.vocab_size)
    if len(given) + len(ids) <= model.room or not isinstance(own, list):
        return given, ids
    if not all(type(token) is int and token in known for token in own):
        return given, ids
    start = common_start(model.encode_pair(prompt, "")[0], own)
    # A sample's text has its prompt as typed, which the tokenizer may respell, and lacks any half of a character.
    spelled = (model.tokenizer.decode(own), model.tokenizer.decode(given + ids))
    is_its_own = len({re.sub(r"[\s\ufffd]", "", text) for text in spelled}) == 1
    return (own[:start], own[start:]) if is_its_own else (given, ids)


def _prompt_and_text(row: Row, prompt_field: str | None, text_field: str | None) -> tuple[str, str]:
    name = prompt_field or row.name_of("prompt")
    if not name or (not prompt_field and (row.fields[name] is None or name == text_field)):
        return "", row.text(text_field or "text")
    return row.text(name), row.text(text_field or row.name_of("completion") or "text")
