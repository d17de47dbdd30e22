"""`did plan`: a run's size, memory and time, a layout that fits, and what a budget buys."""

import json
import math
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from did_megatron.console import printable, say
from did_megatron.errors import InputError
from did_megatron.launchers.cli.options import PROFILES, add_recipe
from did_megatron.recipes.constraints import check_ranks, describe_layout
from did_megatron.recipes.schema import Recipe

# The flags that describe the hardware and the time on it, each with its largest value.
_LIMITS = dict.fromkeys(("gpus", "gpu_memory", "tflops", "within_node", "between_nodes", "hours"), 10**6) | {"mfu": 1}


def add_arguments(command: ArgumentParser) -> None:
    add_recipe(command)
    add = command.add_argument
    add("--cluster", metavar="PROFILE", help=f"take the GPUs' number and memory from {PROFILES}")
    add("--gpus", type=int, metavar="N", help="in the whole job (default: as `did train` would use)")
    add("--gpu-memory", type=float, metavar="GIB", help="of each (default: 79, an H100's)")
    add("--tflops", type=float, metavar="T", help="a GPU's peak (default: 989, an H100's)")
    add("--mfu", type=float, metavar="M", help="the share of it in use while it computes (default: 0.4)")
    add("--within-node", type=float, metavar="GB/S", help="bus bandwidth (default: 300)")
    add("--between-nodes", type=float, metavar="GB/S", help="bus bandwidth (default: 100)")
    add("--hours", type=float, metavar="H", help="give the run the length that fills this time on those GPUs")
    add("--ladder", type=Path, metavar="DIR", help="from `did study ladder`: predict the bound, and the best size")
    add("--arm", metavar="NAME", help="the ladder's arm, if several have the recipe's objective")
    add("--json", action="store_true", help="print the estimates as JSON")


def run(arguments: Namespace) -> None:
    from did_megatron.estimates.scaling import Hardware
    from did_megatron.launchers.slurm.cluster import take_cluster
    from did_megatron.scaling_laws.budget import advice, arm_for, lasting
    from did_megatron.training.forecast import forecast
    from did_megatron.training.origins import NO_DATA, resolve_recipe

    given = {name: value for name, value in vars(arguments).items() if name in _LIMITS and value is not None}
    for name, value in given.items():
        if not 1e-6 <= value <= _LIMITS[name]:
            raise InputError(f"--{name.replace('_', '-')} {value:g}: it must be above 0 and at most {_LIMITS[name]:,}")
    hours = given.pop("hours", None)
    if arguments.arm and not arguments.ladder:
        raise InputError("--arm goes with --ladder")
    overrides = arguments.overrides
    if arguments.cluster:
        cluster, overrides = take_cluster(arguments.cluster, overrides)
        if not cluster.gpus:
            raise InputError(f"--cluster {arguments.cluster} has no GPUs, and `did plan` models only those")
        given = {"gpus": cluster.nodes * cluster.gpus, "node_gpus": cluster.gpus} | given
        if cluster.gpu_memory:
            given.setdefault("gpu_memory", cluster.gpu_memory)
    elif stray := [override for override in overrides if override.startswith("cluster.")]:
        raise InputError(f"{stray[0]} goes with --cluster")
    recipe = resolve_recipe(arguments.recipe, overrides, {"data.train": NO_DATA}, say, arguments.trust)
    hardware = Hardware(**{"gpus": max(recipe.parallel.processes, recipe.parallel.tp * recipe.parallel.pp)} | given)
    check_ranks(recipe, hardware.gpus, "--gpus" if "gpus" in given else "parallel.processes")
    arm = arm_for(recipe, arguments.ladder.expanduser(), arguments.arm) if arguments.ladder else None
    if arm and arm.facts:
        recipe = recipe.changed({"data.assumed_vocab_size": arm.facts.tokenizer.vocab_size})
    if hours:
        recipe = lasting(recipe, hardware, hours)
    figures = forecast(recipe, hardware) | {"hours": hours}
    if arm:
        added = advice(recipe, hardware, hours, arm)
        figures |= added | {"warnings": figures["warnings"] + added["warnings"]}
    if arguments.json:
        print(json.dumps(figures), flush=True)
    else:
        plan = SimpleNamespace(**hardware._asdict() | figures)
        lines = [*_data_lines(recipe, plan), _report(recipe, plan), *_budget_lines(recipe, figures)]
        print(printable("\n".join(lines)), flush=True)
    for warning in figures["warnings"]:
        say(f"warning: {warning}")


