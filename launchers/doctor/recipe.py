"""The small run on which the doctor's checks are made."""

from collections.abc import Sequence

from did_megatron.errors import InputError
from did_megatron.recipes.loading import load_recipe
from did_megatron.recipes.schema import Recipe

# Adam's epsilon is large, since a small one would turn rounding errors in tiny gradients into whole steps.
_SMALL_RUN = (
    "run.dir=. data.train=none data.seq_len=48 train.micro_batch_tokens=64 "
    "model.style=llama model.width=128 model.heads=4 model.kv_heads=2 model.head_dim=64 model.mlp_width=192 "
    "optimizer.lr=1e-3 optimizer.eps=1e-3 optimizer.weight_decay=0"
)


def doctor_recipe(overrides: Sequence[str], ranks: int = 1) -> Recipe:
    for override in overrides:
        if not override.startswith(("kernels.", "parallel.processes=", "run.device=", "run.dir=")):
            raise InputError(
                f"{override}: the check takes kernels.*, parallel.processes, run.device, run.dir and, "
                "with --cluster, cluster.*"
            )
        if override.startswith("kernels.fp8="):
            raise InputError(f"{override}: leave it out. `did doctor --full` tests FP8 wherever it can run")
    return load_recipe("tiny", [*_SMALL_RUN.split(), f"train.batch_size={8 * ranks + 1}", *overrides])
