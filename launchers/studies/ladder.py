"""A ladder: a long run for each size, and shorter ones that decay from its checkpoints."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from did_megatron.checkpoints.mirror.store import name_of
from did_megatron.checkpoints.store import folder_for
from did_megatron.console import say
from did_megatron.errors import InputError
from did_megatron.launchers.slurm.cluster import Cluster
from did_megatron.launchers.slurm.jobs import refuse_if_queued
from did_megatron.launchers.slurm.submit import submit_runs
from did_megatron.launchers.studies.members import refuse_changes
from did_megatron.launchers.studies.pool import RECIPE_FILE, RunWork, run_here
from did_megatron.launchers.studies.reading import Study, StudySettings, run_name
from did_megatron.launchers.studies.rung import MODULE, NEWEST_CHECKPOINT, PLAN_FILE, RungPlan
from did_megatron.recipes.constraints import check_layout
from did_megatron.recipes.plugins import trust_flag
from did_megatron.recipes.schema import ORIGIN_KEYS, Recipe
from did_megatron.scaling_laws.ladder import PAGE_FILE, LadderPlan, Planned, point_of
from did_megatron.scaling_laws.report import print_report, write_report
from did_megatron.scaling_laws.shapes import layer_weights, resized
from did_megatron.training.inputs import Inputs
from did_megatron.training.start import Start, expected_start

_OTHER_LENGTHS: dict[str, float | None] = dict.fromkeys(("train.tokens", "train.epochs", "train.flops"))


class Rung(NamedTuple):
    """The runs of one size and seed: the longest, which is the trunk, and its branches."""

    arm: str
    trunk: Start
    branches: list[Inputs]
    is_check: bool = False

    @property
    def folder(self) -> Path:
        return self.trunk.inputs.folder

    @property
    def runs(self) -> Iterator[Planned]:
        for inputs in (*self.branches, self.trunk.inputs):
            yield Planned(
                arm=self.arm,
                name=inputs.folder.name,
                steps=inputs.steps,
                parameters=layer_weights(inputs.architecture),
                flops=inputs.schedule.total.flops,
                is_check=self.is_check,
            )


def run_ladder(study: Study, cluster: Cluster | None, jobs: int, dry_run: bool) -> int:
    rungs = [rung for name, entry in study.entries.items() for rung in _rungs_of(name, entry.recipe, study.settings)]
    rungs.sort(key=lambda rung: rung.is_check)  # the fit is ready before the runs that test it
    folder = rungs[0].folder.parent
    plan = LadderPlan(runs=[run for rung in rungs for run in rung.runs], budgets=study.settings.predict)
    pending = []
    for rung in rungs:
        left = sum(not point_of(folder, run) for run in rung.runs)
        steps = ", ".join(f"{run.steps:,}" for run in rung.runs)
        say(f"{rung.folder}: {steps} steps, {f'{left} to train' if left else 'done'}")
        if left:
            pending.append(rung)
    if not dry_run:
        refuse_if_queued(*(rung.folder for rung in pending))
    if cluster and pending:
        files = {path: text for rung in pending for path, text in _files(rung, plan).items()}
        submit_runs(folder, [rung.trunk for rung in pending], cluster, files, dry_run, MODULE, NEWEST_CHECKPOINT)
        if not dry_run:
            say(f"each size joins {folder / PAGE_FILE} when it ends; the same command then prints the fit")
    elif not dry_run:
        if pending and (status := run_here([_work_for(rung, plan) for rung in pending], jobs)):
            return status
        print_report(write_report(folder, plan), folder)
    return 0


def _rungs_of(arm: str, recipe: Recipe, settings: StudySettings) -> Iterator[Rung]:
    if not recipe.data.valid:
        raise InputError("a ladder fits the bound on held-out text: set data.valid")
    if recipe.optimizer.schedule != "wsd":
        raise InputError("a ladder's shorter runs decay from the longest one's checkpoints: set optimizer.schedule=wsd")
    for key in filter(recipe.flat().get, ORIGIN_KEYS):
        raise InputError(f"a ladder trains each size from scratch, so it takes no {key}")
    for seed in range(recipe.run.seed, recipe.run.seed + settings.seeds):
        seeded = recipe.changed({"run.seed": seed})
        rungs = [
            _rung(arm, run_name(f"{arm}-{size}", seed), _sized(seeded, "study.sizes", size), settings.budgets)
            for size in settings.sizes
        ]
        yield from rungs
        if size := settings.check:
            largest = max((rung.trunk.inputs for rung in rungs), key=lambda inputs: inputs.schedule.total.flops)
            flops = settings.check_factor * largest.schedule.total.flops
            keys = _OTHER_LENGTHS | {"train.steps": None, "train.flops": flops}
            keys |= _warm_up_of(largest.recipe.optimizer.warmup_steps)
            check = _sized(seeded, "study.check", size).in_subfolder(run_name(f"{arm}-check-{size}", seed))
            yield Rung(arm, _checked_start(check.changed(keys)), [], is_check=True)


def _sized(recipe: Recipe, key: str, size: str) -> Recipe:
    width, layers = map(int, size.split("x"))
    try:
        recipe = resized(recipe, width, layers)
        check_layout(recipe)
    except InputError as error:
        raise InputError(f"{key} has {size}: {error}") from None
    return recipe


def _warm_up_of(steps: int | None) -> dict[str, float | None]:
    return {"optimizer.warmup_steps": steps, "optimizer.warmup_fraction": None}


def _rung(arm: str, name: str, recipe: Recipe, budgets: int) -> Rung:
    """Each branch leaves the trunk just before its own decay, so it is the run that its length would have been."""
    optimizer = recipe.optimizer
    factors = [2**power for power in range(budgets)]
    shortest = round(Inputs.open(recipe).steps / factors[-1])
    fork = math.floor(round(shortest * (1 - optimizer.decay_fraction), 6))
    warm_up = optimizer.warmup_steps or round((optimizer.warmup_fraction or 0) * shortest)
    if fork < max(1, warm_up):
        raise InputError(
            f"the shortest run of {name} has {shortest:,} steps, too few for its warm-up of {warm_up:,} and "
            "its decay: lengthen the run, or lower study.budgets or optimizer.warmup_steps"
        )
    recipe = recipe.changed(_OTHER_LENGTHS | _warm_up_of(warm_up))
    length = {"train.steps": shortest * factors[-1], "checkpoint.keep_every": fork}
    trunk = _checked_start(recipe.in_subfolder(name).changed(length))
    branches = []
    for factor in factors[:-1]:
        branch = recipe.in_subfolder(f"{name}-steps{shortest * factor}").changed({"train.steps": shortest * factor})
        start = _checked_start(branch)
        origin = None if start.checkpoint else _fork_of(trunk, fork * factor)
        branches.append(replace(start.inputs, recipe=start.inputs.recipe.changed({"run.branch_from": origin})))
    return Rung(arm, trunk, branches)


def _fork_of(trunk: Start, step: int) -> str:
    """Where a trunk's checkpoint is, or will be."""
    folder = folder_for(trunk.inputs.folder.absolute(), step)
    if folder.exists() or trunk.step < step:
        return str(folder)
    if mirror := trunk.inputs.recipe.checkpoint.mirror:
        return f"{mirror}/{name_of(step)}"
    raise InputError(f"a shorter run would start from {folder}, which is gone. Change run.dir")


def _checked_start(recipe: Recipe) -> Start:
    start = expected_start(Inputs.open(recipe))
    refuse_changes(start, start.inputs.folder)
    return start


def _files(rung: Rung, ladder: LadderPlan) -> dict[Path, str]:
    recipes = {branch.folder.absolute() / RECIPE_FILE: branch.recipe.to_yaml() for branch in rung.branches}
    return recipes | {rung.folder / PLAN_FILE: RungPlan(branches=list(recipes), ladder=ladder).model_dump_json()}


def _work_for(rung: Rung, ladder: LadderPlan) -> RunWork:
    recipe = rung.trunk.inputs.recipe
    path = rung.folder.absolute() / RECIPE_FILE
    stages = [("training", [MODULE, str(path), *trust_flag(recipe)])]
    return RunWork(rung.folder, recipe, _files(rung, ladder) | {path: recipe.to_yaml()}, stages)
