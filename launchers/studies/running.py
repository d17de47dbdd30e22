"""Trains and evaluates what a study still lacks, on this machine or under Slurm."""

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from did_megatron.checkpoints.store import folder_for
from did_megatron.comparison.printing import compare
from did_megatron.comparison.runs import has_metrics
from did_megatron.console import say, status_after
from did_megatron.data_pipeline.files import exclusive, replace_text
from did_megatron.errors import InputError
from did_megatron.launchers.local import forward_signal, start
from did_megatron.launchers.slurm.cluster import Cluster, take_cluster
from did_megatron.launchers.slurm.evaluations import QUEUED, evaluation_scripts
from did_megatron.launchers.slurm.jobs import refuse_if_queued
from did_megatron.launchers.slurm.submit import fitted_to, submit_runs
from did_megatron.launchers.slurm.sweeps import MAX_RUNS
from did_megatron.launchers.studies.measuring import MODULE, PLAN_FILE, EvaluationPlan
from did_megatron.launchers.studies.members import Member, members_of
from did_megatron.launchers.studies.reading import load_study
from did_megatron.recipes.constraints import check_ranks
from did_megatron.recipes.plugins import trust_flag
from did_megatron.recipes.schema import Recipe
from did_megatron.signals import StopRequest, stop_requests
from did_megatron.training.run_folder import sole_writer, tidy_after_ranks

_RECIPE_FILE = "study-recipe.yaml"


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
        if pending and (status := _run_here(pending, plans, jobs)):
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


def _run_here(members: list[Member], plans: dict[Path, str], jobs: int) -> int:
    """Trains and evaluates runs on this machine, and returns the status of a failure. The other runs go on."""
    slots = _slots(jobs, [member.inputs.recipe for member in members])
    folder = members[0].folder.parent
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder, f"another study or run is at work in {folder}"), stop_requests() as request:
        for member in members:
            with sole_writer(member.folder):
                replace_text(member.folder / _RECIPE_FILE, member.inputs.recipe.to_yaml())
                replace_text(member.folder / PLAN_FILE, plans[member.folder / PLAN_FILE])
        waiting = iter(members)  # shared by the threads

        def work(variables: dict[str, str]) -> int:
            return max((_run_member(member, variables, request, jobs > 1) for member in waiting), default=0)

        with ThreadPoolExecutor(jobs) as threads:
            status = max(threads.map(work, slots))
    if request.number or status:
        say(f"the study is not complete{'' if request.number else ', as a run failed'}; the same command resumes")
    return status_after(request.number) if request.number else status


def _stages(member: Member) -> Iterator[tuple[str, list[str]]]:
    if not member.start.is_complete:
        recipe = str((member.folder / _RECIPE_FILE).absolute())
        yield "training", ["did_megatron.launchers.cli", "train", recipe, *trust_flag(member.inputs.recipe)]
    if member.requests:
        yield "evaluating", _evaluation_command(member)


def _run_member(member: Member, variables: dict[str, str], request: StopRequest, to_file: bool) -> int:
    """Trains and evaluates one run in child processes, and returns their exit status."""
    log = member.folder / "study.log"
    for stage, command in _stages(member):
        if request.number:
            break
        say(f"{time.strftime('%H:%M:%S')} {stage} {member.folder}" + (f"; its output is in {log}" if to_file else ""))
        with log.open("ab") if to_file else contextlib.nullcontext(sys.stderr) as output:
            process = start(command, variables, output)
        while process.poll() is None and not request.number:
            time.sleep(0.1)
        if request.number:
            forward_signal(request, process)
        if status := process.wait():
            tidy_after_ranks(member.folder)
            status = status_after(-status) if status < 0 else status
            last_line = log.read_text(errors="replace").splitlines()[-1:] if to_file else []
            if not request.number:
                say(": ".join([f"error: {stage} {member.folder} failed with status {status}", *last_line]))
            return status
    return 0


def _slots(jobs: int, recipes: list[Recipe]) -> list[dict[str, str]]:
    """Environment variables that give each job a separate share of the cores and GPUs."""
    if jobs == 1:
        return [{}]
    ranks = max(recipe.parallel.processes for recipe in recipes)
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, torch.get_num_threads() // (jobs * ranks)))
    slots = [{"OMP_NUM_THREADS": threads} for _ in range(jobs)]
    if (count := torch.cuda.device_count()) and any(recipe.run.device != "cpu" for recipe in recipes):
        if count < jobs * ranks:
            raise InputError(f"--jobs {jobs} needs {jobs * ranks} GPUs, and there are {count}")
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
        for number, slot in enumerate(slots):
            slot["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[number * ranks :][:ranks])
    return slots
