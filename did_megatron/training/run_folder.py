"""A run's folder: its lock, its id, and the records in it."""

import contextlib
import json
import uuid
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from did_megatron.checkpoints.progress import Phase, Skipped
from did_megatron.checkpoints.store import leftovers, newest_readable, remove_leftovers
from did_megatron.data_pipeline.files import exclusive, replace_text
from did_megatron.data_pipeline.tokenizer import TokenizerInfo
from did_megatron.errors import InputError
from did_megatron.recipes.places import looks_like_url
from did_megatron.recipes.schema import Recipe

RECIPE_FILE = "resolved-recipe.yaml"
LOG_FILE = "train.log"
METRICS_FILE = "metrics.jsonl"
FROZEN_RECIPE_FILE = "slurm/recipe.yaml"
JOB_FILE = "slurm/job.json"
_RUN_ID_FILE = ".run-id"
_FACTS_FILE = "facts.json"


class Facts(BaseModel):
    """What is known of a run's latest start, beyond its recipe. A file may lack the fields that have defaults."""

    parameters: int
    hardware: str
    tokenizer: TokenizerInfo
    train_fingerprint: str
    valid_fingerprint: str | None
    run_dir: str | None = None  # as the recipe gave it
    steps: int | None = None
    commit: str | None = None
    peak_flops: dict[str, float] = Field(default_factory=dict)  # by kind of rank
    stages: list[Phase] = Field(default_factory=list)  # as in a checkpoint, but written before the first save
    skipped: list[Skipped] = Field(default_factory=list)  # likewise


def sole_writer(run_dir: Path) -> contextlib.AbstractContextManager[None]:
    run_dir.mkdir(parents=True, exist_ok=True)
    return exclusive(run_dir, f"another job is training in {run_dir}: stop it, or choose another run.dir")


def tidy_after_ranks(run_dir: Path) -> None:
    """Removes the files of a save during which the ranks were killed, unless another job has the folder."""
    if leftovers(run_dir):
        with contextlib.suppress(InputError), sole_writer(run_dir):
            remove_leftovers(run_dir)


def run_id_for(run_dir: Path, recipe: Recipe) -> str:
    """The id of a run with no checkpoint. It keeps the id of an attempt with the same recipe that died unsaved."""
    with contextlib.suppress(FileNotFoundError):
        if (run_dir / RECIPE_FILE).read_bytes() == recipe.to_yaml().encode():
            return (run_dir / _RUN_ID_FILE).read_text()
    return uuid.uuid4().hex


def record_run_id(run_dir: Path, run_id: str) -> None:
    replace_text(run_dir / _RUN_ID_FILE, run_id)


def record_start(run_dir: Path, run_id: str, recipe: Recipe, facts: Facts) -> None:
    record_run_id(run_dir, run_id)
    replace_text(run_dir / RECIPE_FILE, recipe.to_yaml())
    replace_text(run_dir / _FACTS_FILE, facts.model_dump_json(indent=1) + "\n")


def holds_run(folder: Path, run_id: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return (folder / _RUN_ID_FILE).read_text() == run_id
    return False


def home_of(recipe_file: Path, run_dir: str) -> str:
    """The folder that a recipe's `run.dir` means. A run's recipe means the folder it lies in, unless it was edited."""
    folder = recipe_file.parent
    if recipe_file.match(FROZEN_RECIPE_FILE) and (folder.parent / JOB_FILE).is_file():
        folder = folder.parent
    elif not (folder / _RUN_ID_FILE).is_file() or run_dir != _recorded_dir(folder):
        return run_dir
    if looks_like_url(run_dir):  # it was taken for a relative path, and would now be refused
        return str(folder.absolute())
    return run_dir if Path(run_dir).expanduser().resolve() == folder.resolve() else str(folder)


def _recorded_dir(folder: Path) -> str | None:
    if (facts := read_facts(folder)) and facts.run_dir:
        return facts.run_dir
    return checkpoint.info.recipe.run.dir if (checkpoint := newest_readable(folder)) else None


def read_facts(run_dir: Path) -> Facts | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return Facts.model_validate_json((run_dir / _FACTS_FILE).read_bytes())
    return None


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    path = run_dir / METRICS_FILE
    lines = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # a kill may have cut the last line short
            lines.append(json.loads(line))
    return lines
