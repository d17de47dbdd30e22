"""`did submit`: checks each run of a sweep, freezes its recipe and queues it."""

import contextlib
import itertools
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from did_megatron.checkpoints.weights import is_hub_name
from did_megatron.console import printable, say
from did_megatron.data_pipeline.files import replace_text
from did_megatron.data_pipeline.locations import absolute_mix
from did_megatron.errors import InputError
from did_megatron.launchers.slurm.batch import BatchScript, Task, require_slurm
from did_megatron.launchers.slurm.cluster import Cluster
from did_megatron.launchers.slurm.evaluations import EvalJob, evaluation_scripts
from did_megatron.launchers.slurm.jobs import refuse_if_queued
from did_megatron.recipes.constraints import check_ranks
from did_megatron.recipes.keys import as_text, split_override
from did_megatron.recipes.loading import recipe_key
from did_megatron.recipes.places import check_local
from did_megatron.recipes.plugins import keys_of, trust_flag
from did_megatron.recipes.schema import Recipe
from did_megatron.training.inputs import Inputs
from did_megatron.training.origins import read_in_place, resolve_recipe
from did_megatron.training.preflight import Machines, preflight_check
from did_megatron.training.run_folder import FROZEN_RECIPE_FILE, sole_writer
from did_megatron.training.start import Start, expected_start

MAX_SWEEP = 1000  # Slurm's default limit for an array
_PATH_KEYS = ("run.dir", "run.init_from", "run.branch_from", "data.cache_dir")
_MIX_KEYS = ("data.train", "data.valid")


def submit(
    name: str,
    overrides: Sequence[str],
    cluster: Cluster,
    sweeps: Sequence[str],
    evaluation: EvalJob | None,
    dry_run: bool,
    trust: bool,
) -> None:
    points = _sweep_points(sweeps)
    run_dir = read_in_place(name, overrides).values["run.dir"]
    check_local("run.dir", run_dir)  # before it is made absolute
    folder = Path(run_dir).expanduser().absolute()
    own = ([*point, f"run.dir={folder / subfolder}"] if sweeps else [] for subfolder, point in points.items())
    recipes = [fitted_to(cluster, resolve_recipe(name, [*overrides, *keys], trust=trust)) for keys in own]
    starts = []
    for recipe in recipes:
        if (start := expected_start(Inputs.open(recipe))).is_complete:
            say(f"{recipe.run.dir} is already complete; raise train.{start.inputs.schedule.unit} to go on")
        else:
            starts.append(start)
    if runs := [start.inputs for start in starts]:
        review(starts, cluster)
        files = {} if evaluation is None else evaluation_scripts(evaluation, runs, cluster, dry_run)
        queue(folder if sweeps else runs[0].folder, runs, cluster, files, dry_run)


def review(starts: list[Start], cluster: Cluster) -> None:
    """Prints now the notes and warnings that the jobs would print when they start, each only once."""
    lines = []
    for start in starts:
        ranks = start.inputs.recipe.parallel.processes
        machines = Machines(
            cluster.nodes * ranks, ranks, cluster.gpus > 0, cluster.gpu_memory if cluster.gpus else None
        )
        lines += [*start.notes, *preflight_check(start, machines)]
    for line in dict.fromkeys(lines):
        say(line)


