"""Trains and evaluates what a study still lacks, on this machine or under Slurm."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from did_megatron.checkpoints.store import folder_for
from did_megatron.comparison.printing import compare
from did_megatron.comparison.runs import has_metrics
from did_megatron.console import say
from did_megatron.errors import InputError
from did_megatron.launchers.slurm.cluster import Cluster, take_cluster
from did_megatron.launchers.slurm.evaluations import QUEUED, evaluation_scripts
from did_megatron.launchers.slurm.jobs import refuse_if_queued
from did_megatron.launchers.slurm.submit import fitted_to, submit_runs
from did_megatron.launchers.slurm.sweeps import MAX_RUNS
from did_megatron.launchers.studies.ladder import run_ladder
from did_megatron.launchers.studies.measuring import MODULE, PLAN_FILE, EvaluationPlan
from did_megatron.launchers.studies.members import Member, members_of
from did_megatron.launchers.studies.pool import RECIPE_FILE, RunWork, run_here
from did_megatron.launchers.studies.reading import load_study
from did_megatron.recipes.constraints import check_ranks
from did_megatron.recipes.plugins import trust_flag


def run_study(name: str, overrides: Sequence[str], profile: str | None, jobs: int, dry_run: bool, trust: bool) -> int:
    if not 1 <= jobs <= MAX_RUNS:
        raise InputError(f"--jobs must be from 1 to {MAX_RUNS:,}")
    cluster, overrides = take_cluster(profile, overrides) if profile else (None, overrides)
    if stray := [override for override in overrides if override.startswith("cluster.")]:
        raise InputError(f"{stray[0]} goes with --cluster")
    study = load_study(name, overrides, trust)
    for run, entry in study.entries.items():
        if cluster:
            study.entries[run] = entry._replace(recipe=fitted_to(cluster, entry.recipe))
        else:
            check_ranks(entry.recipe, entry.recipe.parallel.processes, "parallel.processes")
    if study.settings.sizes:
        return run_ladder(study, cluster, jobs, dry_run)
    members = list(members_of(study))
    downloads = {(request.judge, *request.tasks): request for member in members for request in member.requests}
    for request in downloads.values():
        request.fetch(with_weights=bool(cluster) and not dry_run)

    folders = [member.folder for member in members]
    page = folders[0].parent / "comparison.html"
    target = study.settings.target
    pending = []
    plans = {}
    for member in members:
        recipe = member.inputs.recipe
        state = "to train" if not member.start.is_complete else "to evaluate" if member.requests else "done"
        say(f"{member.folder}: {recipe.objective.name}, {member.inputs.steps:,} steps, {state}")
        if state != "done":
            pending.append(member)
            plan = EvaluationPlan(member.requests, recipe.run.device, recipe.parallel.processes, folders, page, target)
            plans[member.folder / PLAN_FILE] = plan.to_json()
    if not dry_run:
        refuse_if_queued(*(member.folder for member in pending))
    if cluster and pending:
        _submit(pending, plans, cluster, page, dry_run)
    elif not dry_run:
        works = [_work_for(member, plans[member.folder / PLAN_FILE]) for member in pending]
        if works and (status := run_here(works, jobs)):
            return status
        compare(list(filter(has_metrics, folders)) or folders, page, as_json=False, target=target)
    return 0


def _evaluation_command(member: Member) -> list[str]:
    return [MODULE, str(member.folder), *trust_flag(member.inputs.recipe)]


def _submit(members: list[Member], plans: dict[Path, str], cluster: Cluster, page: Path, dry_run: bool) -> None:
    files = dict(plans)
    for member in members:
        steps = member.inputs.steps
        files |= evaluation_scripts(f"-m {shlex.join(_evaluation_command(member))}", steps, member.inputs, cluster)
        if not dry_run:  # lets the job evaluate the last step again, for requests that are new
            (member.folder / QUEUED / folder_for(member.folder, steps).name).unlink(missing_ok=True)
    submit_runs(page.parent, [member.start for member in members], cluster, files, dry_run)
    if not dry_run:
        say(f"each run is evaluated in a separate job when it ends, and then joins {page}")


def _work_for(member: Member, plan: str) -> RunWork:
    recipe = member.inputs.recipe
    recipe_file = member.folder / RECIPE_FILE
    stages = []
    if not member.start.is_complete:
        command = ["did_megatron.launchers.cli", "train", str(recipe_file.absolute()), *trust_flag(recipe)]
        stages.append(("training", command))
    if member.requests:
        stages.append(("evaluating", _evaluation_command(member)))
    return RunWork(member.folder, recipe, {recipe_file: recipe.to_yaml(), member.folder / PLAN_FILE: plan}, stages)
