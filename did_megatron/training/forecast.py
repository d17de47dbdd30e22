"""What `did plan` reports: a recipe's size, memory and time on some hardware, and a layout that fits."""

from typing import Any

import numpy as np

from did_megatron.checkpoints.progress import Progress
from did_megatron.estimates.layout_search import suggest_layout
from did_megatron.estimates.memory import checkpoint_bytes
from did_megatron.estimates.scaling import Hardware, ScalingModel
from did_megatron.objectives import objective_for
from did_megatron.recipes.schema import Recipe
from did_megatron.training.data_use import data_use, overfitting
from did_megatron.training.inputs import Inputs
from did_megatron.training.origins import NO_DATA
from did_megatron.training.preflight import GIB, idle_ranks
from did_megatron.training.schedule import Schedule, amount_per_step

_EFFICIENT = 0.75  # below this there is a warning
_CAUSES = {
    "waiting": "waiting for each other: raise the batch, or use fewer GPUs or pipeline stages",
    "activations": "exchanging activations: lower parallel.tp or parallel.pp",
    "gradients": "sending gradients: raise the batch, or use parallel.zero=1 and parallel.reduce_precision=bf16",
    "weights": "waiting for weights: raise the batch, or use fewer GPUs",
    "muon": "waiting for Muon: raise the batch",
    "planning": "waiting for the host to plan the next batch",
}


def model_of(recipe: Recipe, hardware: Hardware) -> tuple[ScalingModel, Schedule]:
    """Takes typical lengths from the recipe's data. Without data, every sequence has the full length."""
    if recipe.data.train == NO_DATA:
        objective = objective_for(recipe, recipe.data.assumed_vocab_size, 0)
        schedule = Schedule.starting(recipe, amount_per_step(recipe, objective, recipe.data.seq_len, None))
        lengths = np.array([recipe.data.seq_len])
        return ScalingModel(objective, lengths, np.array([0]), schedule.per_step.tokens, hardware), schedule
    inputs = Inputs.open(recipe)
    examples = inputs.train.take(0, 2048)
    tokens = inputs.schedule.per_step.tokens
    return ScalingModel(inputs.objective, examples.lengths, examples.prompt_lengths, tokens, hardware), inputs.schedule


def forecast(recipe: Recipe, hardware: Hardware) -> dict[str, Any]:
    model, schedule = model_of(recipe, hardware)
    tokens = schedule.total.tokens
    gpu_hours_a_second = hardware.gpus * tokens / model.step_tokens / 3600  # for each second that a step takes
    memory = model.memory(recipe)
    step = model.step_time(recipe)
    efficiency = step.compute / sum(step)
    suggestion = suggest_layout(recipe, model)
    better = None if suggestion is None else recipe.changed(suggestion)
    warnings = list(idle_ranks(recipe, model.sequences, hardware.gpus))
    if hardware.gpus > 1 and efficiency < _EFFICIENT:
        cause = _CAUSES[max(_CAUSES, key=step._asdict().__getitem__)]
        warnings.append(f"by the model the GPUs are idle for {1 - efficiency:.0%} of the time, mostly {cause}")
    uses = []
    if recipe.data.train != NO_DATA:
        inputs = Inputs.open(recipe)
        uses = data_use(inputs, Progress())
        warnings += overfitting(inputs, Progress())
    return {
        "parameters": model.objective.architecture.parameters,
        "steps": schedule.steps,
        "tokens": round(tokens),
        "data": [use._asdict() for use in uses],
        "kept_tokens": round(tokens * model.cost.kept),
        "paper_flops": schedule.total.flops,
        "flops": tokens * model.cost.flops,
        "gpus": hardware.gpus,
        "state_gib": memory.state / GIB,
        "memory_gib": memory.peak / GIB,
        "reserved_gib": memory.reserved / GIB,
        "suggested": suggestion,
        "suggested_memory_gib": better and model.memory(better).peak / GIB,
        "suggested_reserved_gib": better and model.memory(better).reserved / GIB,
        "suggested_gpu_hours": better and gpu_hours_a_second * sum(model.step_time(better)),
        "checkpoint_gib": checkpoint_bytes(recipe, model.objective.architecture) / GIB,
        "gpu_hours": gpu_hours_a_second * sum(step),
        "efficiency": efficiency,
        "step_seconds": step._asdict(),
        "warnings": warnings,
    }
