"""Checkpoint folders: what describes one, and where they lie in a run. docs/formats.md describes the format."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from data_pipeline.errors import InputError
from data_pipeline.files import PARTIAL_PATTERN, Index, StoredFile
from data_pipeline.tokenizer import Tokenizer, TokenizerInfo
from did_megatron.recipes.schema import Recipe


class Progress(BaseModel):
    """How far a run has come, over all ranks."""

    step: int = 0
    sequences: int = 0  # also the position in the data stream
    clean_tokens: int = 0
    flops: float = 0.0


class CheckpointInfo(Index):
    FILE = "checkpoint.json"
    FORMAT = "did-megatron checkpoint"
    VERSION = 1

    run_id: str
    recipe: Recipe
    tokenizer: TokenizerInfo
    data_fingerprint: str
    progress: Progress
    tensors: dict[str, list[StoredFile]] = Field(default_factory=dict)  # by kind: weights, ema and Adam's moments


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    info: CheckpointInfo

    @classmethod
    def at(cls, folder: Path) -> "Checkpoint":
        return cls(folder, CheckpointInfo.read(folder))

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.stored_in(self.folder, self.info.tokenizer)


def folder_for(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


def checkpoint_folders(run_dir: Path) -> list[Path]:
    """Oldest first."""
    folders = [path for path in (run_dir / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")))


def find_checkpoint(path: Path) -> Checkpoint:
    if (path / CheckpointInfo.FILE).is_file():
        return Checkpoint.at(path)
    if folders := checkpoint_folders(path):
        return Checkpoint.at(folders[-1])
    found = "is not a checkpoint or a run folder with one" if path.exists() else "does not exist"
    raise InputError(f"{path} {found}")


def prune(run_dir: Path, keep: int) -> None:
    """Removes all but the newest checkpoints, and whatever a killed save left behind."""
    for folder in checkpoint_folders(run_dir)[:-keep]:
        folder.rename(folder.with_name(f".{folder.name}.partial"))  # so that half of one is never seen
    for leftover in (run_dir / "checkpoints").glob(PARTIAL_PATTERN):
        shutil.rmtree(leftover, ignore_errors=True)
