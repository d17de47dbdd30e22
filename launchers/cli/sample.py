"""`did sample`: generates text, or fills the blanks of a template."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.console import printable, say
from did_megatron.data_pipeline.documents import Documents
from did_megatron.data_pipeline.files import replace_text
from did_megatron.data_pipeline.readers import ReadOptions
from did_megatron.data_pipeline.sources import FindOptions, find_sources
from did_megatron.errors import InputError
from did_megatron.launchers.cli.options import add_model, add_sampling, sampling_of


def add_arguments(command: ArgumentParser) -> None:
    add_model(command)
    command.add_argument("-n", type=int, help="how many samples (default: 4, or 1 with --prompts or --watch)")
    add = command.add_mutually_exclusive_group().add_argument
    add("--prompt", default="", metavar="TEXT", help="what every sample starts with")
    add("--prompts", metavar="FILE", help="a prompt on each line, or in the field `prompt` of JSON Lines or a table")
    add("--infill", metavar="TEMPLATE", help="text with blanks to fill, as in 'Once ___ a cat ___'")
    add = command.add_argument
    add("--blank", default="___", metavar="MARK", help="what marks a blank (default: ___)")
    add("--seed", type=int, metavar="S", help="makes the samples repeatable")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--json", action="store_true", help='print {"text", "tokens"} on each line, and a template\'s "fills"')
    add("--watch", action="store_true", help="show each sample growing, step by step")
    add("--html", type=Path, metavar="FILE", help="save that as a page")
    add_sampling(command)


def run(arguments: Namespace) -> None:
    from did_megatron.checkpoints.weights import find_weights
    from did_megatron.generation import trace
    from did_megatron.generation.inference import InferenceModel, resolve_device
    from did_megatron.generation.pretrained import Model
    from did_megatron.generation.sampler import MAX_SAMPLES
    from did_megatron.objectives.decoding import SamplerSettings

    prompts = _read_prompts(arguments.prompts, MAX_SAMPLES) if arguments.prompts is not None else [arguments.prompt]
    count = arguments.n if arguments.n is not None else 1 if arguments.prompts or arguments.watch else 4
    if arguments.infill is not None and arguments.blank not in arguments.infill:
        raise InputError(f"the template has no blank: write {arguments.blank} where text should go")
    if (page := arguments.html) and (page.is_dir() or not page.parent.is_dir()):
        raise InputError(f"--html {page} must be a file in a folder that exists")
    device, weights = (
        resolve_device(arguments.device),
        find_weights(arguments.model, arguments.weights, trust=arguments.trust),
    )
    inference = InferenceModel.of(weights, device, arguments.compile)
    options = sampling_of(arguments) | {"seed": arguments.seed}
    if arguments.infill is None:
        samples = Model(inference).generate(count, prompt=prompts, **options)
    else:
        samples = Model(inference).infill(arguments.infill, count, blank=arguments.blank, **options)
        if not weights.recipe.objective.pinned_fraction:
            say("warning: this model's run had no objective.pinned_fraction, so it follows a template only loosely")

    for number, one in enumerate(samples, 1):
        if arguments.watch:
            trace.play(trace.spans_of(one, inference.tokenizer))
        if arguments.json:
            fills = {} if arguments.infill is None else {"fills": one.fills}
            print(json.dumps({"text": one.text, "tokens": one.tokens, **fills}), flush=True)
        else:
            print(f"--- sample {number}, {len(one.tokens)} tokens\n{printable(one.text)}", flush=True)
    say(f"network calls per batch: up to {max(one.network_calls for one in samples)}")
    if inference.objective.is_autoregressive and options.keys() & {"steps", "grid"}:
        say("warning: this model writes from left to right, so --steps and --grid do not apply; --max-tokens does")
    cap = options.get("steps", SamplerSettings.steps)
    if inference.objective.writes_one_token_a_step and (cut := sum(cap in one.steps for one in samples)):
        say(f"warning: this model writes one token a step, and {cut:,} of the samples used all {cap:,}: raise --steps")
    if page:
        replace_text(page, trace.page_of([trace.spans_of(one, inference.tokenizer) for one in samples]))
        say(f"wrote {page}")


def _read_prompts(file: str, limit: int) -> list[str]:
    unknown_ending = Path(file).suffix == ""
    sources = find_sources([file], FindOptions("text" if unknown_ending else None, "line"), say)
    prompts = []
    for (prompt,) in Documents(sources, ReadOptions(("prompt",), has_flags=False), skips_bad_records=False):
        prompts.append(prompt)
        if len(prompts) > limit:
            raise InputError(f"{file} has more than the limit of {limit:,} prompts")
    if not prompts:
        raise InputError(f"{file} holds no prompt")
    return prompts
