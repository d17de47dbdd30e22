"""`did plan`: a run's size, memory and time, and a layout that fits."""

import json
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from did_megatron.console import say
from did_megatron.errors import InputError
from did_megatron.launchers.cli.options import PROFILES, add_recipe
from did_megatron.recipes.constraints import describe_layout
from did_megatron.recipes.schema import Recipe

if TYPE_CHECKING:
    from did_megatron.training.forecast import Hardware


def add_arguments(command: ArgumentParser) -> None:
    add_recipe(command)
    add = command.add_argument
    add("--cluster", metavar="PROFILE", help=f"take the GPUs' number and memory from {PROFILES}")
    add("--gpus", type=int, metavar="N", help="in the whole job (default: as `did train` would use)")
    add("--gpu-memory", type=float, metavar="GIB", help="of each (default: 79, an H100's)")
    add("--tflops", type=float, default=989, metavar="T", help="a GPU's peak (default: 989, an H100's)")
    add("--mfu", type=float, default=0.4, metavar="M", help="the share of it in use while it computes (default: 0.4)")
    add("--within-node", type=float, default=300, metavar="GB/S", help="bus bandwidth (default: 300)")
    add("--between-nodes", type=float, default=100, metavar="GB/S", help="bus bandwidth (default: 100)")
    add("--json", action="store_true", help="print the estimates as JSON")


def run(arguments: Namespace) -> None:
    from did_megatron.training.forecast import forecast
    from did_megatron.training.origins import NO_DATA, resolve_recipe

    hardware, overrides = _hardware(arguments)
    recipe = resolve_recipe(arguments.recipe, overrides, {"data.train": NO_DATA}, say, arguments.trust)
    estimates = forecast(recipe, hardware)
    if arguments.json:
        print(json.dumps(estimates))
    else:
        print("\n".join(f"{label:<12}{text}" for label, text in _lines(recipe, hardware, estimates)), flush=True)
    for warning in estimates["warnings"]:
        say(f"warning: {warning}")


def _hardware(arguments: Namespace) -> tuple["Hardware", list[str]]:
    """The hardware, in which a flag beats the profile, and the overrides that are the recipe's."""
    from did_megatron.launchers.slurm.cluster import Cluster, take_cluster
    from did_megatron.training.forecast import Hardware

    cluster, overrides, gpus = Cluster(), arguments.overrides, arguments.gpus
    if arguments.cluster:
        cluster, overrides = take_cluster(arguments.cluster, overrides)
        if not cluster.gpus:
            raise InputError(f"--cluster {arguments.cluster} has no GPUs, and `did plan` models only those")
        gpus = cluster.nodes * cluster.gpus if gpus is None else gpus
    elif stray := [override for override in overrides if override.startswith("cluster.")]:
        raise InputError(f"{stray[0]} goes with --cluster")
    memory = cluster.gpu_memory or 79 if arguments.gpu_memory is None else arguments.gpu_memory
    links = arguments.within_node, arguments.between_nodes, cluster.gpus
    return Hardware(gpus, memory, arguments.tflops, arguments.mfu, *links), overrides


def _lines(recipe: Recipe, hardware: "Hardware", estimates: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from did_megatron.estimates.layout_search import USABLE_SHARE
    from did_megatron.training.origins import NO_DATA

    gpus, steps, hours, suggested = (estimates[key] for key in ("gpus", "steps", "gpu_hours", "suggested"))
    if recipe.data.train == NO_DATA:
        assumed = f"a vocabulary of {recipe.data.assumed_vocab_size:,} and sequences of {recipe.data.seq_len:,} tokens"
        yield "data", f"no data.train, so assuming {assumed}"
    yield "parameters", f"{estimates['parameters']:,}"
    yield (
        "tokens",
        f"{_rounded(estimates['tokens'])} clean, of which the model reads {_rounded(estimates['kept_tokens'])}",
    )
    yield (
        "steps",
        f"{steps:,}, of {estimates['tokens'] / steps:,.0f} clean tokens{' on average' * bool(recipe.train.batch_ramp)}",
    )
    yield "FLOPs", "{paper_flops:.3g} by the paper's count, {flops:.3g} with attention and the head".format(**estimates)
    yield "layout", f"{gpus:,} GPU{'s' * (gpus > 1)}: {describe_layout(recipe.parallel, gpus)}"
    verdict = "" if estimates["reserved_gib"] <= USABLE_SHARE * hardware.gpu_memory else ": too little to spare"
    yield "memory", f"about {estimates['reserved_gib']:,.1f} GiB reserved a GPU, of {hardware.gpu_memory:g}{verdict}"
    yield (
        "",
        "{memory_gib:,.1f} GiB in use, {state_gib:,.1f} of it weights, gradients and optimizer".format(**estimates),
    )
    if suggested is None:
        yield "suggested", "no layout fits: use more GPUs"
    elif suggested:
        keys = " ".join(f"{key}={json.dumps(value)}" for key, value in suggested.items())
        gain = "about {suggested_reserved_gib:,.1f} GiB, and {suggested_gpu_hours:,.1f} GPU-hours".format(**estimates)
        yield "suggested", f"{keys} ({gain})"
    else:
        yield "suggested", "this layout"
    settings = recipe.checkpoint
    kept = min(settings.keep, math.ceil(steps / settings.every)) + steps // (settings.keep_every or steps + 1)
    size = estimates["checkpoint_gib"]
    yield "checkpoint", f"{size:,.2f} GiB; leave {size * (kept + 1):,.1f} GiB for those kept and the one being written"
    parts = estimates["step_seconds"]
    shown = ", ".join(f"{name} {1000 * seconds:,.1f}" for name, seconds in parts.items() if seconds >= 5e-5)
    yield "a step", f"{1000 * sum(parts.values()):,.1f} ms by a model, not measured: {shown}"
    yield "efficiency", f"{estimates['efficiency']:.0%} of that is compute"
    speed = f"{hardware.mfu:.0%} of {hardware.tflops:g} TFLOP/s"
    yield "time", f"{hours:,.1f} GPU-hours if they compute at {speed}: {hours / gpus:,.1f} hours"


def _rounded(count: int) -> str:
    return f"{count / 1e9:,.1f}B" if count >= 1e9 else f"{count:,}"
