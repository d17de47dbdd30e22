"""The checks before `did submit` and every start. They warn of a doubtful job, and refuse one that cannot fit."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from did_megatron.errors import InputError
from did_megatron.estimates.memory import checkpoint_bytes, peak_memory
from did_megatron.estimates.token_cost import TokenCost
from did_megatron.parallel.load_balancing import count_groups
from did_megatron.recipes.constraints import uneven_sides
from did_megatron.recipes.schema import Recipe
from did_megatron.training.data_use import overfitting
from did_megatron.training.inputs import Inputs
from did_megatron.training.start import Start

GIB = 2**30
_REFUSED_OVER = 1.5  # times the memory that there is, which is well beyond the estimate's error
_USUAL_GPU_GIB = 80
_LARGE_BATCH_GIB = 4
_TENSOR_CORE_MULTIPLE = 8  # so that each row of a bf16 matrix starts at a multiple of 16 bytes
_BYTES_A_TOKEN = 64  # this and the next are what a rank holds on the host while it plans batches
_BYTES_A_SEQUENCE = 300


@dataclass(frozen=True)
class Machines:
    """What is known of the machines that a run will have."""

    ranks: int
    ranks_a_node: int
    has_gpus: bool
    gpu_gib: float | None = None  # None where a size is not known
    host_gib: float | None = None


def preflight_check(start: Start, machines: Machines) -> list[str]:
    """Refuses a run that cannot fit, and returns warnings about one that is doubtful."""
    if start.is_complete:
        return []
    found = [
        *_memory(start.inputs, machines),
        *_layout(start.inputs, machines),
        *overfitting(start.inputs, start.progress),
    ]
    return [f"warning: {text}" for text in found]


def _memory(inputs: Inputs, machines: Machines) -> Iterator[str]:
    recipe = inputs.recipe
    step = inputs.schedule.per_step
    cost = TokenCost.of(inputs.objective, np.array([inputs.train.mean_length]))
    model_gib = peak_memory(recipe, inputs.architecture, cost, step.tokens, machines.ranks).reserved / GIB
    model = f"the model has {inputs.architecture.parameters:,} parameters, and `did plan` looks for a layout that fits"

    validated = recipe.eval.sequences if inputs.valid else 0
    sequences = max(step.sequences, validated)
    dp = machines.ranks // (recipe.parallel.tp * recipe.parallel.pp)
    corrupted = max(step.sequences / count_groups(recipe, inputs.objective, step.tokens, dp), validated)
    batch_gib = (_BYTES_A_SEQUENCE * sequences + _BYTES_A_TOKEN * corrupted * inputs.train.mean_length) / GIB
    key = "train.batch_size" if recipe.train.batch_size else "train.batch_tokens"
    batch = f"{'eval.sequences' if validated > step.sequences else key} makes a batch of {sequences:,.0f} sequences"

    def over(need: float, size: float, where: str, cause: str) -> Iterator[str]:
        text = f"the run needs about {need:,.0f} GiB {where} {size:,.0f}: {cause}"
        if need > _REFUSED_OVER * size and recipe.run.check_memory:
            raise InputError(f"{text}. To try all the same, set run.check_memory=false")
        if need > size:
            yield text

    if machines.gpu_gib:
        yield from over(model_gib, machines.gpu_gib, "a GPU, and each has", model)
    elif not machines.host_gib and model_gib > _USUAL_GPU_GIB:
        yield f"the run needs about {model_gib:,.0f} GiB a rank, more than an {_USUAL_GPU_GIB} GiB GPU has: {model}"
    if machines.host_gib:
        # The copy that checkpoints are written from, and any offloaded state.
        copies = checkpoint_bytes(recipe, inputs.architecture) / machines.ranks / GIB * (1 + recipe.parallel.offload)
        weights_gib = copies + (0 if machines.has_gpus else model_gib)
        need = machines.ranks_a_node * (weights_gib + batch_gib)
        cause = batch if batch_gib > weights_gib else model
        yield from over(need, machines.host_gib, "of this machine's memory, which has", cause)
    if batch_gib > _LARGE_BATCH_GIB:
        yield f"{batch}, for which every rank takes about {batch_gib:,.0f} GiB of the host's memory"


def _layout(inputs: Inputs, machines: Machines) -> Iterator[str]:
    tp = inputs.recipe.parallel.tp
    if machines.has_gpus and machines.ranks_a_node % tp:
        yield f"parallel.tp={tp} does not fit nodes of {machines.ranks_a_node} GPUs, so every layer crosses the network"
    if machines.has_gpus and (uneven := uneven_sides(inputs.recipe, _TENSOR_CORE_MULTIPLE)):
        yield f"{uneven[0]}, and a GPU's fast products need a multiple of {_TENSOR_CORE_MULTIPLE}"
    yield from idle_ranks(inputs.recipe, round(inputs.schedule.per_step.sequences), machines.ranks)


def idle_ranks(recipe: Recipe, sequences: int, ranks: int) -> Iterator[str]:
    if (dp := ranks // (recipe.parallel.tp * recipe.parallel.pp)) > sequences:
        yield (
            f"{dp:,} data-parallel ranks share a batch of {sequences:,} sequences, so {dp - sequences:,} of "
            "them are idle: raise the batch, or use fewer"
        )
