"""The checkpoint folders of a run, and the index of each. docs/formats.md describes the format."""

import contextlib
import itertools
import re
import shutil
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from did_megatron.checkpoints.migrations import migrate_index
from did_megatron.checkpoints.progress import Health, Phase, Progress, Skipped
from did_megatron.data_pipeline.files import PARTIAL_PATTERN, Index, StoredFile, partial_name
from did_megatron.data_pipeline.stream import Bookmark
from did_megatron.data_pipeline.tokenizer import TokenizerInfo
from did_megatron.errors import DamagedError, InputError
from did_megatron.recipes.schema import Recipe


class CheckpointInfo(Index):
    """The contents of checkpoint.json."""

    FILE = "checkpoint.json"
    FORMAT = "did-megatron checkpoint"
    VERSION = 2
    migrated = staticmethod(migrate_index)

    run_id: str
    recipe: Recipe
    objective_family: str  # as from `family_of`; stored, since an outside objective may not be imported
    tokenizer: TokenizerInfo
    data_fingerprint: str
    progress: Progress
    health: Health = Health()
    tensors: dict[str, list[StoredFile]] = Field(default_factory=dict)  # by kind: weights, ema, the optimizer's state
    stages: list[Phase] = Field(default_factory=list)
    sources: list[Bookmark] = Field(default_factory=list)
    kept: list[int] = Field(default_factory=list)  # the steps that the run's earlier recipes kept for good
    skipped: list[Skipped] = Field(default_factory=list)  # only the ranges whose steps had another batch
    plugins: dict[str, dict[str, str]] = Field(default_factory=dict)  # for each outside class, its modules' digests

    @property
    def files(self) -> list[StoredFile]:
        """All of the checkpoint's files but this index."""
        return [*itertools.chain(*self.tensors.values()), *filter(None, [self.tokenizer.file])]

    def keeps(self, step: int) -> bool:
        """Whether this checkpoint's run keeps that step's checkpoint for good."""
        every = self.recipe.checkpoint.keep_every
        return step in self.kept or bool(every and step % every == 0)


class Checkpoint(NamedTuple):
    folder: Path
    info: CheckpointInfo

    @classmethod
    def at(cls, folder: Path) -> "Checkpoint":
        return cls(folder, CheckpointInfo.read(folder))


def run_dir_of(folder: Path) -> Path | None:
    """The folder of the run that holds a checkpoint, unless the checkpoint was moved out."""
    parent = folder.absolute().parent
    return parent.parent if parent.name == "checkpoints" else None


def folder_for(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    folders = [path for path in (run_dir / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=step_of)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def checkpoint_meant_by(path: Path) -> Path | None:
    """The checkpoint at a path or, if the path is a run's folder, that run's newest."""
    return path if (path / CheckpointInfo.FILE).is_file() else next(reversed(checkpoint_folders(path)), None)


def newest_readable(run_dir: Path) -> Checkpoint | None:
    """A run's newest checkpoint whose index can be read. Its tensors are not checked."""
    for folder in reversed(checkpoint_folders(run_dir)):
        with contextlib.suppress(DamagedError):
            return Checkpoint.at(folder)
    return None


def kept_steps(run_dir: Path) -> list[int]:
    """The steps that are kept for good: by their recipe, by any later one, or because their index cannot be read."""
    kept: set[int] = set()
    intervals: set[int | None] = set()
    for folder in reversed(checkpoint_folders(run_dir)):
        try:
            info = CheckpointInfo.read(folder)
            kept.update(info.kept)
            intervals.add(info.recipe.checkpoint.keep_every)
        except (InputError, OSError):
            kept.add(step_of(folder))
        if any(every and step_of(folder) % every == 0 for every in intervals):
            kept.add(step_of(folder))
    return sorted(kept)


def prune(run_dir: Path, newest: CheckpointInfo, held: Container[int | None] = ()) -> None:
    """Renames the unwanted checkpoints to leftovers, so that a half-deleted one is never seen. Held steps stay."""
    for folder in checkpoint_folders(run_dir)[: -newest.recipe.checkpoint.keep]:
        if step_of(folder) not in held and not newest.keeps(step_of(folder)):
            folder.rename(partial_name(folder, "old"))


def leftovers(run_dir: Path) -> list[Path]:
    return list((run_dir / "checkpoints").glob(PARTIAL_PATTERN))


def remove_leftovers(run_dir: Path) -> None:
    for leftover in leftovers(run_dir):
        shutil.rmtree(leftover, ignore_errors=True)


def set_aside(folder: Path) -> Path:
    """Renames a damaged checkpoint, so that its step can be saved again. Returns the new path."""
    names = (folder.with_name(f"damaged-{number}-{folder.name}") for number in itertools.count(1))
    return folder.rename(next(name for name in names if not name.exists()))
