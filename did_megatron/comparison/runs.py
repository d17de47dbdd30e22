"""Reads what runs' folders record. It needs no checkpoint and no data, so a run's logs are enough."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from did_megatron.checkpoints.store import checkpoint_meant_by
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.evaluation.reports import FOLDER, Report, attachment_path, read_report
from did_megatron.recipes.loading import load_resolved_recipe
from did_megatron.recipes.schema import Recipe
from did_megatron.training.run_folder import RECIPE_FILE, Facts, read_facts, read_metrics

MAX_RUNS = 1000


@dataclass(frozen=True)
class SavedReport:
    """An evaluation report, and the file that it was read from."""

    path: Path
    content: Report

    @property
    def settings(self) -> dict[str, Any]:
        return self.content["settings"]

    def length_counts(self, whose: str) -> np.ndarray | None:
        path = attachment_path(self.path, "lengths.json")
        counts = read_report(path).get(whose) if path.exists() else None
        return np.array(counts) if counts else None


@dataclass(frozen=True)
class RunRecord:
    """What a run's folder records: its recipe, facts, logged metrics and last evaluations."""

    name: str
    folder: Path
    recipe: Recipe
    facts: Facts | None
    metrics: list[dict[str, Any]]
    reports: list[SavedReport]  # of its last step

    @classmethod
    def at(cls, folder: Path, name: str) -> "RunRecord":
        metrics = read_metrics(folder)
        paths = sorted((folder / FOLDER).glob(f"*/step-{metrics[-1]['step']:08d}.json"))
        reports = [SavedReport(path, content) for path in paths if "settings" in (content := read_report(path))]
        return cls(name, folder, load_resolved_recipe(folder / RECIPE_FILE), read_facts(folder), metrics, reports)

    @property
    def step(self) -> int:
        return self.metrics[-1]["step"]

    def weights_option(self, report: SavedReport) -> dict[str, str]:
        """The report's weights as an option, if they are not those that `did eval` takes by default."""
        return {"weights": "raw"} if self.recipe.train.ema_decay and report.settings["weights"] == "raw" else {}

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """Its tokenizer, if a checkpoint still holds that."""
        if self.facts and (checkpoint := checkpoint_meant_by(self.folder)):
            with contextlib.suppress(InputError, OSError):
                return Tokenizer.stored_in(checkpoint, self.facts.tokenizer)
        return None

    def series(self, key: str) -> np.ndarray:
        """A metric at each logged step, with NaN where it has no value. `seconds` is the time in training steps."""
        if key == "seconds":
            return (np.diff(self.series("step"), prepend=0) / self.series("steps_per_second")).cumsum()
        return np.array([line.get(key) for line in self.metrics], dtype=float)


def has_metrics(folder: Path) -> bool:
    return (folder / RECIPE_FILE).is_file() and bool(read_metrics(folder))


def read_runs(folders: list[Path]) -> list[RunRecord]:
    found = list({run.resolve(): run for folder in folders for run in _runs_in(folder.expanduser())}.items())
    if len(found) > MAX_RUNS:
        raise InputError(f"there are {len(found):,} runs, and the limit is {MAX_RUNS:,}")
    names = [real.name for real, _ in found]
    return [RunRecord.at(real, real.name if names.count(real.name) == 1 else str(typed)) for real, typed in found]


def _runs_in(folder: Path) -> Iterator[Path]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
    is_run = (folder / RECIPE_FILE).is_file()
    runs = list(filter(has_metrics, [folder] if is_run else sorted(folder.iterdir())))
    if not runs:
        raise InputError(
            f"{folder} has logged no step yet" if is_run else f"{folder} is not the folder of a run, a sweep or a study"
        )
    yield from runs
