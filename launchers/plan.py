"""`did plan`: a run's size, memory and time, and a layout that fits."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from did_megatron.console import say
from did_megatron.errors import InputError
from did_megatron.model.architecture import Architecture
from did_megatron.recipes.layouts import check_ranks, describe_layout, divisors, tensor_parallel_sizes
from did_megatron.recipes.schema import Recipe
from did_megatron.training.estimates import Memory, Work, checkpoint_bytes, peak_memory
from did_megatron.training.inputs import Inputs
from did_megatron.training.origins import resolve_recipe
from did_megatron.training.schedule import Schedule, amount_per_step

_NO_DATA = "\0"
_GIB = 2**30
_USABLE_SHARE = 0.85  # the rest is for CUDA, NCCL, fragmentation and the estimate's error
_NODE_GPUS = 8  # tensor parallelism wants NVLink
_SMALLEST_PACK = 4096  # below this, a GPU's matrix products slow down
_LIMIT = 10**6


@dataclass(frozen=True)
class Hardware:
    gpus: int | None
    gpu_memory: float
    tflops: float
    mfu: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            limit = 1 if name == "mfu" else _LIMIT
            if value is not None and not 1 / _LIMIT <= value <= limit:
                raise InputError(f"--{name.replace('_', '-')} {value:g}: it must be above 0 and at most {limit:,}")


def print_plan(name: str, overrides: Sequence[str], hardware: Hardware, as_json: bool) -> None:
    recipe = resolve_recipe(name, overrides, {"data.train": _NO_DATA}, if_missing=say)
    figures = _figures(recipe, hardware)
    if as_json:
        print(json.dumps(figures))
    else:
        print("\n".join(f"{label:<12}{text}" for label, text in _lines(recipe, hardware, figures)))


def _figures(recipe: Recipe, hardware: Hardware) -> dict[str, Any]:
    if recipe.data.train == _NO_DATA:
        architecture = Architecture.of(recipe, recipe.data.assumed_vocab_size)
        lengths, mean_length = np.array([recipe.data.seq_len]), float(recipe.data.seq_len)
        schedule = Schedule.starting(recipe, amount_per_step(recipe, architecture, mean_length, None))
    else:
        inputs = Inputs.open(recipe)
        architecture, schedule = inputs.architecture, inputs.schedule
        lengths = inputs.train.take(0, 2048).lengths
    parallel, work = recipe.parallel, Work.of(recipe, architecture, lengths)
    gpus = hardware.gpus or max(parallel.processes, parallel.tp * parallel.pp)
    check_ranks(recipe, gpus, "--gpus" if hardware.gpus else "parallel.processes")
    steps, step_tokens = schedule.steps, schedule.per_step.tokens
    tokens = steps * step_tokens

    def memory_of(variant: Recipe) -> Memory:
        return peak_memory(variant, architecture, work, step_tokens, gpus)

    memory, suggestion = memory_of(recipe), _suggest(recipe, gpus, hardware.gpu_memory * _GIB, memory_of)
    return {
        "parameters": architecture.parameters,
        "steps": steps,
        "tokens": round(tokens),
        "kept_tokens": round(tokens * work.kept),
        "paper_flops": steps * schedule.per_step.flops,
        "flops": tokens * work.flops,
        "gpus": gpus,
        "state_gib": memory.state / _GIB,
        "memory_gib": memory.peak / _GIB,
        "suggested": suggestion,
        "suggested_memory_gib": None if suggestion is None else memory_of(recipe.changed(suggestion)).peak / _GIB,
        "checkpoint_gib": checkpoint_bytes(recipe, architecture) / _GIB,
        "gpu_hours": tokens * work.flops / (hardware.tflops * 1e12 * hardware.mfu) / 3600,
    }


def _suggest(recipe: Recipe, gpus: int, room: float, memory_of: Callable[[Recipe], Memory]) -> dict[str, Any] | None:
    """The keys to change for the first candidate that fits."""
    own = recipe.flat()
    for keys in _candidates(recipe, gpus):
        if memory_of(recipe.changed(keys)).peak <= _USABLE_SHARE * room:
            return {key: value for key, value in keys.items() if own[key] != value}
    return None


def _candidates(recipe: Recipe, gpus: int) -> Iterator[dict[str, Any]]:
    """From the least traffic and repeated work to the most."""
    splits = [(tp, 1, zero) for zero in (1, 2) for tp in tensor_parallel_sizes(recipe.model) if tp <= _NODE_GPUS]
    splits += [(tp, pp, 1) for pp in divisors(recipe.model.layers)[1:] for tp, _, zero in splits if zero == 1]
    splits += [(tp, 1, 3) for tp, _, zero in splits if zero == 2]
    splits.sort(key=lambda split: split[0] * split[1] + 2 * (split[2] == 3))
    budgets = [recipe.train.micro_batch_tokens]
    while budgets[-1] // 2 >= max(_SMALLEST_PACK, recipe.data.seq_len):
        budgets.append(budgets[-1] // 2)
    for recompute, offload in ((False, False), (True, False), (True, True)):
        for tp, pp, zero in splits:
            if gpus % (tp * pp) or (offload and recipe.kernels.optimizer == "apex"):
                continue
            layout = {"tp": tp, "sequence": tp > 1, "pp": pp, "interleave": 1, "zero": zero, "offload": offload}
            keys = {f"parallel.{key}": value for key, value in layout.items()}
            for budget in budgets:
                yield keys | {"train.activation_checkpointing": recompute, "train.micro_batch_tokens": budget}


def _lines(recipe: Recipe, hardware: Hardware, figures: dict[str, Any]) -> Iterator[tuple[str, str]]:
    gpus, steps, hours, suggested = (figures[key] for key in ("gpus", "steps", "gpu_hours", "suggested"))
    if recipe.data.train == _NO_DATA:
        assumed = f"a vocabulary of {recipe.data.assumed_vocab_size:,} and sequences of {recipe.data.seq_len:,} tokens"
        yield "data", f"no data.train, so assuming {assumed}"
    yield "parameters", f"{figures['parameters']:,}"
    yield "tokens", f"{_rounded(figures['tokens'])} clean, of which the model reads {_rounded(figures['kept_tokens'])}"
    yield "steps", f"{steps:,}, of {figures['tokens'] / steps:,.0f} clean tokens"
    yield "FLOPs", "{paper_flops:.3g} by the paper's count, {flops:.3g} with attention and the head".format(**figures)
    yield "layout", f"{gpus:,} GPU{'s' * (gpus > 1)}: {describe_layout(recipe.parallel, gpus)}"
    verdict = "" if figures["memory_gib"] <= _USABLE_SHARE * hardware.gpu_memory else ": too little to spare"
    memory = "about {memory_gib:,.1f} GiB a GPU ({state_gib:,.1f} of it weights, gradients and optimizer)"
    yield "memory", f"{memory.format(**figures)}, of {hardware.gpu_memory:g}{verdict}"
    if suggested is None:
        yield "suggested", "no layout fits: use more GPUs"
    elif suggested:
        keys = " ".join(f"{key}={json.dumps(value)}" for key, value in suggested.items())
        yield "suggested", f"{keys} (about {figures['suggested_memory_gib']:,.1f} GiB)"
    else:
        yield "suggested", "this layout"
    settings = recipe.checkpoint
    kept = min(settings.keep, math.ceil(steps / settings.every)) + steps // (settings.keep_every or steps + 1)
    size = figures["checkpoint_gib"]
    yield "checkpoint", f"{size:,.2f} GiB; leave {size * (kept + 1):,.1f} GiB for those kept and the one being written"
    speed = f"{hardware.mfu:.0%} of {hardware.tflops:g} TFLOP/s"
    yield "time", f"{hours:,.1f} GPU-hours if they reach {speed}: {hours / gpus:,.1f} hours"
    if gpus > 2 * _NODE_GPUS:
        yield (
            "network",
            f"a step computes for only {3600 * hours / gpus / steps:.2g} s, and then waits for its gradients:",
        )
        yield "", "`did doctor --distributed` times that, and parallel.reduce_precision=bf16 halves it"


def _rounded(count: int) -> str:
    return f"{count / 1e9:,.1f}B" if count >= 1e9 else f"{count:,}"