def queue(folder: Path, runs: list[Inputs], cluster: Cluster, evaluation_files: dict[Path, str], dry_run: bool) -> None:
    """Queues the runs as one job or one array. Their recipes must be fitted to the cluster."""
    tasks, files = [], dict(evaluation_files)
    for inputs in runs:
        run_dir = Path(inputs.recipe.run.dir)
        tasks.append(
            Task(
                run_dir,
                ["did_megatron.train", str(run_dir / FROZEN_RECIPE_FILE), *trust_flag(inputs.recipe)],
                inputs.steps,
            )
        )
        files[run_dir / FROZEN_RECIPE_FILE] = inputs.recipe.to_yaml()
    ranks, *others = {inputs.recipe.parallel.processes for inputs in runs}
    if others:
        raise InputError("the runs of one array must have the same parallel.processes")
    batch = BatchScript(folder, cluster, ranks, tasks, evaluates=bool(evaluation_files))
    if dry_run:
        print(batch.script(), end="")
        shown = "\n".join(_what_else_runs(batch, runs, evaluation_files))
        print("\n".join(f"# {line}".rstrip() for line in printable(shown).splitlines()))  # so that it is still a script
        return
    require_slurm()
    with contextlib.ExitStack() as locks:
        refuse_if_queued(*(task.folder for task in tasks))
        for task in tasks:
            locks.enter_context(sole_writer(task.folder))
        for path, text in files.items():
            path.parent.mkdir(exist_ok=True)
            replace_text(path, text)
        for task, job in zip(tasks, batch.submit(), strict=True):
            print(printable(f"submitted job {job.id} for {task.folder}"))
    say("`did status`, `did logs --follow` and `did cancel` take the run's folder")


def _what_else_runs(batch: BatchScript, runs: list[Inputs], files: dict[Path, str]) -> Iterator[str]:
    for task, inputs in zip(batch.tasks, runs, strict=True):
        keys = keys_of(inputs.recipe)
        values = {key: value for key, value in inputs.recipe.flat().items() if value != keys[key].default}
        yield f"\n==> Through submitit, each of {batch.cluster.nodes} x {batch.ranks} ranks runs:"
        yield batch.command_of(task)
        yield "==> That recipe will hold the defaults, and:"
        yield from (shlex.quote(f"{key}={as_text(value)}") for key, value in values.items())
    yield from (f"\n==> {path}\n{text}" for path, text in files.items() if path.suffix == ".sh")


def _sweep_points(sweeps: Sequence[str]) -> dict[str, list[str]]:
    """Each run's overrides, by the name of its folder. With no sweep there is one, whose name is empty."""
    axes: dict[str, list[str]] = {}
    for key, values in map(split_override, sweeps):
        if key.startswith("cluster.") or recipe_key(key) in ("run.dir", "parallel.processes"):
            raise InputError(f"{key} cannot be swept: the runs of a sweep share one folder and one size of job")
        if key in axes:
            raise InputError(f"{key} is swept twice")
        axes[key] = [f"{key}={value.strip()}" for value in values.split(",")]
    if (count := math.prod(map(len, axes.values()))) > MAX_SWEEP:
        raise InputError(f"the sweep has {count:,} runs, and the limit is {MAX_SWEEP:,}")
    points = {}
    for point in itertools.product(*axes.values()):
        if (name := ",".join(re.sub(r"[^\w.=+-]", "_", override) for override in point)) in points:
            raise InputError(f"two runs of the sweep would share the folder {name}")
        points[name] = list(point)
    return points


def fitted_to(cluster: Cluster, recipe: Recipe) -> Recipe:
    values, ranks = recipe.flat(), cluster.gpus or recipe.parallel.processes
    if recipe.parallel.processes not in (1, ranks):
        raise InputError(f"parallel.processes={recipe.parallel.processes}, but cluster.gpus={cluster.gpus}: keep one")
    source = f"cluster.nodes x {'cluster.gpus' if cluster.gpus else 'parallel.processes'}"
    check_ranks(recipe, cluster.nodes * ranks, source)
    if recipe.run.device == "cuda" and not cluster.gpus:
        raise InputError("run.device=cuda, but cluster.gpus=0")
    # A node whose GPUs have failed must not train on its CPU.
    device = recipe.run.device if recipe.run.device != "auto" else "cuda" if cluster.gpus else "cpu"
    paths = {key: str(Path(values[key]).expanduser().absolute()) for key in _PATH_KEYS if values[key]}
    if is_hub_name(recipe.run.init_from or ""):
        del paths["run.init_from"]
    paths |= {key: absolute_mix(values[key]) for key in _MIX_KEYS if values[key]}
    return recipe.changed(paths | {"parallel.processes": ranks, "run.device": device})
