"""Reads the logs and evaluations in runs' folders. No checkpoint or data is needed."""

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from did_megatron.checkpoints.store import checkpoint_meant_by
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.evaluation.reports import FOLDER, Report, attachment_path, read_report
from did_megatron.recipes.loading import load_resolved_recipe
from did_megatron.training.run_folder import RECIPE_FILE, read_facts, read_metrics

MAX_RUNS = 1000


class RunRecord:
    """A run's recipe, facts and logged metrics, and the evaluations of its last step."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self.name = name
        self.recipe = load_resolved_recipe(folder / RECIPE_FILE)
        self.facts = read_facts(folder)
        self.metrics = read_metrics(folder)
        self.step: int = self.metrics[-1]["step"]
        paths = sorted((folder / FOLDER).glob(f"*/step-{self.step:08d}.json"))
        self.reports = [
            SavedReport(self, path, report) for path in paths if "settings" in (report := read_report(path))
        ]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The run's tokenizer, if a checkpoint still holds it."""
        if self.facts and (checkpoint := checkpoint_meant_by(self.folder)):
            with contextlib.suppress(InputError, OSError):
                return Tokenizer.stored_in(checkpoint, self.facts.tokenizer)
        return None

    def series(self, key: str) -> np.ndarray:
        """A metric at each logged step, or NaN where it is missing. `minutes` is the time spent in training steps."""
        if key == "minutes":
            return (np.diff(self.series("step"), prepend=0) / self.series("steps_per_second")).cumsum() / 60
        return np.array([line.get(key) for line in self.metrics], dtype=float)


@dataclass(frozen=True)
class SavedReport:
    """An evaluation report, with its run and its file."""

    run: RunRecord
    path: Path
    content: Report

    @property
    def settings(self) -> dict[str, Any]:
        return self.content["settings"]

    @property
    def weights_option(self) -> dict[str, str]:
        """The option that chose the weights, unless they are those that `did eval` takes by default."""
        return {"weights": "raw"} if self.run.recipe.train.ema_decay and self.settings["weights"] == "raw" else {}

    def length_counts(self, source: str) -> np.ndarray | None:
        """The number of texts of each length, among the `samples` or in the `data`."""
        path = attachment_path(self.path, "lengths.json")
        counts = read_report(path).get(source) if path.exists() else None
        return np.array(counts) if counts else None


def has_metrics(folder: Path) -> bool:
    return (folder / RECIPE_FILE).is_file() and bool(read_metrics(folder))


def read_runs(folders: list[Path]) -> list[RunRecord]:
    """Reads each run once. A run is named after its folder, or after its path if two folders share a name."""
    found = {run.resolve(): run for folder in folders for run in _runs_in(folder.expanduser())}
    if len(found) > MAX_RUNS:
        raise InputError(f"there are {len(found):,} runs, and the limit is {MAX_RUNS:,}")
    names = [real.name for real in found]
    return [RunRecord(real, real.name if names.count(real.name) == 1 else str(typed)) for real, typed in found.items()]


def _runs_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
    is_run = (folder / RECIPE_FILE).is_file()
    if runs := list(filter(has_metrics, [folder] if is_run else sorted(folder.iterdir()))):
        return runs
    problem = "has logged no step yet" if is_run else "is not the folder of a run, a sweep or a study"
    raise InputError(f"{folder} {problem}")
