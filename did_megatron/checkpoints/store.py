"""Checkpoint folders: what describes one, and where they lie in a run. docs/formats.md describes the format."""

import contextlib
import itertools
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from did_megatron.data_pipeline.files import PARTIAL_PATTERN, Index, StoredFile, partial_name
from did_megatron.data_pipeline.stream import Bookmark
from did_megatron.data_pipeline.tokenizer import TokenizerInfo
from did_megatron.errors import DamagedError, InputError
from did_megatron.recipes.migrations import migrated_sections, objective_name_in
from did_megatron.recipes.schema import Recipe


class Progress(BaseModel):
    """How far a run has come, over all ranks."""

    step: int = 0
    sequences: int = 0
    clean_tokens: int = 0
    flops: float = 0.0
    skipped_sequences: int = 0  # by data.skip_steps

    @property
    def position(self) -> int:
        """The number of the next example in the data stream."""
        return self.sequences + self.skipped_sequences


class Amount(BaseModel):
    """An amount of training, in each unit that a run's length or a batch can have."""

    steps: float = 0
    sequences: float = 0
    tokens: float = 0
    epochs: float = 0
    flops: float = 0  # by the paper's count


class Phase(BaseModel):
    """The steps that have one batch size and one mix."""

    start: Amount
    per_step: Amount  # on average


class Skipped(BaseModel):
    """The examples that a range of `data.skip_steps` took, by their positions in the stream."""

    first_step: int
    last_step: int
    start: int
    end: int  # the first that it did not take

    @property
    def steps(self) -> range:
        return range(self.first_step, self.last_step + 1)


class Health(BaseModel):
    """What decides whether a step is skipped, and whether the run goes on."""

    skipped_steps: int = 0
    bad_streak: int = 0  # the latest steps in a row that were not finite
    mean_grad_norm: float = 0.0


class CheckpointInfo(Index):
    """The contents of checkpoint.json."""

    FILE = "checkpoint.json"
    FORMAT = "did-megatron checkpoint"
    VERSION = 2

    run_id: str
    recipe: Recipe
    objective_family: str  # as from `family_of`; stored, since an outside objective may not be imported
    tokenizer: TokenizerInfo
    data_fingerprint: str
    progress: Progress
    health: Health = Health()
    tensors: dict[str, list[StoredFile]] = Field(default_factory=dict)  # by kind: weights, ema and Adam's moments
    # Version 1 has none of these. A resume works them out, since the first two need the data.
    stages: list[Phase] = Field(default_factory=list)
    sources: list[Bookmark] = Field(default_factory=list)
    kept: list[int] = Field(default_factory=list)  # the steps that earlier recipes of the run kept for good
    # Version 2 may lack these.
    skipped: list[Skipped] = Field(default_factory=list)  # only the ranges whose steps had other batches than these
    plugins: dict[str, dict[str, str]] = Field(default_factory=dict)  # for each outside class, its modules' digests

    @classmethod
    def migrated(cls, content: dict[str, Any]) -> dict[str, Any]:
        recipe = migrated_sections(content.get("recipe"))
        return {"objective_family": objective_name_in(recipe)} | content | {"recipe": recipe}

    def keeps(self, step: int) -> bool:
        """Whether the checkpoint of that step, which is this one or an older one, is kept for good."""
        every = self.recipe.checkpoint.keep_every
        return step in self.kept or bool(every and step % every == 0)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder and its index."""

    folder: Path
    info: CheckpointInfo

    @classmethod
    def at(cls, folder: Path) -> "Checkpoint":
        return cls(folder, CheckpointInfo.read(folder))


def run_dir_of(folder: Path) -> Path | None:
    """The run that a checkpoint still lies in."""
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
    """The checkpoint at a path, or the newest of the run that is there."""
    return path if (path / CheckpointInfo.FILE).is_file() else next(reversed(checkpoint_folders(path)), None)


def newest_readable(run_dir: Path) -> Checkpoint | None:
    """A run's newest checkpoint whose index can be read. Its tensors are not checked."""
    for folder in reversed(checkpoint_folders(run_dir)):
        with contextlib.suppress(DamagedError):
            return Checkpoint.at(folder)
    return None


def kept_steps(run_dir: Path) -> list[int]:
    """The steps that are kept for good, by their own recipe or any later one, or because they cannot be read."""
    kept, intervals = set[int](), set[int]()
    for folder in reversed(checkpoint_folders(run_dir)):
        try:
            info = CheckpointInfo.read(folder)
            kept.update(info.kept)
            intervals.update(filter(None, [info.recipe.checkpoint.keep_every]))
        except (InputError, OSError):
            kept.add(step_of(folder))
        if any(step_of(folder) % every == 0 for every in intervals):
            kept.add(step_of(folder))
    return sorted(kept)


def prune(run_dir: Path, newest: CheckpointInfo) -> None:
    """Turns the checkpoints that are no longer wanted into leftovers, so that half of one is never seen."""
    for folder in checkpoint_folders(run_dir)[: -newest.recipe.checkpoint.keep]:
        if not newest.keeps(step_of(folder)):
            folder.rename(partial_name(folder, "old"))


def leftovers(run_dir: Path) -> list[Path]:
    return list((run_dir / "checkpoints").glob(PARTIAL_PATTERN))


def remove_leftovers(run_dir: Path) -> None:
    for leftover in leftovers(run_dir):
        shutil.rmtree(leftover, ignore_errors=True)


def set_aside(folder: Path) -> Path:
    """Frees a damaged checkpoint's name, and keeps its files."""
    names = (folder.with_name(f"damaged-{number}-{folder.name}") for number in itertools.count(1))
    return folder.rename(next(name for name in names if not name.exists()))
