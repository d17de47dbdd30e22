"""Checkpoint folders: what describes one, and where they lie in a run. docs/formats.md describes the format."""

import itertools
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from data_pipeline.files import PARTIAL_PATTERN, Index, StoredFile, partial_name
from data_pipeline.tokenizer import TokenizerInfo
from did_megatron.recipes.schema import CheckpointSettings, Recipe


class Progress(BaseModel):
    """How far a run has come, over all ranks."""

    step: int = 0
    sequences: int = 0  # also the position in the data stream
    clean_tokens: int = 0
    flops: float = 0.0


class Health(BaseModel):
    """What decides whether a step is skipped, and whether the run goes on."""

    skipped_steps: int = 0
    bad_streak: int = 0  # the latest steps in a row that were not finite
    mean_grad_norm: float = 0.0


class CheckpointInfo(Index):
    FILE = "checkpoint.json"
    FORMAT = "did-megatron checkpoint"
    VERSION = 1

    run_id: str
    recipe: Recipe
    tokenizer: TokenizerInfo
    data_fingerprint: str
    progress: Progress
    health: Health = Health()
    tensors: dict[str, list[StoredFile]] = Field(default_factory=dict)  # by kind: weights, ema and Adam's moments


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    info: CheckpointInfo

    @classmethod
    def at(cls, folder: Path) -> "Checkpoint":
        return cls(folder, CheckpointInfo.read(folder))


def folder_for(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """Oldest first."""
    folders = [path for path in (run_dir / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=step_of)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def prune(run_dir: Path, settings: CheckpointSettings) -> None:
    """Turns the checkpoints that are no longer wanted into leftovers, so that half of one is never seen."""
    for folder in checkpoint_folders(run_dir)[: -settings.keep]:
        if not settings.keep_every or step_of(folder) % settings.keep_every:
            folder.rename(partial_name(folder, "old"))


def remove_leftovers(run_dir: Path) -> None:
    for leftover in (run_dir / "checkpoints").glob(PARTIAL_PATTERN):
        shutil.rmtree(leftover, ignore_errors=True)


def set_aside(folder: Path) -> Path:
    """Frees a damaged checkpoint's name, and keeps its files."""
    names = (folder.with_name(f"damaged-{number}-{folder.name}") for number in itertools.count(1))
    return folder.rename(next(name for name in names if not name.exists()))
