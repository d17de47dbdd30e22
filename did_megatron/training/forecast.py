"""What `did plan` reports: a recipe's size, memory and time on some hardware, and a layout that fits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from did_megatron.errors import InputError
from did_megatron.estimates.layout_search import suggest_layout
from did_megatron.estimates.memory import Memory, checkpoint_bytes, peak_memory
from did_megatron.estimates.network import Network
from did_megatron.estimates.scaling import ScalingModel, StepTime
from did_megatron.objectives import objective_for
from did_megatron.recipes.constraints import check_ranks
from did_megatron.recipes.schema import Recipe
from did_megatron.training.inputs import Inputs
from did_megatron.training.origins import NO_DATA
from did_megatron.training.preflight import idle_ranks
from did_megatron.training.schedule import Schedule, amount_per_step

_GIB = 2**30
_LIMIT = 10**6
_EFFICIENT = 0.75
_CAUSES = {
    "waiting": "waiting for each other: raise the batch, or use fewer GPUs or pipeline stages",
    "activations": "exchanging activations: lower parallel.tp or parallel.pp",
    "gradients": "sending gradients: raise the batch, or use parallel.zero=1 and parallel.reduce_precision=bf16",
    "weights": "waiting for weights: raise the batch, or use fewer GPUs",
    "muon": "waiting for Muon: raise the batch",
    "planning": "waiting for the host to plan the next batch",
}


@dataclass(frozen=True)
class Hardware:
    """The GPUs that a forecast assumes."""

    gpus: int | None
    gpu_memory: float
    tflops: float
    mfu: float
    within_node: float  # GB/s
    between_nodes: float
    node_gpus: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            limit = 1 if name == "mfu" else _LIMIT
            if value is not None and not 1 / _LIMIT <= value <= limit:
                raise InputError(f"--{name.replace('_', '-')} {value:g}: it must be above 0 and at most {limit:,}")


def model_of(recipe: Recipe, hardware: Hardware) -> tuple[ScalingModel, Schedule]:
    if recipe.data.train == NO_DATA:
        objective = objective_for(recipe, recipe.data.assumed_vocab_size, 0)
        lengths, prompts = np.array([recipe.data.seq_len]), np.array([0])
        schedule = Schedule.starting(recipe, amount_per_step(recipe, objective, recipe.data.seq_len, None))
    else:
        inputs = Inputs.open(recipe)
        objective, schedule, examples = inputs.objective, inputs.schedule, inputs.train.take(0, 2048)
        lengths, prompts = examples.lengths, examples.prompt_lengths
    gpus = hardware.gpus or max(recipe.parallel.processes, recipe.parallel.tp * recipe.parallel.pp)
    check_ranks(recipe, gpus, "--gpus" if hardware.gpus else "parallel.processes")
    network = Network(1e9 * hardware.within_node, 1e9 * hardware.between_nodes, node_gpus=hardware.node_gpus)
    speed = 1e12 * hardware.tflops * hardware.mfu
    return ScalingModel(objective, lengths, prompts, schedule.per_step.tokens, gpus, speed, network), schedule


def forecast(recipe: Recipe, hardware: Hardware) -> dict[str, Any]:
    model, schedule = model_of(recipe, hardware)
    architecture, work, total = model.objective.architecture, model.work, schedule.total

    def memory_of(variant: Recipe) -> Memory:
        return peak_memory(variant, architecture, work, model.step_tokens, model.gpus)

    def gpu_hours(variant: Recipe) -> float:
        return model.gpus * model.step_time(variant).total * total.tokens / model.step_tokens / 3600

    memory, step = memory_of(recipe), model.step_time(recipe)
    suggestion = suggest_layout(recipe, model, hardware.gpu_memory * _GIB, memory_of)
    better = None if suggestion is None else recipe.changed(suggestion)
    return {
        "parameters": architecture.parameters,
        "steps": schedule.steps,
        "tokens": round(total.tokens),
        "kept_tokens": round(total.tokens * work.kept),
        "paper_flops": total.flops,
        "flops": total.tokens * work.flops,
        "gpus": model.gpus,
        "state_gib": memory.state / _GIB,
        "memory_gib": memory.peak / _GIB,
        "reserved_gib": memory.reserved / _GIB,
        "suggested": suggestion,
        "suggested_memory_gib": better and memory_of(better).peak / _GIB,
        "suggested_reserved_gib": better and memory_of(better).reserved / _GIB,
        "suggested_gpu_hours": better and gpu_hours(better),
        "checkpoint_gib": checkpoint_bytes(recipe, architecture) / _GIB,
        "gpu_hours": gpu_hours(recipe),
        "efficiency": step.efficiency,
        "step_seconds": step._asdict(),
        "warnings": [*idle_ranks(recipe, model.sequences, model.gpus), *_idle_time(step, model.gpus)],
    }


def _idle_time(step: StepTime, gpus: int) -> Iterator[str]:
    if gpus > 1 and step.efficiency < _EFFICIENT:
        cause = max(_CAUSES, key=step._asdict().__getitem__)
        yield f"by the model the GPUs are idle for {1 - step.efficiency:.0%} of the time, mostly {_CAUSES[cause]}"