def _data_lines(recipe: Recipe, plan: SimpleNamespace) -> Iterator[str]:
    from did_megatron.training.data_use import SourceUse

    if not plan.data:
        assumed = f"a vocabulary of {recipe.data.assumed_vocab_size:,} and sequences of {recipe.data.seq_len:,} tokens"
        yield f"data        no data.train, so assuming {assumed}"
    for number, use in enumerate(plan.data):
        yield f"{'' if number else 'data':<12}{SourceUse(**use)}"


def _budget_lines(recipe: Recipe, figures: dict[str, Any]) -> Iterator[str]:
    if figures["hours"]:
        length = f"train.tokens={recipe.train.tokens:.0f}"
        yield f"budget      {figures['hours']:g} hours buy {length}, if no time goes to saves, validations or restarts"
    if bound := figures.get("predicted_bound"):
        yield f"bound       {bound:.3f} nats a token, by the ladder"
    if proposal := figures.get("proposal"):
        size = f"{proposal['parameters']:,} weights in the layers and {_rounded(proposal['tokens'])} tokens"
        yield f"best size   {size}, for a bound of {proposal['bound']:.3f}"
        yield f"            {_as_overrides(proposal['keys'])}"


def _as_overrides(keys: dict[str, Any]) -> str:
    return " ".join(f"{key}={json.dumps(value)}" for key, value in keys.items())


def _report(recipe: Recipe, plan: SimpleNamespace) -> str:
    """`plan` has the forecast's figures and the hardware's."""
    from did_megatron.estimates.layout_search import USABLE_SHARE

    verdict = "" if plan.reserved_gib <= USABLE_SHARE * plan.gpu_memory else ": too little to spare"
    suggestion = "no layout fits: use more GPUs" if plan.suggested is None else "this layout"
    if plan.suggested:
        suggestion = _as_overrides(plan.suggested)
        suggestion += f" (about {plan.suggested_reserved_gib:,.1f} GiB, and {plan.suggested_gpu_hours:,.1f} GPU-hours)"
    saves = recipe.checkpoint
    kept = min(saves.keep, math.ceil(plan.steps / saves.every)) + plan.steps // (saves.keep_every or plan.steps + 1)
    disk = plan.checkpoint_gib * (kept + 1)
    parts = ", ".join(f"{name} {1000 * seconds:,.1f}" for name, seconds in plan.step_seconds.items() if seconds >= 5e-5)
    speed = f"{plan.mfu:.0%} of {plan.tflops:g} TFLOP/s"
    on_average = " on average" if recipe.train.batch_ramp else ""
    return f"""\
parameters  {plan.parameters:,}
tokens      {_rounded(plan.tokens)} clean, of which the model reads {_rounded(plan.kept_tokens)}
steps       {plan.steps:,}, of {plan.tokens / plan.steps:,.0f} clean tokens{on_average}
FLOPs       {plan.paper_flops:.3g} by the paper's count, {plan.flops:.3g} with attention and the head
layout      {plan.gpus:,} GPU{"s" * (plan.gpus > 1)}: {describe_layout(recipe.parallel, plan.gpus)}
memory      about {plan.reserved_gib:,.1f} GiB reserved a GPU, of {plan.gpu_memory:g}{verdict}
            {plan.memory_gib:,.1f} GiB in use, {plan.state_gib:,.1f} of it weights, gradients and optimizer
suggested   {suggestion}
checkpoint  {plan.checkpoint_gib:,.2f} GiB; leave {disk:,.1f} GiB for those kept and the one being written
a step      {1000 * sum(plan.step_seconds.values()):,.1f} ms by a model, not measured: {parts}
efficiency  {plan.efficiency:.0%} of that is compute
time        {plan.gpu_hours:,.1f} GPU-hours if they compute at {speed}: {plan.gpu_hours / plan.gpus:,.1f} hours"""


def _rounded(count: int) -> str:
    return f"{count / 1e9:,.1f}B" if count >= 1e9 else f"{count:,}"
