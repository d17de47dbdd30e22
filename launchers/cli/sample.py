"""`did sample`: generates text, or fills the blanks of a template."""

import secrets
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from did_megatron.console import printable, say
from did_megatron.core.config import SamplerSettings
from did_megatron.data_pipeline.rows import Row, read_rows
from did_megatron.errors import InputError
from did_megatron.generation.templates import BLANK, Template
from did_megatron.launchers.cli.bulk import add_bulk_options, run_workers, write_records
from did_megatron.launchers.cli.options import add_model, add_sampling, sampling_of
from did_megatron.outputs import write_output

if TYPE_CHECKING:
    from did_megatron.evaluation.workers import Worker
    from did_megatron.generation.inference import InferenceModel, Sample


class _Input(NamedTuple):
    """A prompt or a template, and the record that it came from."""

    kind: str
    text: str
    row: Row | None = None

    @property
    def name(self) -> str:
        return f"{self.row.place}: the {self.kind}" if self.row else f"the {self.kind}"

    def template(self, model: "InferenceModel", settings: SamplerSettings, arguments: Namespace) -> Template:
        if self.kind == "prompt":
            template = Template.of_prompt(self.text, model.tokenizer)
        else:
            template = Template.parse(self.text, arguments.blank, model.tokenizer)
        own = self.row.fields.get(self.row.name_of("lengths") or "lengths") if self.row else None
        return model.checked(template, self.name, settings, arguments.lengths if own in (None, "") else own)

    def record(self, sample: "Sample") -> dict[str, Any]:
        results: dict[str, Any] = {"text": sample.text, "tokens": sample.tokens}
        if self.kind == "template":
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
    add("--blank", default=BLANK, metavar="MARK", help=f"what marks a blank (default: {BLANK})")
    add("--lengths", metavar="3,2-8,any", help="the number of tokens in each blank, or after the prompt")
    add("--seed", type=int, default=secrets.randbits(63), metavar="S", help="makes the samples repeatable")
    add("--json", action="store_true", help="print JSON Lines: text, tokens, a template's fills and a record's fields")
    add("--watch", action="store_true", help="show each sample growing, step by step")
    add("--html", type=Path, metavar="FILE", help="save that as a page")
    add_bulk_options(command)
    add_sampling(command)


def run(arguments: Namespace) -> int:
    inputs = [_Input("prompt", arguments.prompt) if arguments.infill is None else _Input("template", arguments.infill)]
    if arguments.prompts is not None:
        inputs = []
        for row in read_rows(arguments.prompts, "prompt", say):
            kind = (row.name_of("prompt", "template") or "prompt").lower()
            inputs.append(_Input(kind, row.text("prompt", "template"), row))
    for one in inputs:
        if one.kind == "template" and arguments.blank not in one.text:
            raise InputError(f"{one.name} has no blank: write {arguments.blank} where text should go")
    return run_workers(arguments, arguments.prompts, arguments.html, lambda worker: _sample(worker, inputs, arguments))


def _sample(worker: "Worker", inputs: list[_Input], arguments: Namespace) -> None:
    from did_megatron.generation import trace
    from did_megatron.generation.inference import check_sample_count

    weights, model, world = worker
    settings = model.sampler_settings(**sampling_of(arguments))
    count = arguments.n if arguments.n is not None else 1 if arguments.prompts or arguments.watch else 4
    check_sample_count(count * len(inputs))
    templates = [template for one in inputs for template in [one.template(model, settings, arguments)] * count]
    seed = world.share(arguments.seed)[0] if world else arguments.seed  # each rank has drawn its own default
    samples = model.fill(templates, settings, seed, worker.map)
    if not worker.is_main:
        return
    if is_json := arguments.json or arguments.out:
        write_records([inputs[index // count].record(sample) for index, sample in enumerate(samples)], arguments.out)
    if arguments.html:
        traces = [trace.spans_of(*pair, model.tokenizer) for pair in zip(samples, templates, strict=True)]
        write_output(arguments.html, trace.page_of(traces))
        say(f"wrote {arguments.html}")
    for index, sample in enumerate(samples):
        if arguments.watch:
            trace.play(trace.spans_of(sample, templates[index], model.tokenizer))
        if not is_json:
            print(f"--- sample {index + 1}, {len(sample.tokens)} tokens\n{printable(sample.text)}", flush=True)
    say(f"network calls per batch: up to {max(sample.network_calls for sample in samples)}")
    has_blanks = any(one.kind == "template" for one in inputs) and not model.objective.in_blocks
    if has_blanks and not weights.recipe.objective.pinned_fraction:
        say("warning: this model's run had no objective.pinned_fraction, so it follows a template only loosely")
    has_learned_lengths = model.network.architecture.spec.told_lengths or not model.objective.can_infill
    if any(template.lengths for template in templates) and not has_learned_lengths:
        say("warning: this model's run had no objective.length_fraction, so it obeys lengths but cannot plan for them")
    if model.objective.is_autoregressive and (arguments.steps or arguments.grid):
        say("warning: this model writes from left to right, so --steps and --grid do not apply; --max-tokens does")
    if model.objective.in_blocks and arguments.grid:
        say("warning: this model writes in blocks, so --grid does not apply; --steps and --confidence do")
    cap = settings.steps
    if model.objective.writes_one_token_a_step and (cut := sum(cap in sample.steps for sample in samples)):
        say(f"warning: this model writes one token a step, and {cut:,} of the samples used all {cap:,}: raise --steps")
    elif not model.objective.fixed_length and (cut := sum(sample.met_cap for sample in samples)):
        limit = "--max-tokens or the model's length" if arguments.max_tokens else "the model's length"
        if model.objective.in_blocks:
            say(f"{cut:,} of the samples were cut before their end. A higher --max-tokens lets them go on")
        else:
            say(f"warning: {cut:,} of the samples met their cap, {limit}, and may lack tokens")
