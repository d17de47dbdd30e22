"""Finds a model's weights in a run, a checkpoint, an export or on the Hugging Face Hub."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from did_megatron.checkpoints.store import CheckpointInfo, Progress, checkpoint_meant_by, run_dir_of
from did_megatron.data_pipeline.files import Index, StoredFile
from did_megatron.data_pipeline.tokenizer import TokenizerInfo
from did_megatron.errors import InputError, first_line
from did_megatron.recipes.migrations import migrated_sections
from did_megatron.recipes.schema import MAX_SEQ_LEN, ModelSettings, ObjectiveSettings, Recipe

Kind = Literal["ema", "raw"]
_IN_CHECKPOINT = {"ema": "ema", "raw": "weights"}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)


class ExportInfo(Index):
    """An export's config.json. It holds only what inference needs, as a recipe names folders and servers."""

    FILE = "config.json"
    FORMAT = "did-megatron export"
    VERSION = 1

    model: ModelSettings
    objective: ObjectiveSettings
    mode: Literal["fixed", "variable"]
    seq_len: int = Field(ge=2, le=MAX_SEQ_LEN)
    long_documents: Literal["split", "truncate"]
    precision: Literal["bf16", "fp32"]
    tokenizer: TokenizerInfo
    progress: Progress
    weights: Kind
    tensors: list[StoredFile]

    @classmethod
    def migrated(cls, content: dict[str, Any]) -> dict[str, Any]:
        return content | migrated_sections({section: content.get(section) for section in ("model", "objective")})


@dataclass(frozen=True)
class Weights:
    """Where one set of a model's weights is, and what is needed to use them."""

    folder: Path
    recipe: Recipe
    tokenizer: TokenizerInfo
    progress: Progress
    kind: Kind
    files: list[StoredFile]
    run_id: str | None = None

    @property
    def run_dir(self) -> Path | None:
        return run_dir_of(self.folder) if self.run_id else None


def find_weights(
    name: str | os.PathLike[str], kind: str = "auto", fetches_files: bool = True, trust: bool = False
) -> Weights:
    """Finds weights of a kind: `ema`, `raw`, or `auto` for the first if there are any.

    The Hub can be asked for their description alone. With `trust`, their recipe may import the code that it names.
    """
    if kind not in ("auto", *_IN_CHECKPOINT):
        raise InputError(f"weights must be auto, ema or raw, not {kind!r}")
    path = Path(name).expanduser()
    if folder := checkpoint_meant_by(path):
        weights = _in_checkpoint(folder, kind)
    elif (path / ExportInfo.FILE).is_file():
        weights = _in_export(path)
    elif path.exists():
        raise InputError(f"{path} is not a checkpoint, an export, or a run folder with a checkpoint")
    elif is_hub_name(name):
        weights = _in_export(_download(str(name), fetches_files))
    else:
        raise InputError(f"{path} does not exist")
    if kind not in ("auto", weights.kind):
        raise InputError(f"{name} has no {kind} weights, only {weights.kind} ones")
    return replace(weights, recipe=weights.recipe.trusted()) if trust else weights


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    """Whether a name means a Hub repository. It is a mistyped path if it starts with `runs` or a folder here."""
    owner = str(name).partition("/")[0]
    return isinstance(name, str) and bool(_HUB_NAME.fullmatch(name)) and owner != "runs" and not Path(owner).exists()


def _in_checkpoint(folder: Path, wanted: str) -> Weights:
    info = CheckpointInfo.read(folder)
    kind: Kind = "ema" if wanted != "raw" and _IN_CHECKPOINT["ema"] in info.tensors else "raw"
    files = info.tensors.get(_IN_CHECKPOINT[kind], [])
    return Weights(folder, info.recipe, info.tokenizer, info.progress, kind, files, info.run_id)


def _in_export(folder: Path) -> Weights:
    info = ExportInfo.read(folder)
    data = {"train": ".", "mode": info.mode, "seq_len": info.seq_len, "long_documents": info.long_documents}
    sections = {"run": {"dir": "."}, "data": data, "train": {"precision": info.precision}}
    recipe = Recipe.model_validate(sections | {"model": info.model, "objective": info.objective})
    return Weights(folder, recipe, info.tokenizer, info.progress, info.weights, info.tensors)


def _download(name: str, fetches_files: bool) -> Path:
    """Downloads an export, config first, so that another kind of model is refused before its weights come."""
    from huggingface_hub import hf_hub_download

    repo, _, revision = name.partition("@")

    def fetch(file: str, revision: str) -> Path:
        try:
            return Path(hf_hub_download(repo, file, revision=revision or None))
        except Exception as error:  # the client's errors share no base class
            raise InputError(f"{name} does not exist here, and the Hub gave no {file}: {first_line(error)}") from None

    folder = (config := fetch(ExportInfo.FILE, revision)).parent
    info = ExportInfo.parse(config.read_bytes(), f"the {ExportInfo.FILE} of {name}")
    for stored in filter(None, [*info.tensors, info.tokenizer.file] if fetches_files else []):
        fetch(stored.name, folder.name)  # the folder is named after its commit
    return folder
