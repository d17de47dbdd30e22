"""`did doctor`: checks this machine or a cluster."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from did_megatron.errors import InputError
from did_megatron.launchers.cli.options import PROFILES, add_overrides
from did_megatron.launchers.doctor.recipe import doctor_recipe
from did_megatron.launchers.local import Node, run_local_ranks

_RANK = ["did_megatron.launchers.cli", "doctor", "--distributed"]


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("--full", action="store_true", help="test kernels, ranks, training and speed, in minutes")
    command.add_argument("--out", type=Path, metavar="DIR", help="with --full: a new or empty folder for the report")
    command.add_argument("--distributed", action="store_true", help="check bandwidth, kernels and layouts on all GPUs")
    command.add_argument("--cluster", metavar="PROFILE", help=f"submit that check to Slurm: {PROFILES}")
    add_overrides(command, "kernels.norm=apex")


def run(arguments: Namespace) -> int:
    if arguments.full != (arguments.out is not None):
        raise InputError("--full and --out DIR go together")
    if arguments.full:
        if arguments.distributed or arguments.cluster:
            raise InputError("--full tests this machine alone, so it takes neither --distributed nor --cluster")
        from did_megatron.launchers.doctor.acceptance import accept

        return accept(arguments.out, arguments.overrides)
    if not arguments.distributed:
        if arguments.cluster or arguments.overrides:
            raise InputError("--cluster goes with --distributed, and key=value with that or --full")
        from did_megatron.launchers.doctor.environment import examine

        return examine()
    if arguments.cluster:
        return _submit(arguments.cluster, arguments.overrides)
    if "WORLD_SIZE" in os.environ:
        from did_megatron.launchers.doctor.distributed import examine_ranks

        return examine_ranks(arguments.overrides)
    import torch

    recipe = doctor_recipe([f"parallel.processes={torch.cuda.device_count() or 2}", *arguments.overrides])
    return run_local_ranks(recipe.parallel.processes, [*_RANK, *arguments.overrides], Node.only())


def _submit(profile: str, overrides: list[str]) -> int:
    from did_megatron.launchers.slurm.batch import BatchScript, Task, require_slurm
    from did_megatron.launchers.slurm.cluster import take_cluster
    from did_megatron.launchers.slurm.jobs import refuse_if_queued
    from did_megatron.launchers.slurm.submit import fitted_to

    cluster, overrides = take_cluster(profile, overrides)
    recipe = fitted_to(cluster, doctor_recipe(overrides))
    folder = Path("runs/doctor").absolute()
    require_slurm()
    refuse_if_queued(folder)
    task = Task(folder, [*_RANK, *overrides, f"run.device={recipe.run.device}"])
    brief = cluster.model_copy(update={"time": str(min(cluster.minutes, 60)), "save_seconds": 10})
    (job,) = BatchScript(folder, brief, recipe.parallel.processes, [task], requeues=False).submit()
    print(f"submitted job {job.id}; for its report: did logs --follow runs/doctor")
    return 0
