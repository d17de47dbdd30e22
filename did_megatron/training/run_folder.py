"""A run's folder: who may write it, and which run it holds."""

import contextlib
import json
import uuid
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from did_megatron.checkpoints.store import Phase, Skipped, leftovers, newest_readable, remove_leftovers
from did_megatron.data_pipeline.files import exclusive, replace_text
from did_megatron.data_pipeline.tokenizer import TokenizerInfo
from did_megatron.errors import InputError
from did_megatron.recipes.places import looks_like_url
from did_megatron.recipes.schema import Recipe

RECIPE_FILE, LOG_FILE, METRICS_FILE = "resolved-recipe.yaml", "train.log", "metrics.jsonl"
FROZEN_RECIPE_FILE, JOB_FILE = "slurm/recipe.yaml", "slurm/job.json"
_RUN_ID_FILE, _FACTS_FILE = ".run-id", "facts.json"


class Facts(BaseModel):
    """What is known of a run's latest start, and its recipe does not say."""

    parameters: int
    hardware: str
    tokenizer: TokenizerInfo
    train_fingerprint: str
    valid_fingerprint: str | None
    # The first release wrote none of these.
    run_dir: str | None = None  # as the recipe gave it
    steps: int | None = None
    commit: str | None = None
    peak_flops: dict[str, float] = Field(default_factory=dict)  # by kind of rank
    # As in a checkpoint, but known from the start on. The second release wrote neither.
    stages: list[Phase] = Field(default_factory=list)
    skipped: list[Skipped] = Field(default_factory=list)


def sole_writer(run_dir: Path) -> contextlib.AbstractContextManager[None]:
    run_dir.mkdir(parents=True, exist_ok=True)
    return exclusive(run_dir, f"another job is training in {run_dir}: stop it, or choose another run.dir")


def tidy_after_ranks(run_dir: Path) -> None:
    """Removes what ranks that were killed in a save left behind, unless another job has the folder."""
    if leftovers(run_dir):
        with contextlib.suppress(InputError), sole_writer(run_dir):
            remove_leftovers(run_dir)


def record_start(run_dir: Path, recipe: Recipe, facts: Facts, resumed_id: str | None) -> str:
    """Writes the resolved recipe and returns the run's id, which also lasts through a death before the first save."""
    text = recipe.to_yaml()
    recipe_file, id_file = run_dir / RECIPE_FILE, run_dir / _RUN_ID_FILE
    if resumed_id:
        run_id = resumed_id
    elif id_file.exists() and recipe_file.exists() and recipe_file.read_bytes() == text.encode():
        run_id = id_file.read_text()
    else:
        run_id = uuid.uuid4().hex
    replace_text(id_file, run_id)
    replace_text(recipe_file, text)
    replace_text(run_dir / _FACTS_FILE, facts.model_dump_json(indent=1) + "\n")
    return run_id


def holds_run(folder: Path, run_id: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return (folder / _RUN_ID_FILE).read_text() == run_id
    return False


def home_of(recipe_file: Path, run_dir: str) -> str:
    """The folder that a recipe's `run.dir` means.

    For a run's own recipe that is where it lies, even after a copy or a move, unless it has been edited.
    """
    folder, stated = recipe_file.parent, Path(run_dir).expanduser()
    if recipe_file.match(FROZEN_RECIPE_FILE) and (folder.parent / JOB_FILE).is_file():
        folder = folder.parent
    elif not (folder / _RUN_ID_FILE).is_file() or run_dir != _recorded_dir(folder):
        return run_dir
    if looks_like_url(run_dir):  # released versions took it for a relative path
        return str(folder.absolute())
    return run_dir if stated.resolve() == folder.resolve() else str(folder)


def _recorded_dir(folder: Path) -> str | None:
    if (facts := read_facts(folder)) and facts.run_dir:
        return facts.run_dir
    return checkpoint.info.recipe.run.dir if (checkpoint := newest_readable(folder)) else None


def read_facts(run_dir: Path) -> Facts | None:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return Facts.model_validate_json((run_dir / _FACTS_FILE).read_bytes())
    return None


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    path, lines = run_dir / METRICS_FILE, []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # the line that a kill cut short
            lines.append(json.loads(line))
    return lines
