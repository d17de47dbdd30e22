"""`did plan`: a run's size, memory and time, and a layout that fits."""

import json
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from did_megatron.console import say
from did_megatron.launchers.cli.options import add_recipe
from did_megatron.recipes.constraints import describe_layout
from did_megatron.recipes.schema import Recipe

if TYPE_CHECKING:
    from did_megatron.training.forecast import Hardware


def add_arguments(command: ArgumentParser) -> None:
    add_recipe(command)
    command.add_argument("--gpus", type=int, metavar="N", help="in the whole job (default: as `did train` would use)")
    command.add_argument("--gpu-memory", type=float, default=79, metavar="GIB", help="of each (default: 79, an H100's)")
    command.add_argument(
        "--tflops", type=float, default=989, metavar="T", help="a GPU's peak (default: 989, an H100's)"
    )
    command.add_argument("--mfu", type=float, default=0.4, metavar="M", help="the share of it in use (default: 0.4)")
    command.add_argument("--json", action="store_true", help="print the estimates as JSON")


def run(arguments: Namespace) -> None:
    from did_megatron.training.forecast import NO_DATA, Hardware, forecast
    from did_megatron.training.origins import resolve_recipe

    hardware = Hardware(arguments.gpus, arguments.gpu_memory, arguments.tflops, arguments.mfu)
    recipe = resolve_recipe(arguments.recipe, arguments.overrides, {"data.train": NO_DATA}, say, arguments.trust)
    estimates = forecast(recipe, hardware)
    if arguments.json:
        print(json.dumps(estimates))
    else:
        print("\n".join(f"{label:<12}{text}" for label, text in _lines(recipe, hardware, estimates)))


def _lines(recipe: Recipe, hardware: "Hardware", estimates: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from did_megatron.estimates.layout_search import NODE_GPUS, USABLE_SHARE
    from did_megatron.training.forecast import NO_DATA

    gpus, steps, hours, suggested = (estimates[key] for key in ("gpus", "steps", "gpu_hours", "suggested"))
    if recipe.data.train == NO_DATA:
        assumed = f"a vocabulary of {recipe.data.assumed_vocab_size:,} and sequences of {recipe.data.seq_len:,} tokens"
        yield "data", f"no data.train, so assuming {assumed}"
    yield "parameters", f"{estimates['parameters']:,}"
    yield (
        "tokens",
        f"{_rounded(estimates['tokens'])} clean, of which the model reads {_rounded(estimates['kept_tokens'])}",
    )
    yield "steps", f"{steps:,}, of {estimates['tokens'] / steps:,.0f} clean tokens"
    yield "FLOPs", "{paper_flops:.3g} by the paper's count, {flops:.3g} with attention and the head".format(**estimates)
    yield "layout", f"{gpus:,} GPU{'s' * (gpus > 1)}: {describe_layout(recipe.parallel, gpus)}"
    verdict = "" if estimates["memory_gib"] <= USABLE_SHARE * hardware.gpu_memory else ": too little to spare"
    memory = "about {memory_gib:,.1f} GiB a GPU ({state_gib:,.1f} of it weights, gradients and optimizer)"
    yield "memory", f"{memory.format(**estimates)}, of {hardware.gpu_memory:g}{verdict}"
    if suggested is None:
        yield "suggested", "no layout fits: use more GPUs"
    elif suggested:
        keys = " ".join(f"{key}={json.dumps(value)}" for key, value in suggested.items())
        yield "suggested", f"{keys} (about {estimates['suggested_memory_gib']:,.1f} GiB)"
    else:
        yield "suggested", "this layout"
    settings = recipe.checkpoint
    kept = min(settings.keep, math.ceil(steps / settings.every)) + steps // (settings.keep_every or steps + 1)
    size = estimates["checkpoint_gib"]
    yield "checkpoint", f"{size:,.2f} GiB; leave {size * (kept + 1):,.1f} GiB for those kept and the one being written"
    speed = f"{hardware.mfu:.0%} of {hardware.tflops:g} TFLOP/s"
    yield "time", f"{hours:,.1f} GPU-hours if they reach {speed}: {hours / gpus:,.1f} hours"
    if gpus > 2 * NODE_GPUS:
        yield (
            "network",
            f"a step computes for only {3600 * hours / gpus / steps:.2g} s, and then waits for its gradients:",
        )
        yield "", "`did doctor --distributed` times that, and parallel.reduce_precision=bf16 halves it"


def _rounded(count: int) -> str:
    return f"{count / 1e9:,.1f}B" if count >= 1e9 else f"{count:,}"
