"""`did_megatron.fit`: trains from a script or a notebook."""

import gc
import inspect
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from did_megatron.console import INPUT_ERROR_STATUS, status_after
from did_megatron.errors import InputError
from did_megatron.launchers.local import Node, run_local_ranks
from did_megatron.parallel.world import Rendezvous
from did_megatron.recipes.constraints import check_processes, check_ranks
from did_megatron.recipes.keys import as_text
from did_megatron.recipes.plugins import outside_names, trust_flag
from did_megatron.recipes.schema import Recipe
from did_megatron.signals import stop_requests
from did_megatron.train import train_rank
from did_megatron.training.inputs import Inputs
from did_megatron.training.origins import resolve_recipe
from did_megatron.training.run_folder import tidy_after_ranks
from did_megatron.training.start import expected_start


def fit(recipe: str | os.PathLike[str], /, *, trust: bool = False, **overrides: Any) -> Path:
    """Trains or resumes as `did train` does, and returns the run's folder, which `load` opens.

    An override is a section, as in `train={"steps": 100}`, or a dotted key, as in `**{"train.steps": 100}`. A class
    stands for its `module:Class`. A run that a signal stops is saved, and then raises KeyboardInterrupt or SystemExit.
    """
    words = []
    for name, value in overrides.items():
        keys = {f"{name}.{leaf}": value[leaf] for leaf in value} if isinstance(value, Mapping) else {name: value}
        words += [f"{key}={_text_of(value)}" for key, value in keys.items()]
    resolved = resolve_recipe(os.fspath(recipe), words, trust=trust)
    if resolved.parallel.processes > 1 and "WORLD_SIZE" not in os.environ:
        status = _start_ranks(resolved, [os.fspath(recipe), *words])
    else:
        status = _train_here(resolved)
    if status == status_after(signal.SIGINT):
        raise KeyboardInterrupt
    if status > status_after(0):
        raise SystemExit(status)
    if status:
        kind = InputError if status == INPUT_ERROR_STATUS else RuntimeError
        raise kind(f"the ranks ended with status {status}, after printing the cause")
    return Path(resolved.run.dir).expanduser().absolute()


def _train_here(recipe: Recipe) -> int:
    """Trains in this process, and then frees the memory and the threads that the run used."""
    from did_megatron.parallel.mesh import forget_groups

    is_job = "WORLD_SIZE" in os.environ  # otherwise the process is the user's, and must not be ended
    excepthook = sys.excepthook  # torch wraps it again for each run
    try:
        with stop_requests(is_job) as request, torch.random.fork_rng(devices=[]):  # dropout reseeds torch
            stop = train_rank(recipe, Rendezvous.from_launcher(), request, owns_process=is_job)
    finally:
        if not torch.distributed.is_initialized():
            sys.excepthook = excepthook
            forget_groups()
        gc.collect()  # the engine has reference cycles
        torch.cuda.empty_cache()
    return status_after(stop) if stop else 0


def _start_ranks(recipe: Recipe, arguments: list[str]) -> int:
    if local := [name for name in outside_names(recipe) if name.startswith("__main__:")]:
        raise InputError(f"other processes cannot import {local[0]}: move it to a module, or use torchrun")
    check_ranks(recipe, recipe.parallel.processes, "parallel.processes")
    check_processes(recipe)
    expected_start(Inputs.open(recipe))  # raises the usual input errors here, where the caller can catch them
    command = ["did_megatron.train", *trust_flag(recipe), "--", *arguments]
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}  # the ranks import what this script can
    try:
        return run_local_ranks(recipe.parallel.processes, command, Node.only(), variables=path, owns_process=False)
    finally:
        tidy_after_ranks(Path(recipe.run.dir).expanduser())


def _text_of(value: Any) -> str:
    if isinstance(value, list | tuple):
        return as_text([_text_of(item) for item in value])
    if not inspect.isclass(value):
        return as_text(value)
    if "<locals>" in value.__qualname__:
        raise InputError(f"define {value.__name__} at the top of a module: a checkpoint has to be able to name it")
    return f"{value.__module__}:{value.__qualname__}"
