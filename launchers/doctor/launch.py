"""Starts `did doctor --distributed`: on this machine, as a rank under another launcher, or as a Slurm job."""

import os
from collections.abc import Sequence
from pathlib import Path

from did_megatron.launchers.doctor.recipe import doctor_recipe
from did_megatron.launchers.local import Node, run_local_ranks
from did_megatron.launchers.slurm.cluster import Cluster

FOLDER = Path("runs/doctor")
_RANK_MODULE = "did_megatron.launchers.doctor.distributed"


def check_here(overrides: Sequence[str]) -> int:
    if "WORLD_SIZE" in os.environ:
        from did_megatron.launchers.doctor.distributed import examine_ranks

        return examine_ranks(overrides)
    import torch

    recipe = doctor_recipe([f"parallel.processes={torch.cuda.device_count() or 2}", *overrides])
    return run_local_ranks(recipe.parallel.processes, [_RANK_MODULE, *overrides], Node.only())


def submit_check(cluster: Cluster, overrides: Sequence[str]) -> None:
    from did_megatron.launchers.slurm.batch import BatchScript, Task, require_slurm
    from did_megatron.launchers.slurm.jobs import refuse_if_queued
    from did_megatron.launchers.slurm.submit import fitted_to

    recipe = fitted_to(cluster, doctor_recipe(overrides))
    folder = FOLDER.absolute()
    require_slurm()
    refuse_if_queued(folder)
    task = Task(folder, [_RANK_MODULE, *overrides, f"run.device={recipe.run.device}"])
    brief = cluster.model_copy(update={"time": str(min(cluster.minutes, 60)), "save_seconds": 10})
    (job,) = BatchScript(folder, brief, recipe.parallel.processes, [task], requeues=False).submit()
    print(f"submitted job {job.id}; for its report: did logs --follow {FOLDER}")
