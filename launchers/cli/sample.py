"""`did sample`: generates text, or fills the blanks of a template."""

import secrets
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from did_megatron.console import printable, say
from did_megatron.data_pipeline.rows import Row, read_rows
from did_megatron.errors import InputError
from did_megatron.launchers.cli.bulk import Worker, add_bulk_options, run_workers, write_records
from did_megatron.launchers.cli.options import add_device, add_model, add_sampling, sampling_of
from did_megatron.outputs import write_output

if TYPE_CHECKING:
    from did_megatron.generation.inference import Sample
    from did_megatron.generation.templates import Template


class _Given(NamedTuple):
    text: str
    is_template: bool
    row: Row | None = None

    @property
    def name(self) -> str:
        return f"{self.row.place + ': ' if self.row else ''}the {'template' if self.is_template else 'prompt'}"

    def record(self, sample: "Sample") -> dict[str, Any]:
        results: dict[str, Any] = {"text": sample.text, "tokens": sample.tokens}
        if self.is_template:
            results["fills"] = sample.fills
        elif self.row:
            results["completion"] = sample.fills[0]
        return self.row.joined(results) if self.row else results


def add_arguments(command: ArgumentParser) -> None:
    add_model(command)
    command.add_argument("-n", type=int, help="how many samples (default: 4, or 1 with --prompts or --watch)")
    add = command.add_mutually_exclusive_group().add_argument
    add("--prompt", default="", metavar="TEXT", help="what every sample starts with")
    add("--prompts", metavar="FILE", help="a prompt on each line, or records with a field `prompt` or `template`")
    add("--infill", metavar="TEMPLATE", help="text with blanks to fill, as in 'Once ___ a cat ___'")
    add = command.add_argument
    add("--blank", default="___", metavar="MARK", help="what marks a blank (default: ___)")
    add("--seed", type=int, metavar="S", help="makes the samples repeatable")
    add(
        "--json",
        action="store_true",
        help='print JSON Lines: "text", "tokens", a template\'s "fills" and a record\'s fields',
    )
    add("--watch", action="store_true", help="show each sample growing, step by step")
    add("--html", type=Path, metavar="FILE", help="save that as a page")
    add_device(command)
    add_bulk_options(command)
    add_sampling(command)


def run(arguments: Namespace) -> int:
    givens = _givens(arguments)
    count = arguments.n if arguments.n is not None else 1 if arguments.prompts or arguments.watch else 4

    def work(worker: Worker) -> None:
        from did_megatron.generation.inference import check_sample_count
        from did_megatron.generation.templates import Template

        model = worker.model.with_sampler(arguments.sampler)
        templates = []
        settings = model.sampler_settings(**sampling_of(arguments))
        check_sample_count(count * len(givens))
        for given in givens:
            if given.is_template:
                template = Template.parse(given.text, arguments.blank, model.tokenizer)
            else:
                template = Template.of_prompt(given.text, model.tokenizer)
            model.check_fits(len(template), given.name)
            model.check_can_fill(template)
            templates += [template] * count
        samples = model.fill(templates, settings, worker.seed, worker.parallel_map)
        if worker.is_main:
            _report(samples, templates, [given for given in givens for _ in range(count)], worker, arguments)

    seed = secrets.randbits(63) if arguments.seed is None else arguments.seed
    return run_workers(arguments, arguments.prompts, seed, work)


def _givens(arguments: Namespace) -> list[_Given]:
    givens = [_Given(arguments.prompt, False) if arguments.infill is None else _Given(arguments.infill, True)]
    if arguments.prompts is not None:
        givens = []
        for row in read_rows(arguments.prompts, "prompt", say):
            is_template = (row.name_of("prompt", "template") or "").lower() == "template"
            givens.append(_Given(row.text("prompt", "template"), is_template, row))
    for given in givens:
        if given.is_template and arguments.blank not in given.text:
            raise InputError(f"{given.name} has no blank: write {arguments.blank} where text should go")
    return givens


def _report(
    samples: "list[Sample]", templates: "list[Template]", givens: list[_Given], worker: Worker, arguments: Namespace
) -> None:
    from did_megatron.generation import trace

    model, options = worker.model, sampling_of(arguments)
    if any(given.is_template for given in givens) and not worker.weights.recipe.objective.pinned_fraction:
        say("warning: this model's run had no objective.pinned_fraction, so it follows a template only loosely")
    if arguments.out:
        write_records(map(_Given.record, givens, samples), arguments.out)
    for number, (given, template, one) in enumerate(zip(givens, templates, samples, strict=True), 1):
        if arguments.watch:
            trace.play(trace.spans_of(one, template, model.tokenizer))
        if arguments.json and not arguments.out:
            write_records([given.record(one)], None)
        elif not arguments.out:
            print(f"--- sample {number}, {len(one.tokens)} tokens\n{printable(one.text)}", flush=True)
    say(f"network calls per batch: up to {max(one.network_calls for one in samples)}")
    if model.objective.is_autoregressive and options.keys() & {"steps", "grid"}:
        say("warning: this model writes from left to right, so --steps and --grid do not apply; --max-tokens does")
    cap = model.sampler_settings(**options).steps
    if model.objective.writes_one_token_a_step and (cut := sum(cap in one.steps for one in samples)):
        say(f"warning: this model writes one token a step, and {cut:,} of the samples used all {cap:,}: raise --steps")
    elif not model.objective.fixed_length and (cut := sum(one.met_cap for one in samples)):
        limit = "--max-tokens or the model's length" if "max_tokens" in options else "the model's length"
        say(f"warning: {cut:,} of the samples met their cap, {limit}, and may lack tokens")
    if page := arguments.html:
        traces = [trace.spans_of(*pair, model.tokenizer) for pair in zip(samples, templates, strict=True)]
        write_output(page, trace.page_of(traces))
        say(f"wrote {page}")
