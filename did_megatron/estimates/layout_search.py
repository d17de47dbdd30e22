"""Looks for the cheapest layout and micro-batch size under which a run fits its GPUs."""

from collections.abc import Callable, Iterator
from typing import Any

from did_megatron.estimates.memory import Memory
from did_megatron.recipes.constraints import divisors, tensor_parallel_sizes
from did_megatron.recipes.schema import Recipe

USABLE_SHARE = 0.85  # the rest is for CUDA, NCCL, fragmentation and the estimate's error
NODE_GPUS = 8  # tensor parallelism wants NVLink
_SMALLEST_PACK = 4096  # below this, a GPU's matrix products slow down


def suggest_layout(
    recipe: Recipe, gpus: int, room: float, memory_of: Callable[[Recipe], Memory]
) -> dict[str, Any] | None:
    """The keys to change for the first candidate that fits."""
    own = recipe.flat()
    for keys in _candidates(recipe, gpus):
        if memory_of(recipe.changed(keys)).peak <= USABLE_SHARE * room:
            return {key: value for key, value in keys.items() if own[key] != value}
    return None


def _candidates(recipe: Recipe, gpus: int) -> Iterator[dict[str, Any]]:
    """Yields sets of keys, from the least traffic and repeated work to the most."""
    splits = [(tp, 1, zero) for zero in (1, 2) for tp in tensor_parallel_sizes(recipe.model) if tp <= NODE_GPUS]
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
