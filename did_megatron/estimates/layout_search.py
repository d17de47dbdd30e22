"""Looks for the fastest layout and micro-batch size under which a run fits its GPUs."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from did_megatron.estimates.scaling import Hardware, ScalingModel
from did_megatron.recipes.constraints import divisors, tensor_parallel_sizes
from did_megatron.recipes.schema import Recipe

USABLE_SHARE = 0.85  # of a GPU's memory. The rest is for CUDA, NCCL and the estimate's error
_SMALLEST_PACK = 4096  # below this, a GPU's matrix products slow down
_AS_FAST = 1.03  # the model cannot tell times this close apart


def suggest_layout(recipe: Recipe, model: ScalingModel) -> dict[str, Any] | None:
    """The keys to change for the simplest layout that fits and is about as fast as any, or None if none fits."""
    timed = []
    for keys in [{}, *_candidates(recipe, model.hardware)]:
        variant = recipe.changed(keys)
        if model.memory(variant).reserved <= USABLE_SHARE * model.hardware.gpu_memory * 2**30:
            timed.append((keys, sum(model.step_time(variant))))
    if not timed:
        return None
    best = min(seconds for _, seconds in timed)
    keys = next(keys for keys, seconds in timed if seconds <= _AS_FAST * best)
    return {key: value for key, value in keys.items() if recipe.flat()[key] != value}


def _candidates(recipe: Recipe, hardware: Hardware) -> Iterator[dict[str, Any]]:
    """Yields sets of keys, the simplest first."""
    splits = [
        (tp, pp, zero)
        for tp, pp, zero in product(tensor_parallel_sizes(recipe.model), divisors(recipe.model.layers), (1, 2, 3))
        if tp <= hardware.node_gpus and hardware.gpus % (tp * pp) == 0 and 1 in (pp, zero)
    ]
    splits.sort(key=lambda split: (split[0] * split[1], split[1]))
    budgets = [recipe.train.micro_batch_tokens]
    while budgets[-1] // 2 >= max(_SMALLEST_PACK, recipe.data.seq_len):
        budgets.append(budgets[-1] // 2)
    offloads = (False,) if recipe.kernels.optimizer == "apex" else (False, True)
    for offload, recompute, (tp, pp, zero), budget in product(offloads, (False, True), splits, budgets):
        layout = {"tp": tp, "sequence": tp > 1, "pp": pp, "interleave": 1, "zero": zero, "offload": offload}
        keys = {f"parallel.{key}": value for key, value in layout.items()}
        yield keys | {"train.activation_checkpointing": recompute, "train.micro_batch_tokens": budget}
