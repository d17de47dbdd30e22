"""Runs what a study still lacks, on this machine or under Slurm."""

import contextlib
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from did_megatron.comparison.printing import compare
from did_megatron.comparison.runs import has_metrics
from did_megatron.console import say, status_after
from did_megatron.data_pipeline.files import exclusive, replace_text
from did_megatron.errors import InputError
from did_megatron.launchers.local import pass_on, start
from did_megatron.launchers.slurm.cluster import Cluster, take_cluster
from did_megatron.launchers.slurm.evaluations import allow_again, scripts_for
from did_megatron.launchers.slurm.jobs import refuse_if_queued
from did_megatron.launchers.slurm.submit import MAX_SWEEP, fitted_to, queue, review
from did_megatron.launchers.studies.measuring import MODULE, ORDER_FILE, Order
from did_megatron.launchers.studies.members import Member, members_of
from did_megatron.launchers.studies.reading import load_study
from did_megatron.recipes.constraints import check_ranks
from did_megatron.recipes.plugins import trust_flag
from did_megatron.signals import stop_requests
from did_megatron.training.run_folder import sole_writer, tidy_after_ranks

PAGE = "comparison.html"
_RECIPE_FILE, _OUTPUT_FILE = "study-recipe.yaml", "study.log"

Process = subprocess.Popen[bytes]


def run_study(name: str, overrides: Sequence[str], profile: str | None, jobs: int, dry_run: bool, trust: bool) -> int:
    if not 1 <= jobs <= MAX_SWEEP:
        raise InputError(f"--jobs must be from 1 to {MAX_SWEEP:,}")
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

    page, folders = members[0].folder.parent / PAGE, [member.folder for member in members]
    pending = [member for member in members if member.needs_training or member.requests]
    comparison = {"runs": folders, "page": page, "target": study.settings.target}
    orders = {member.folder / ORDER_FILE: _order(member, comparison) for member in pending}
    for member in members:
        state = "to train" if member.needs_training else "to evaluate" if member.requests else "done"
        say(f"{member.folder}: {member.inputs.recipe.objective.name}, {member.inputs.steps:,} steps, {state}")
    if cluster and pending:
        _submit(pending, orders, cluster, page, dry_run)
    if dry_run or (cluster and pending):
        return 0
    status = _run_here(pending, orders, jobs) if pending else 0
    if status == 0:
        compare(list(filter(has_metrics, folders)) or folders, page, as_json=False, target=study.settings.target)
    return status


def _order(member: Member, comparison: dict[str, Any]) -> str:
    recipe = member.inputs.recipe
    machine = {"device": recipe.run.device, "processes": recipe.parallel.processes}
    return Order.model_validate(machine | comparison | {"requests": member.requests}).model_dump_json(indent=1)


def _submit(members: list[Member], orders: dict[Path, str], cluster: Cluster, page: Path, dry_run: bool) -> None:
    files = dict(orders)
    if not dry_run:
        refuse_if_queued(*(member.folder for member in members))
    for member in members:
        arguments = shlex.join(["-m", MODULE, str(member.folder), *trust_flag(member.inputs.recipe)])
        files |= scripts_for(arguments, member.inputs.steps, member.inputs, cluster)
        if not dry_run:
            allow_again(member.folder, member.inputs.steps)
    review([member.start for member in members], cluster)
    queue(page.parent, [member.inputs for member in members], cluster, files, dry_run)
    if not dry_run:
        say(f"each run is evaluated in a job of its own when it ends, and then joins {page}")


def _run_here(members: list[Member], orders: dict[Path, str], jobs: int) -> int:
    """Trains and evaluates the runs on this machine, and returns the first failure's status. The others go on."""
    folder, slots = members[0].folder.parent, _slots(jobs, members)
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder, f"another study or run is at work in {folder}"), stop_requests() as request:
        refuse_if_queued(*(member.folder for member in members))
        for member in members:
            with sole_writer(member.folder):
                replace_text(member.folder / _RECIPE_FILE, member.inputs.recipe.to_yaml())
                replace_text(member.folder / ORDER_FILE, orders[member.folder / ORDER_FILE])
        waiting, passed_on = iter(members), False
        statuses: list[int] = []
        workers = [_work(waiting, variables, statuses, quiet=len(slots) > 1) for variables in slots]
        running = {worker: process for worker in workers if (process := next(worker, None))}
        while running:
            time.sleep(0.1)
            if request.number and not passed_on:
                passed_on = True
                pass_on(request, running.values())
            for worker in [worker for worker, process in running.items() if process.poll() is not None]:
                del running[worker]
                if not request.number and (process := next(worker, None)):
                    running[worker] = process
    if request.number or statuses:
        say(f"the study is not complete{'' if request.number else ', as a run failed'}; the same command resumes")
    return status_after(request.number) if request.number else next(iter(statuses), 0)


def _work(waiting: Iterator[Member], variables: dict[str, str], failures: list[int], quiet: bool) -> Iterator[Process]:
    """Trains and evaluates waiting runs, yielding each process that it starts. It is resumed when that has ended."""
    for member in waiting:
        log, stages = member.folder / _OUTPUT_FILE, {}
        if member.needs_training:
            stages["training"] = [
                "did_megatron.launchers.cli",
                "train",
                str((member.folder / _RECIPE_FILE).absolute()),
                *trust_flag(member.inputs.recipe),
            ]
        if member.requests:
            stages["evaluating"] = [MODULE, str(member.folder), *trust_flag(member.inputs.recipe)]
        for stage, command in stages.items():
            say(f"{time.strftime('%H:%M:%S')} {stage} {member.folder}{f'; its output is in {log}' * quiet}")
            with log.open("ab") if quiet else contextlib.nullcontext(sys.stderr) as output:
                process = start(command, variables, output)
            yield process
            if status := process.returncode:
                tidy_after_ranks(member.folder)
                failures.append(status_after(-status) if status < 0 else status)
                last = log.read_text(errors="replace").splitlines()[-1:] if quiet else []
                say(": ".join([f"error: {stage} {member.folder} failed with status {failures[-1]}", *last]))
                break


def _slots(jobs: int, members: list[Member]) -> list[dict[str, str]]:
    """Variables that give each of the jobs its own share of the cores and GPUs."""
    if jobs == 1:
        return [{}]
    recipes = [member.inputs.recipe for member in members]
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
