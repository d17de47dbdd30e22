"""Starts `did doctor --distributed`: on this machine, as a rank under another launcher, or as a Slurm job."""

import os
from collections.abc import Sequence
from pathlib import Path

from did_megatron.launchers.local import Node, run_local_ranks
from did_megatron.launchers.slurm.cluster import Cluster

from did_megatron.errors import InputError
from did_megatron.recipes.loading import load_recipe
from did_megatron.recipes.schema import Recipe

FOLDER = Path("runs/doctor")
_RANK_MODULE = "did_megatron.launchers.distributed_doctor"
# A large epsilon, or Adam would blow rounding errors in tiny gradients up to whole steps.
_SMALL_RUN = [
    *("run.dir=.", "data.train=none", "data.seq_len=48", "train.micro_batch_tokens=64"),
    *("model.width=128", "model.heads=2", "model.style=llama", "model.mlp_width=192"),
    *("optimizer.lr=1e-3", "optimizer.eps=1e-3", "optimizer.weight_decay=0"),
]


def checkup_recipe(overrides: Sequence[str], ranks: int) -> Recipe:
    for override in overrides:
        if not override.startswith(("kernels.", "parallel.processes=", "run.device=", "run.dir=")):
            raise InputError(
                f"{override}: the check takes kernels.*, parallel.processes, run.device, run.dir and, "
                "with --cluster, cluster.*"
            )
    return load_recipe("tiny", [*_SMALL_RUN, f"train.batch_size={8 * ranks + 1}", *overrides])


def check_here(overrides: Sequence[str]) -> int:
    if "WORLD_SIZE" in os.environ:
        from did_megatron.launchers.distributed_doctor import examine_ranks

        return examine_ranks(overrides)
    import torch

    recipe = checkup_recipe([f"parallel.processes={torch.cuda.device_count() or 2}", *overrides], 1)
    return run_local_ranks(recipe.parallel.processes, [_RANK_MODULE, *overrides], Node.only())


def submit_check(cluster: Cluster, overrides: Sequence[str]) -> None:
    from did_megatron.launchers.slurm.batch import Batch, Task, require_slurm
    from did_megatron.launchers.slurm.jobs import refuse_if_queued
    from did_megatron.launchers.slurm.submit import fitted_to

    recipe, folder = fitted_to(cluster, checkup_recipe(overrides, 1)), FOLDER.absolute()
    require_slurm()
    refuse_if_queued(folder)
    task = Task(folder, [_RANK_MODULE, *overrides, f"run.device={recipe.run.device}"])
    brief = cluster.model_copy(update={"time": str(min(cluster.minutes, 60)), "save_seconds": 10})
    (job,) = Batch(folder, brief, recipe.parallel.processes, [task], requeues=False).submit()
    print(f"submitted job {job.id}; for its report: did logs --follow {FOLDER}")
