"""Runs a study's work on this machine, in child processes that share its cores and GPUs."""

import contextlib
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from did_megatron.console import say, status_after
from did_megatron.data_pipeline.files import exclusive, replace_text
from did_megatron.errors import InputError
from did_megatron.launchers.local import forward_signal, start
from did_megatron.recipes.schema import Recipe
from did_megatron.signals import StopRequest, stop_requests
from did_megatron.training.run_folder import sole_writer, tidy_after_ranks

RECIPE_FILE = "study-recipe.yaml"


class RunWork(NamedTuple):
    """What is left to do for one run's folder."""

    folder: Path
    recipe: Recipe
    files: dict[Path, str]  # to write first
    stages: list[tuple[str, list[str]]]  # what each does, and its module and arguments


def run_here(works: list[RunWork], jobs: int) -> int:
    """Returns the status of a failure. The other runs go on after one."""
    slots = _slots(jobs, [work.recipe for work in works])
    folder = works[0].folder.parent
    folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder, f"another study or run is at work in {folder}"), stop_requests() as request:
        for work in works:
            for path, text in work.files.items():
                with sole_writer(path.parent):
                    replace_text(path, text)
        waiting = iter(works)  # shared by the threads

        def take_turns(variables: dict[str, str]) -> int:
            return max((_run_stages(work, variables, request, jobs > 1) for work in waiting), default=0)

        with ThreadPoolExecutor(jobs) as threads:
            status = max(threads.map(take_turns, slots))
    if request.number or status:
        say(f"the study is not complete{'' if request.number else ', as a run failed'}; the same command resumes")
    return status_after(request.number) if request.number else status


def _run_stages(work: RunWork, variables: dict[str, str], request: StopRequest, to_file: bool) -> int:
    """Returns the exit status of the first stage that fails, or 0."""
    log = work.folder / "study.log"
    for stage, command in work.stages:
        if request.number:
            break
        say(f"{time.strftime('%H:%M:%S')} {stage} {work.folder}" + (f"; its output is in {log}" if to_file else ""))
        with log.open("ab") if to_file else contextlib.nullcontext(sys.stderr) as output:
            process = start(command, variables, output)
        while process.poll() is None and not request.number:
            time.sleep(0.1)
        if request.number:
            forward_signal(request, process)
        if status := process.wait():
            tidy_after_ranks(work.folder)
            status = status_after(-status) if status < 0 else status
            last_line = log.read_text(errors="replace").splitlines()[-1:] if to_file else []
            if not request.number:
                say(": ".join([f"error: {stage} {work.folder} failed with status {status}", *last_line]))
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
