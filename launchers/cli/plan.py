"""`did plan`: a run's size, memory and time, and a layout that fits."""

import json
import math
from argparse import ArgumentParser, Namespace
from types import SimpleNamespace

from did_megatron.console import say
from did_megatron.errors import InputError
from did_megatron.launchers.cli.options import PROFILES, add_recipe
from did_megatron.recipes.constraints import check_ranks, describe_layout
from did_megatron.recipes.schema import Recipe

# The flags that describe the hardware, each with its largest value.
_LIMITS = {"gpus": 10**6, "gpu_memory": 10**6, "tflops": 10**6, "mfu": 1, "within_node": 10**6, "between_nodes": 10**6}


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
    add("--json", action="store_true", help="print the estimates as JSON")


def run(arguments: Namespace) -> None:
    from did_megatron.estimates.scaling import Hardware
    from did_megatron.launchers.slurm.cluster import take_cluster
    from did_megatron.training.forecast import forecast
    from did_megatron.training.origins import NO_DATA, resolve_recipe

    given = {name: value for name, value in vars(arguments).items() if name in _LIMITS and value is not None}
    for name, value in given.items():
        if not 1e-6 <= value <= _LIMITS[name]:
            raise InputError(f"--{name.replace('_', '-')} {value:g}: it must be above 0 and at most {_LIMITS[name]:,}")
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
    figures = forecast(recipe, hardware)
    if recipe.data.train == NO_DATA and not arguments.json:
        assumed = f"a vocabulary of {recipe.data.assumed_vocab_size:,} and sequences of {recipe.data.seq_len:,} tokens"
        print(f"data        no data.train, so assuming {assumed}")
    report = json.dumps(figures) if arguments.json else _report(recipe, SimpleNamespace(**hardware._asdict() | figures))
    print(report, flush=True)
    for warning in figures["warnings"]:
        say(f"warning: {warning}")


def _report(recipe: Recipe, plan: SimpleNamespace) -> str:
    """`plan` has the forecast's figures and the hardware's."""
    from did_megatron.estimates.layout_search import USABLE_SHARE

    verdict = "" if plan.reserved_gib <= USABLE_SHARE * plan.gpu_memory else ": too little to spare"
    suggestion = "no layout fits: use more GPUs" if plan.suggested is None else "this layout"
    if plan.suggested:
        suggestion = " ".join(f"{key}={json.dumps(value)}" for key, value in plan.suggested.items())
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
