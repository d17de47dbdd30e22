"""Checks training runs against a cluster, freezes their recipes and queues them."""

import contextlib
import shlex
from collections.abc import Iterator
from pathlib import Path

from did_megatron.checkpoints.weights import is_hub_name
from did_megatron.console import printable, say
from did_megatron.data_pipeline.files import replace_text
from did_megatron.data_pipeline.locations import absolute_mix, is_url
from did_megatron.errors import InputError
from did_megatron.launchers.slurm.batch import QUEUE_EVALUATIONS, BatchScript, Task, require_slurm
from did_megatron.launchers.slurm.cluster import Cluster
from did_megatron.launchers.slurm.jobs import refuse_if_queued
from did_megatron.launchers.slurm.requeueing import NEWEST_CHECKPOINT
from did_megatron.recipes.constraints import check_ranks
from did_megatron.recipes.keys import as_text
from did_megatron.recipes.plugins import keys_of, trust_flag
from did_megatron.recipes.schema import Recipe
from did_megatron.training.preflight import Machines, preflight_check
from did_megatron.training.run_folder import FROZEN_RECIPE_FILE, sole_writer
from did_megatron.training.start import Start

_PATH_KEYS = ("run.dir", "run.init_from", "run.branch_from", "data.cache_dir", "checkpoint.mirror")


def fitted_to(cluster: Cluster, recipe: Recipe) -> Recipe:
    """The recipe as a job runs it: with the cluster's ranks and device, and with absolute paths."""
    ranks = cluster.gpus or recipe.parallel.processes
    if recipe.parallel.processes not in (1, ranks):
        raise InputError(f"parallel.processes={recipe.parallel.processes}, but cluster.gpus={cluster.gpus}: keep one")
    source = f"cluster.nodes x {'cluster.gpus' if cluster.gpus else 'parallel.processes'}"
    check_ranks(recipe, cluster.nodes * ranks, source)
    if recipe.run.device == "cuda" and not cluster.gpus:
        raise InputError("run.device=cuda, but cluster.gpus=0")
    values = recipe.flat()
    paths = (key for key in _PATH_KEYS if values[key] and not is_url(values[key]))
    changes = {key: str(Path(values[key]).expanduser().absolute()) for key in paths}
    changes |= {key: absolute_mix(values[key]) for key in ("data.train", "data.valid") if values[key]}
    if is_hub_name(recipe.run.init_from or ""):
        del changes["run.init_from"]
    if recipe.run.device == "auto":  # a node whose GPUs have failed must not train on its CPU
        changes["run.device"] = "cuda" if cluster.gpus else "cpu"
    return recipe.changed(changes | {"parallel.processes": ranks})


def submit_runs(
    folder: Path,
    starts: list[Start],
    cluster: Cluster,
    files: dict[Path, str],
    dry_run: bool,
    module: str = "did_megatron.train",
    saved: str = NEWEST_CHECKPOINT,
) -> None:
    """Queues runs as one job or one array. Their recipes must be fitted to the cluster.

    `files` are any other scripts and settings, by path. `module` takes a recipe, and `saved` shows its progress.
    """
    recipes = [start.inputs.recipe for start in starts]
    ranks, *others = {recipe.parallel.processes for recipe in recipes}
    if others:
        raise InputError("the runs of one array must have the same parallel.processes")
    machines = Machines(cluster.nodes * ranks, ranks, cluster.gpus > 0, cluster.gpu_memory if cluster.gpus else None)
    for warning in dict.fromkeys(
        line for start in starts for line in [*start.notes, *preflight_check(start, machines)]
    ):
        say(warning)
    tasks = []
    for inputs in (start.inputs for start in starts):
        command = [module, str(inputs.folder / FROZEN_RECIPE_FILE), *trust_flag(inputs.recipe)]
        tasks.append(Task(inputs.folder, command, inputs.steps))
    evaluates = any(task.folder / QUEUE_EVALUATIONS in files for task in tasks)
    batch = BatchScript(folder, cluster, ranks, tasks, saved=saved, evaluates=evaluates)
    if dry_run:
        print(batch.script(), end="")
        for line in printable("\n".join(_dry_run_notes(batch, recipes, files))).splitlines():
            print(f"# {line}".rstrip())  # as comments, so that the output is still a script
        return
    require_slurm()
    refuse_if_queued(*(task.folder for task in tasks))
    frozen = {Path(recipe.run.dir, FROZEN_RECIPE_FILE): recipe.to_yaml() for recipe in recipes}
    with contextlib.ExitStack() as locks:
        for task in tasks:
            locks.enter_context(sole_writer(task.folder))
        for path, text in (files | frozen).items():
            path.parent.mkdir(exist_ok=True)
            replace_text(path, text)
        for job in batch.submit():
            print(printable(f"submitted job {job.id} for {job.folder}"))
    say("`did status`, `did logs --follow` and `did cancel` take the run's folder")


def _dry_run_notes(batch: BatchScript, recipes: list[Recipe], files: dict[Path, str]) -> Iterator[str]:
    """What the batch script does not show: the ranks' command, the recipes and the other scripts."""
    for task, recipe in zip(batch.tasks, recipes, strict=True):
        yield f"\n==> Through submitit, each of {batch.cluster.nodes} x {batch.ranks} ranks runs:"
        yield f"{batch.python} -m {shlex.join(task.module_and_arguments)}"
        yield "==> That recipe will hold the defaults, and:"
        keys = keys_of(recipe)
        for key, value in recipe.flat().items():
            if value != keys[key].default:
                yield shlex.quote(f"{key}={as_text(value)}")
    yield from (f"\n==> {path}\n{text}" for path, text in files.items() if path.suffix == ".sh")
