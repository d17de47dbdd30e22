"""Before its first step, a run compares its fast kernels' gradients with eager PyTorch's, under its own layout."""

import contextlib
import math
import time
from dataclasses import replace

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from did_megatron.core.randomness import derive_seed
from did_megatron.diagnostics.parity import TOLERANCES, random_batch, relative_errors
from did_megatron.errors import InputError
from did_megatron.objectives import objective_for
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.pointwise import without_dropout
from did_megatron.optim import WEIGHTS
from did_megatron.tensor_shards import TensorShard
from did_megatron.training.batch_planner import BatchPlanner
from did_megatron.training.run import Run

_LENGTHS = (256, 256, 150, 40, 2)  # of the pack's clean sequences
_LIMITS = TOLERANCES | {"fp32": 0.01}  # some containers run fp32 products in TF32


def check_fast_path(run: Run) -> None:
    """Stops a run whose kernels are wrong, and otherwise leaves it as it was. All ranks must call this."""
    fast = run.engine.networks[0].kernels
    plain = Kernels(optimizer=fast.optimizer)
    # On a CPU the products are the very ones that the tests run, so they alone are not worth a check.
    is_plain = plain == (replace(fast, products=plain.products) if run.world.device.type == "cpu" else fast)
    if not run.recipe.kernels.check or is_plain:
        return
    if fast.compile:
        _compile_at_full_size(run)
    start = time.monotonic()
    limit = _limit(run, fast)
    with run.engine.state.restoring_weights(), without_dropout(*run.engine.networks):
        # A gradient of few numbers can nearly cancel by chance, but not on two sets of weights.
        for seed in range(2):
            _randomize_weights(run, seed)
            expected = _gradients(run, plain, fuses_attention=False)
            errors = _errors(run, _gradients(run, fast), expected)
            if max(errors.values()) <= limit:
                break
        else:
            raise InputError(_verdict(errors, limit, _faulty_key(run, plain, fast, expected), fast))
    run.log.say(
        f"checked in {time.monotonic() - start:.1f} s: these kernels' gradients are within {max(errors.values()):.0e} "
        f"of eager PyTorch's in all {len(errors)} tensors (limit {limit:.0e})"
    )


def _limit(run: Run, kernels: Kernels) -> float:
    return _LIMITS[run.recipe.train.precision if kernels.fp8 == "off" else "fp8"]


def _compile_at_full_size(run: Run) -> None:
    """Compiles on a real micro-batch, since the compiler tunes its kernels for the first size that it sees."""
    progress = run.start.progress
    with run.world.together():
        plan = run.planner.plan(run.inputs.train, progress.step + 1, progress.position)
    packs = plan.batches[: run.recipe.parallel.pp]
    run.engine.step(packs, lambda network, pack: run.objective.forward(network, pack).total, 0, norm_limit=-math.inf)


def _randomize_weights(run: Run, seed: int) -> None:
    """Draws weights at which no gate is zero and no gradient has been trained away."""
    placements = {placement.name: placement for stage in run.engine.networks for _, placement in stage.placements}
    for name, row, column, values in run.engine.state.shards(WEIGHTS, with_replicas=True):
        generator = torch.Generator(values.device).manual_seed(derive_seed(seed, name, row, column))
        shape = placements[name].shape
        std = 0.1 if len(shape) == 1 else 1 if name == "embedding.weight" else 0.5 / math.sqrt(shape[1])
        values.normal_(placements[name].role.mean, std, generator=generator)
    run.engine.state.refresh_live_weights()


def _gradients(run: Run, kernels: Kernels, fuses_attention: bool = True) -> list[TensorShard]:
    """This rank's shards of the gradient on one small pack, which is the same at each call."""
    info = run.inputs.train.tokenizer.info
    lengths = np.minimum(_LENGTHS, run.recipe.data.seq_len)
    recipe = run.recipe.changed({"data.seq_len": int(lengths.max())})  # a masked model pads to this length
    objective = objective_for(recipe, info.vocab_size, info.separator)
    noisy = random_batch(recipe, lengths, info.vocab_size, info.separator, seed=0)
    planner = BatchPlanner(recipe, objective, run.engine.networks[0], run.mesh, run.world.device)
    with contextlib.ExitStack() as stack:
        for network in run.engine.networks:
            stack.callback(network.use, network.kernels)
            network.use(kernels)
        if not fuses_attention:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        packs = [planner.micro_batch(noisy, list(range(len(lengths))))] * recipe.parallel.pp
        return run.engine.gradients(packs, lambda network, pack: objective.forward(network, pack).total / lengths.sum())


def _errors(run: Run, actual: list[TensorShard], expected: list[TensorShard]) -> dict[str, float]:
    pairs = zip(actual, expected, strict=True)
    return relative_errors(run.world, ((one.name, one.values, other.values) for one, other in pairs))


def _faulty_key(run: Run, plain: Kernels, fast: Kernels, expected: list[TensorShard]) -> str:
    """Turns the fast kernels on one by one, and returns the key of the first that spoils the gradients."""
    keys = ["n_ratio", "attention", "norm", "products", "compile"] + ["fp8"] * (fast.fp8 != "off")
    kernels = plain
    for key in keys[:-1]:
        kernels = replace(kernels, **{key: getattr(fast, key)})
        errors = _errors(run, _gradients(run, kernels, fuses_attention=key != "n_ratio"), expected)
        if max(errors.values()) > _limit(run, kernels):
            return key
    return keys[-1]


def _verdict(errors: dict[str, float], limit: float, key: str, fast: Kernels) -> str:
    wrong = sorted((name for name in errors if errors[name] > limit), key=errors.__getitem__, reverse=True)
    sizes = ", ".join(f"{name} by {errors[name]:.0%}" for name in wrong[:3] if errors[name] < math.inf)
    used, plain = (str(one.fp8 != "off" if key == "fp8" else getattr(one, key)).lower() for one in (fast, Kernels()))
    remedy = f"Set kernels.{key}={plain}, or try" if used != plain else "Try"
    return (
        f"kernels.{key}={used} gives wrong gradients here, so no step was taken. On a small pack, {len(wrong)} of "
        f"{len(errors)} tensors are further than {limit:.0%} from eager PyTorch's: {sizes or 'they are not finite'}. "
        f"{remedy} another version of torch than {torch.__version__}; `did doctor --full` tests each kernel"
    )
