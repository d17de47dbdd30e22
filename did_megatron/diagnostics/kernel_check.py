"""Before its first step, a run compares its fast kernels' gradients with eager PyTorch's, under its own layout."""

import contextlib
import itertools
import math
import time
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from did_megatron.core.batch import MicroBatch
from did_megatron.core.model import Transformer
from did_megatron.core.randomness import derive_seed
from did_megatron.diagnostics.parity import TOLERANCES, random_batch
from did_megatron.errors import InputError
from did_megatron.objectives import objective_for
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.pointwise import without_dropout
from did_megatron.optim import WEIGHTS
from did_megatron.tensor_shards import TensorShard
from did_megatron.training.batch_planner import BatchPlanner
from did_megatron.training.run import Run

_LENGTHS = (256, 256, 150, 40, 2)  # of the pack's clean sequences
_FAST = ("n_ratio", "attention", "norm", "products", "compile", "fp8")
_LIMITS = TOLERANCES | {"fp32": 0.01}  # some containers run fp32 products in TF32
_NEGLIGIBLE = 1e-4  # a share of the whole gradient's norm; a tensor with less is measured against that


def check_fast_path(run: Run) -> None:
    """Stops a run whose kernels are wrong, and otherwise leaves it as it was. All ranks must call it."""
    fast = run.engine.networks[0].kernels
    plain = replace(fast, **{key: getattr(Kernels(), key) for key in _FAST})
    # On a CPU the products are the very ones that the tests run, and alone they are not worth a check.
    is_plain = plain == (replace(fast, products=plain.products) if run.world.device.type == "cpu" else fast)
    if not run.recipe.kernels.check or is_plain:
        return
    if fast.compile:
        _compile_at_full_size(run)
    start, limit = time.monotonic(), _limit(run, fast)
    with run.engine.state.restoring_weights(), without_dropout(*run.engine.networks):
        # A gradient of few numbers can nearly cancel by chance, but not on two sets of weights.
        for seed in range(2):
            comparison = _Comparison(run, plain, seed)
            errors = comparison.errors(fast)
            if (worst := max(errors.values())) <= limit:
                break
        else:
            raise InputError(_verdict(errors, limit, comparison.cause(plain, fast), fast))
    run.log.say(
        f"checked in {time.monotonic() - start:.1f} s: these kernels' gradients are within {worst:.0e} of eager "
        f"PyTorch's in all {len(errors)} tensors (limit {limit:.0e})"
    )


def _limit(run: Run, kernels: Kernels) -> float:
    return _LIMITS[run.recipe.train.precision if kernels.fp8 == "off" else "fp8"]


def _compile_at_full_size(run: Run) -> None:
    """Compiles on a real micro-batch, since the compiler tunes its kernels for the first that it meets."""
    progress = run.start.progress
    with run.world.together():
        plan = run.planner.plan(run.inputs.train, progress.step + 1, progress.position)
    packs = plan.batches[: run.recipe.parallel.pp]
    run.engine.step(packs, lambda network, pack: run.objective.forward(network, pack).total, 0, norm_limit=-math.inf)


class _Comparison:
    """One small pack on random weights, where no gate is zero and no gradient has been trained away."""

    def __init__(self, run: Run, plain: Kernels, seed: int) -> None:
        info, longest = run.inputs.train.tokenizer.info, min(run.recipe.data.seq_len, max(_LENGTHS))
        short = run.recipe.changed({"data.seq_len": longest})  # or a masked model would pad to its full length
        self._run, self._objective = run, objective_for(short, info.vocab_size, info.separator)
        self._planner = BatchPlanner(short, self._objective, run.engine.networks[0], run.mesh, run.world.device)
        lengths, rng = np.minimum(_LENGTHS, longest), np.random.default_rng(0)
        self._corrupted = random_batch(short, lengths, info.vocab_size, info.separator, rng)
        _randomize_weights(run, seed)
        self._expected = self._gradients(plain, fuses_attention=False)

    def errors(self, kernels: Kernels, fuses_attention: bool = True) -> dict[str, float]:
        """The error in each whole tensor's gradient, relative to its norm."""
        own = [
            (shard.name, _square(shard.values.sub_(expected.values)), _square(expected.values))
            for shard, expected in zip(self._gradients(kernels, fuses_attention), self._expected, strict=True)
        ]
        differences, squares = defaultdict[str, float](float), defaultdict[str, float](float)
        for name, difference, square in itertools.chain.from_iterable(self._run.world.share(own)):
            differences[name] += difference
            squares[name] += square
        floor = max(_NEGLIGIBLE**2 * sum(squares.values()), 1e-30)
        errors = {name: math.sqrt(differences[name] / max(square, floor)) for name, square in squares.items()}
        return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}

    def cause(self, plain: Kernels, fast: Kernels) -> str:
        """The first of the fast kernels to spoil the gradients, as they are turned on in turn."""
        kernels = plain
        *keys, last = (key for key in _FAST if key != "fp8" or fast.fp8 != "off")
        for key in keys:
            kernels = replace(kernels, **{key: getattr(fast, key)})
            if max(self.errors(kernels, fuses_attention=key != "n_ratio").values()) > _limit(self._run, kernels):
                return key
        return last

    def _gradients(self, kernels: Kernels, fuses_attention: bool) -> list[TensorShard]:
        engine, corrupted = self._run.engine, self._corrupted

        def loss_of(network: Transformer, pack: MicroBatch) -> Tensor:
            return self._objective.forward(network, pack).total / len(corrupted.clean.tokens)

        with contextlib.ExitStack() as stack:
            for network in engine.networks:
                stack.callback(network.use, network.kernels)
                network.use(kernels)
            if not fuses_attention:
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
            pack = self._planner.micro_batch(corrupted, list(range(len(corrupted.t))))
            return engine.gradients([pack] * self._run.recipe.parallel.pp, loss_of)


def _randomize_weights(run: Run, seed: int) -> None:
    placements = {placement.name: placement for stage in run.engine.networks for _, placement in stage.placements}
    for name, row, column, values in run.engine.state.shards(WEIGHTS, with_replicas=True):
        generator = torch.Generator(values.device).manual_seed(derive_seed(seed, name, row, column))
        shape = placements[name].shape
        std = 0.1 if len(shape) == 1 else 1 if name == "embedding.weight" else 0.5 / math.sqrt(shape[1])
        values.normal_(placements[name].role.mean, std, generator=generator)
    run.engine.state.refresh_live_weights()


def _square(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dim=1).double().square().sum())


def _as_setting(kernels: Kernels, key: str) -> str:
    return str(kernels.fp8 != "off" if key == "fp8" else getattr(kernels, key)).lower()


def _verdict(errors: dict[str, float], limit: float, key: str, fast: Kernels) -> str:
    wrong = sorted((name for name in errors if errors[name] > limit), key=errors.__getitem__, reverse=True)
    sizes = ", ".join(f"{name} by {errors[name]:.0%}" for name in wrong[:3] if errors[name] < math.inf)
    used, plain = (_as_setting(kernels, key) for kernels in (fast, Kernels()))
    remedy = f"Set kernels.{key}={plain}, or try" if used != plain else "Try"
    return (
        f"kernels.{key}={used} gives wrong gradients here, so no step was taken. On a small pack, {len(wrong)} of "
        f"{len(errors)} tensors are further than {limit:.0%} from eager PyTorch's: {sizes or 'they are not finite'}. "
        f"{remedy} another version of torch than {torch.__version__}; `did doctor --full` tests each kernel"
    )
