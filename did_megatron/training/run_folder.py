"""A run's folder: who may write it, what it resumes from, and whether the recipe still describes the same run."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from data_pipeline.errors import InputError
from data_pipeline.files import replace_text
from data_pipeline.shards import Dataset
from did_megatron.checkpoints.store import Checkpoint, checkpoint_folders
from did_megatron.recipes.schema import Recipe

RECIPE_FILE = "resolved-recipe.yaml"
_RUN_ID_FILE = ".run-id"
# With any of these changed, the saved weights or the saved place in the data would mean something else.
_FIXED_KEYS = (
    *("run.seed", "data.seq_len", "data.mode", "objective.name"),
    *("model.layers", "model.width", "model.heads", "model.style", "model.mlp_width", "model.time_width"),
)


@contextlib.contextmanager
def sole_writer(run_dir: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a killed job blocks nobody."""
    run_dir.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(run_dir / ".lock", blocking=False).acquire()
    except Timeout:
        raise InputError(f"another job is training in {run_dir}: stop it, or choose another run.dir") from None
    with held:
        yield


def checkpoint_to_resume(run_dir: Path, recipe: Recipe, data: Dataset) -> Checkpoint | None:
    folders = checkpoint_folders(run_dir)
    if not folders:
        return None
    checkpoint = Checkpoint.at(folders[-1])
    saved = checkpoint.info
    changes = changed_keys(saved.recipe, recipe)
    problems = [f"{key} was {old} and is now {new}" for key, (old, new) in changes.items() if key in _FIXED_KEYS]
    if not saved.tokenizer.same_as(data.tokenizer.info):
        problems.append(f"data.train has another tokenizer ({data.tokenizer.info.name}, not {saved.tokenizer.name})")
    elif saved.data_fingerprint != data.fingerprint:
        problems.append(f"data.train holds other data than {saved.recipe.data.train} did")
    if recipe.train.steps < saved.progress.step:
        problems.append(f"train.steps is {recipe.train.steps} and the run is at step {saved.progress.step}")
    if problems:
        raise InputError(f"cannot resume {run_dir}: {'; '.join(problems)}. For a new run, choose another run.dir")
    return checkpoint


def changed_keys(old: Recipe, new: Recipe) -> dict[str, tuple[Any, Any]]:
    before = old.flat()
    return {key: (before[key], value) for key, value in new.flat().items() if before[key] != value}


def record_start(run_dir: Path, recipe: Recipe, checkpoint: Checkpoint | None) -> str:
    """Writes the resolved recipe and returns the run's id, which also lasts through a death before the first save."""
    text = yaml.safe_dump(recipe.model_dump(), sort_keys=False, allow_unicode=True)
    recipe_file, id_file = run_dir / RECIPE_FILE, run_dir / _RUN_ID_FILE
    if checkpoint:
        run_id = checkpoint.info.run_id
    elif id_file.exists() and recipe_file.exists() and recipe_file.read_bytes() == text.encode():
        run_id = id_file.read_text()
    else:
        run_id = uuid.uuid4().hex
    replace_text(id_file, run_id)
    replace_text(recipe_file, text)
    return run_id
