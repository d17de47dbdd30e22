"""Which layouts a model allows. Each refusal names the key at fault and the values that would work."""

import math
import os
from collections.abc import Iterable

from did_megatron.errors import InputError
from did_megatron.ops import FP8_MULTIPLE
from did_megatron.recipes.schema import ModelSettings, ParallelSettings, Recipe

_RANK_GIB = 0.2  # less than torch and Megatron take, once imported


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def tensor_parallel_sizes(model: ModelSettings) -> list[int]:
    return divisors(math.gcd(model.query_groups, model.inner_width))


def check_layout(recipe: Recipe) -> None:
    model = recipe.model
    parallel = recipe.parallel
    if model.learned_positions and recipe.data.seq_len > model.learned_positions:
        positions = f"{model.learned_positions} learned positions"
        raise InputError(f"data.seq_len={recipe.data.seq_len} is more than the model's {positions}")
    heads = f"{model.query_groups} {'key and value ' * (model.query_groups < model.heads)}heads"
    splittable = f"{heads} and the MLP's width of {model.inner_width}"
    _check_divides("parallel.tp", parallel.tp, math.gcd(model.query_groups, model.inner_width), splittable)
    _check_divides("parallel.pp", parallel.pp, model.layers, f"{model.layers} layers")
    layers = model.layers // parallel.pp
    _check_divides("parallel.interleave", parallel.virtual_stages, layers, f"{layers} layers of a pipeline rank")
    if parallel.zero > 1 and parallel.pp > 1:
        raise InputError(f"parallel.zero={parallel.zero} has no pipelines: set parallel.zero=1, or parallel.pp=1")
    if parallel.offload and recipe.kernels.optimizer == "apex":
        raise InputError("parallel.offload updates on the host, where Apex cannot: set kernels.optimizer=torch")
    if recipe.kernels.fp8 and recipe.train.precision != "bf16":
        raise InputError("kernels.fp8=true needs train.precision=bf16")
    if recipe.kernels.fp8 and (uneven := uneven_sides(recipe, FP8_MULTIPLE)):
        raise InputError(f"kernels.fp8=true needs matrices whose sides are multiples of {FP8_MULTIPLE}: {uneven[0]}")


def _check_divides(key: str, size: int, total: int, what: str) -> None:
    if total % size:
        raise InputError(f"{key}={size} must divide the {what}; {key} could be {_listed(divisors(total))}")


def uneven_sides(recipe: Recipe, multiple: int) -> list[str]:
    """Names each side of a rank's attention and MLP matrices that `multiple` does not divide."""
    model = recipe.model
    tp = recipe.parallel.tp
    split = {
        "model.mlp_width": model.inner_width,
        "model.heads x the head size": model.heads * model.head_size,
        "the queries, keys and values together": (model.heads + 2 * model.query_groups) * model.head_size,
    }
    over_ranks = f" over parallel.tp={tp}" if tp > 1 else ""
    sides = {"model.width": model.width} | {name + over_ranks: size // tp for name, size in split.items()}
    return [f"{name} is {size}" for name, size in sides.items() if size % multiple]


def check_ranks(recipe: Recipe, ranks: int, source: str) -> None:
    """Refuses a number of ranks that the layout does not divide. `source` names whatever set that number."""
    tp = recipe.parallel.tp
    pp = recipe.parallel.pp
    if ranks % (tp * pp):
        pairs = (
            f"{tensor} x {pipeline}"
            for tensor in tensor_parallel_sizes(recipe.model)
            for pipeline in divisors(recipe.model.layers)
            if ranks % (tensor * pipeline) == 0
        )
        raise InputError(
            f"parallel.tp={tp} x parallel.pp={pp} needs a multiple of {tp * pp} ranks, and {source} is {ranks}. "
            f"Make it {_listed(tp * pp * count for count in (1, 2, 3))} or more, or make tp x pp {_listed(pairs)}"
        )


def host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_processes(recipe: Recipe) -> None:
    """Refuses more local ranks than could even start in this machine's memory."""
    count = recipe.parallel.processes
    gib = host_bytes() / 2**30
    if recipe.run.check_memory and count * _RANK_GIB > gib:
        raise InputError(f"parallel.processes={count} cannot start in this machine's {gib:,.0f} GiB of memory")


def describe_layout(parallel: ParallelSettings, ranks: int) -> str:
    extras = {
        "sequence parallel": parallel.sequence_parallel,
        f"interleaved {parallel.virtual_stages} times": parallel.virtual_stages > 1,
        "optimizer offloaded": parallel.offload,
    }
    sizes = f"dp {ranks // (parallel.tp * parallel.pp)} x tp {parallel.tp} x pp {parallel.pp}"
    return ", ".join([sizes, f"ZeRO-{parallel.zero}", *(name for name, used in extras.items() if used)])


def _listed(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))
