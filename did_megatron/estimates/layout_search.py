"""Looks for the quickest layout and micro-batch size under which a run fits its GPUs."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from did_megatron.estimates.memory import Memory
from did_megatron.estimates.scaling import ScalingModel
from did_megatron.recipes.constraints import divisors, tensor_parallel_sizes
from did_megatron.recipes.schema import Recipe

USABLE_SHARE = 0.85  # the rest is for CUDA, NCCL and the estimate's error
_SMALLEST_PACK = 4096  # below this, a GPU's matrix products slow down
_AS_GOOD = 1.03  # the model cannot tell times this close apart


def suggest_layout(
    recipe: Recipe, model: ScalingModel, room: float, memory_of: Callable[[Recipe], Memory]
) -> dict[str, Any] | None:
    """The keys to change for the plainest layout that fits and is about as quick as any."""
    variants = ((keys, recipe.changed(keys)) for keys in [{}, *_candidates(recipe, model)])
    timed = [
        (keys, model.step_time(one).total) for keys, one in variants if memory_of(one).reserved <= USABLE_SHARE * room
    ]
    if not timed:
        return None
    own, best = recipe.flat(), min(seconds for _, seconds in timed)
    keys = next(keys for keys, seconds in timed if seconds <= _AS_GOOD * best)
    return {key: value for key, value in keys.items() if own[key] != value}


def _candidates(recipe: Recipe, model: ScalingModel) -> Iterator[dict[str, Any]]:
    """Yields sets of keys, the plainest first."""
    splits = [
        (tp, pp, zero)
        for tp, pp, zero in itertools.product(
            tensor_parallel_sizes(recipe.model), divisors(recipe.model.layers), (1, 2, 3)
        )
        if tp <= model.network.node_gpus and model.gpus % (tp * pp) == 0 and 1 in (pp, zero)
    ]
    splits.sort(key=lambda split: (split[0] * split[1], split[1]))
    budgets = [recipe.train.micro_batch_tokens]
    while budgets[-1] // 2 >= max(_SMALLEST_PACK, recipe.data.seq_len):
        budgets.append(budgets[-1] // 2)
    offloads = (False,) if recipe.kernels.optimizer == "apex" else (False, True)
    for offload, recompute, (tp, pp, zero), budget in itertools.product(offloads, (False, True), splits, budgets):
        layout = {"tp": tp, "sequence": tp > 1, "pp": pp, "interleave": 1, "zero": zero, "offload": offload}
        keys = {f"parallel.{key}": value for key, value in layout.items()}
        yield keys | {"train.activation_checkpointing": recompute, "train.micro_batch_tokens": budget}
