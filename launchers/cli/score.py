"""`did score`: how likely a model finds each text of a file."""

import math
import re
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from did_megatron.console import say
from did_megatron.data_pipeline.rows import Row, read_rows
from did_megatron.data_pipeline.tokenizer import common_start
from did_megatron.evaluation.reports import without_nans
from did_megatron.launchers.cli.bulk import add_bulk_options, run_workers, write_records
from did_megatron.launchers.cli.options import add_inference, add_model

if TYPE_CHECKING:
    from did_megatron.evaluation.workers import Worker
    from did_megatron.generation.inference import InferenceModel


def add_arguments(command: ArgumentParser) -> None:
    add_model(command)
    add = command.add_argument
    add("file", metavar="FILE", help="a text on each line, or JSON Lines or a table")
    add("--text-field", metavar="NAME", help="what to score (default: completion, beside a prompt; or else text)")
    add("--prompt-field", metavar="NAME", help="what is given (default: prompt, where there is one)")
    add("--draws", type=int, default=128, metavar="K", help="corruptions of each text (default: 128)")
    add("--seed", type=int, default=0, metavar="S", help="(default: 0)")
    add_inference(command, has_sampler=False)
    add_bulk_options(command)


def run(arguments: Namespace) -> int:
    rows = read_rows(arguments.file, arguments.text_field or "text", say)
    texts = [_prompt_and_text(row, arguments.prompt_field, arguments.text_field) for row in rows]

    def score(worker: "Worker") -> None:
        model = worker.model
        pairs = [_encode(model, row, *pair) for row, pair in zip(rows, texts, strict=True)]
        bounds = worker.map(lambda ids: model.conditional_elbo(ids[0], ids[1], arguments.draws, arguments.seed), pairs)
        if not worker.is_main:
            return
        scores = ({"log_prob": -one.nats, "stderr": math.sqrt(one.variance), "tokens": one.tokens} for one in bounds)
        write_records(list(map(Row.joined, rows, map(without_nans, scores))), arguments.out)
        total = sum(bounds[1:], bounds[0])
        kind = "exactly" if model.objective.is_autoregressive else "at most"
        say(f"{len(rows):,} texts of {total.tokens:,} tokens: {kind} {total.nats_per_token:.4f} nats a token")

    return run_workers(arguments, arguments.file, None, score)


def _prompt_and_text(row: Row, prompt_field: str | None, text_field: str | None) -> tuple[str, str]:
    name = prompt_field or row.name_of("prompt")
    if not name or (not prompt_field and (row.fields[name] is None or name == text_field)):
        return "", row.text(text_field or "text")
    return row.text(name), row.text(text_field or row.name_of("completion") or "text")


def _encode(model: "InferenceModel", row: Row, prompt: str, text: str) -> tuple[list[int], list[int]]:
    """The ids to score. A sample's text may encode to more ids than fit, and then the ids that were drawn are used."""
    given, ids = model.encode_pair(prompt, text)
    drawn = row.fields.get("tokens")
    vocabulary = range(model.tokenizer.info.vocab_size)
    is_too_long = len(given) + len(ids) > model.room
    if is_too_long and isinstance(drawn, list) and all(type(token) is int and token in vocabulary for token in drawn):
        # The tokenizer may respell a prompt's white space, and a sample's text lacks any half of a character.
        ours, theirs = (re.sub(r"[\s\ufffd]", "", model.tokenizer.decode(tokens)) for tokens in (given + ids, drawn))
        if ours == theirs:
            start = common_start(model.encode_pair(prompt, "")[0], drawn)
            given = drawn[:start]
            ids = drawn[start:]
    model.check_fits(len(given) + len(ids), f"{row.place}: the text{' with its prompt' if given else ''}")
    return given, ids
