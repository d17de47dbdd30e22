"""`did sample`."""

import json
from argparse import Namespace
from pathlib import Path

from did_megatron.data_pipeline.documents import Documents
from did_megatron.data_pipeline.files import replace_text
from did_megatron.data_pipeline.readers import ReadOptions
from did_megatron.data_pipeline.sources import FindOptions, find_sources
from did_megatron.launchers.options import sampling_of

from did_megatron.checkpoints.weights import find_weights
from did_megatron.console import printable, say
from did_megatron.errors import InputError
from did_megatron.generation import trace
from did_megatron.generation.loaded import Loaded, resolve_device
from did_megatron.generation.pretrained import Model
from did_megatron.generation.sampler import MAX_SAMPLES, SamplerSettings


def sample(arguments: Namespace) -> None:
    prompts = _read_prompts(arguments.prompts) if arguments.prompts is not None else [arguments.prompt]
    count = arguments.n if arguments.n is not None else 1 if arguments.prompts or arguments.watch else 4
    if arguments.infill is not None and arguments.blank not in arguments.infill:
        raise InputError(f"the template has no blank: write {arguments.blank} where text should go")
    if (page := arguments.html) and (page.is_dir() or not page.parent.is_dir()):
        raise InputError(f"--html {page} must be a file in a folder that exists")
    device, weights = resolve_device(arguments.device), find_weights(arguments.model, arguments.weights)
    loaded = Loaded.of(weights, device, arguments.compile)
    options = sampling_of(arguments) | {"seed": arguments.seed}
    if arguments.infill is None:
        samples = Model(loaded).generate(count, prompt=prompts, **options)
    else:
        samples = Model(loaded).infill(arguments.infill, count, blank=arguments.blank, **options)
        if not weights.recipe.objective.pinned_fraction:
            say("warning: this model's run had no objective.pinned_fraction, so it follows a template only loosely")

    for number, one in enumerate(samples, 1):
        if arguments.watch:
            trace.play(trace.spans_of(one, loaded.tokenizer))
        if arguments.json:
            fills = {} if arguments.infill is None else {"fills": one.fills}
            print(json.dumps({"text": one.text, "tokens": one.tokens, **fills}), flush=True)
        else:
            print(f"--- sample {number}, {len(one.tokens)} tokens\n{printable(one.text)}", flush=True)
    say(f"network calls per batch: up to {max(one.network_calls for one in samples)}")
    cap = options.get("steps", SamplerSettings.steps)
    if weights.recipe.objective.name == "ilm" and (cut := sum(cap in one.steps for one in samples)):
        say(f"warning: an ILM inserts one token a step, and {cut:,} of the samples used all {cap:,}: raise --steps")
    if page:
        replace_text(page, trace.page_of([trace.spans_of(one, loaded.tokenizer) for one in samples]))
        say(f"wrote {page}")


def _read_prompts(file: str) -> list[str]:
    unknown_ending = Path(file).suffix == ""
    sources = find_sources([file], FindOptions("text" if unknown_ending else None, "line"), say)
    prompts = []
    for (prompt,) in Documents(sources, ReadOptions(("prompt",), has_flags=False), skips_bad_records=False):
        prompts.append(prompt)
        if len(prompts) > MAX_SAMPLES:
            raise InputError(f"{file} has more than the limit of {MAX_SAMPLES:,} prompts")
    if not prompts:
        raise InputError(f"{file} holds no prompt")
    return prompts
