"""What `did plan` reports: a recipe's size, memory and time on some hardware, and a layout that fits."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from did_megatron.errors import InputError
from did_megatron.estimates.compute import TokenCost
from did_megatron.estimates.layout_search import suggest_layout
from did_megatron.estimates.memory import Memory, checkpoint_bytes, peak_memory
from did_megatron.objectives import objective_for
from did_megatron.recipes.constraints import check_ranks
from did_megatron.recipes.schema import Recipe
from did_megatron.training.inputs import Inputs
from did_megatron.training.schedule import Schedule, amount_per_step

NO_DATA = "\0"  # as `data.train`: assume a vocabulary, and sequences of the full length
_GIB = 2**30
_LIMIT = 10**6


@dataclass(frozen=True)
class Hardware:
    """The GPUs that a forecast assumes."""

    gpus: int | None
    gpu_memory: float
    tflops: float
    mfu: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            limit = 1 if name == "mfu" else _LIMIT
            if value is not None and not 1 / _LIMIT <= value <= limit:
                raise InputError(f"--{name.replace('_', '-')} {value:g}: it must be above 0 and at most {limit:,}")


def forecast(recipe: Recipe, hardware: Hardware) -> dict[str, Any]:
    if recipe.data.train == NO_DATA:
        objective = objective_for(recipe, recipe.data.assumed_vocab_size, 0)
        lengths, mean_length = np.array([recipe.data.seq_len]), float(recipe.data.seq_len)
        schedule = Schedule.starting(recipe, amount_per_step(recipe, objective, mean_length, None))
    else:
        inputs = Inputs.open(recipe)
        objective, schedule = inputs.objective, inputs.schedule
        lengths = inputs.train.take(0, 2048).lengths
    parallel, architecture, work = recipe.parallel, objective.architecture, TokenCost.of(objective, lengths)
    gpus = hardware.gpus or max(parallel.processes, parallel.tp * parallel.pp)
    check_ranks(recipe, gpus, "--gpus" if hardware.gpus else "parallel.processes")
    steps, step_tokens = schedule.steps, schedule.per_step.tokens
    tokens = steps * step_tokens

    def memory_of(variant: Recipe) -> Memory:
        return peak_memory(variant, architecture, work, step_tokens, gpus)

    memory, suggestion = memory_of(recipe), suggest_layout(recipe, gpus, hardware.gpu_memory * _GIB, memory_of)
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
