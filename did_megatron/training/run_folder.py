"""A run's folder: who may write it, and which run it holds."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data_pipeline.errors import InputError
from data_pipeline.files import replace_text
from did_megatron.checkpoints.store import Checkpoint
from did_megatron.recipes.schema import Recipe

RECIPE_FILE, LOG_FILE, METRICS_FILE = "resolved-recipe.yaml", "train.log", "metrics.jsonl"
_RUN_ID_FILE = ".run-id"


@contextlib.contextmanager
def sole_writer(run_dir: Path) -> Iterator[None]:
    """The system drops the lock when its process dies, so a killed job blocks nobody."""
    run_dir.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(run_dir / ".lock", blocking=False, fallback_to_soft=False).acquire()
    except Timeout:
        raise InputError(f"another job is training in {run_dir}: stop it, or choose another run.dir") from None
    except OSError as error:
        raise InputError(f"cannot lock {run_dir}: {error.strerror}. Its file system must support flock") from None
    with held:
        yield


def record_start(run_dir: Path, recipe: Recipe, checkpoint: Checkpoint | None) -> str:
    """Writes the resolved recipe and returns the run's id, which also lasts through a death before the first save."""
    text = recipe.to_yaml()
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


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    path, lines = run_dir / METRICS_FILE, []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with contextlib.suppress(ValueError):  # the line that a kill cut short
            lines.append(json.loads(line))
    return lines
