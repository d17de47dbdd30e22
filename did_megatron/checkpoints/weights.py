"""Finds a model's weights: a run's, a checkpoint's, an export's or a transformers model's, here or on the Hub."""

import os
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from did_megatron.checkpoints.huggingface.family import Family
from did_megatron.checkpoints.huggingface.source import Fetch, StoredTensor, family_of, stored_tensors
from did_megatron.checkpoints.huggingface.tokenizer import resolve_tokenizer
from did_megatron.checkpoints.store import CheckpointInfo, Progress, checkpoint_meant_by, run_dir_of
from did_megatron.core.config import Grid
from did_megatron.data_pipeline.files import Index, StoredFile, existing_file
from did_megatron.data_pipeline.tokenizer import Tokenizer, TokenizerInfo
from did_megatron.errors import InputError, first_line
from did_megatron.recipes.migrations import migrated_sections, objective_name_in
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
    objective_family: str
    mode: Literal["fixed", "variable"]
    seq_len: int = Field(ge=2, le=MAX_SEQ_LEN)
    long_documents: Literal["split", "truncate"]
    precision: Literal["bf16", "fp32"]
    sample_grid: Grid = "uniform"
    tokenizer: TokenizerInfo
    progress: Progress
    weights: Kind
    tensors: list[StoredFile]
    source_adds_bos: bool | None = Field(default=None, exclude_if=lambda adds: adds is None)

    @classmethod
    def migrated(cls, content: dict[str, Any]) -> dict[str, Any]:
        sections = migrated_sections({section: content.get(section) for section in ("model", "objective")})
        return {"objective_family": objective_name_in(sections)} | content | sections


@dataclass(frozen=True)
class Weights:
    """Where one set of a model's weights is, and what is needed to use them."""

    folder: Path
    recipe: Recipe
    tokenizer: TokenizerInfo
    progress: Progress
    kind: Kind
    files: list[StoredFile]
    objective_family: str
    run_id: str | None = None
    # Whether a transformers model reads a BOS before a text. None for one that we trained, which always does.
    source_adds_bos: bool | None = None

    @property
    def run_dir(self) -> Path | None:
        return run_dir_of(self.folder) if self.run_id else None

    def open_tokenizer(self) -> Tokenizer:
        return Tokenizer.stored_in(self.folder, self.tokenizer)

    def check_files(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks the files against their checksums, or one rank's share of them."""
        for stored in self.files[rank::ranks]:
            stored.intact_in(self.folder)


@dataclass(frozen=True, kw_only=True)
class PretrainedWeights(Weights):
    """A transformers model, described as a causal model of ours."""

    name: str
    family: Family
    tensors: list[StoredTensor]
    resolved_tokenizer: Tokenizer

    def open_tokenizer(self) -> Tokenizer:
        return self.resolved_tokenizer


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
        weights = _described_by_config(str(name), partial(existing_file, path), fetches_files)
    elif path.exists():
        raise InputError(
            f"{path} is not a checkpoint, an export, a transformers model, or a run folder with a checkpoint"
        )
    elif is_hub_name(name):
        weights = _described_by_config(str(name), _HubFiles(str(name)), fetches_files)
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
    return Weights(folder, info.recipe, info.tokenizer, info.progress, kind, files, info.objective_family, info.run_id)


def _described_by_config(name: str, fetch: Fetch, fetches_files: bool) -> Weights:
    """Reads the config first, so that another kind of model is refused before its weights are downloaded."""
    config = fetch(ExportInfo.FILE)
    if family := family_of(config.read_bytes(), name):
        return _pretrained(name, config.parent, family, fetch, fetches_files)
    info = ExportInfo.parse(config.read_bytes(), f"{name}/{ExportInfo.FILE}")
    for stored in filter(None, [*info.tensors, info.tokenizer.file] if fetches_files else []):
        fetch(stored.name)
    data = {"mode": info.mode, "seq_len": info.seq_len, "long_documents": info.long_documents}
    recipe = _recipe_for_inference(info.model, info.objective, data, info.precision)
    recipe = recipe.changed({"eval.sample_grid": info.sample_grid})
    weights = Weights(
        config.parent, recipe, info.tokenizer, info.progress, info.weights, info.tensors, info.objective_family
    )
    return replace(weights, source_adds_bos=info.source_adds_bos)


def _pretrained(name: str, folder: Path, family: Family, fetch: Fetch, fetches_files: bool) -> PretrainedWeights:
    tensors = stored_tensors(family, fetch, name) if fetches_files else []
    tokenizer = resolve_tokenizer(name)
    seq_len = max(2, min(family.longest(), family.window() or MAX_SEQ_LEN, MAX_SEQ_LEN))
    recipe = _recipe_for_inference(family.settings(), ObjectiveSettings(name="causal"), {"seq_len": seq_len}, "fp32")
    return PretrainedWeights(
        folder=folder,
        recipe=recipe,
        tokenizer=tokenizer.info,
        progress=Progress(),
        kind="raw",
        files=[],
        objective_family="causal",
        source_adds_bos=tokenizer.adds_bos,
        name=name,
        family=family,
        tensors=tensors,
        resolved_tokenizer=tokenizer,
    )


def _recipe_for_inference(
    model: ModelSettings, objective: ObjectiveSettings, data: dict[str, Any], precision: str
) -> Recipe:
    sections = {"run": {"dir": "."}, "data": {"train": ".", **data}, "train": {"precision": precision}}
    return Recipe.model_validate(sections | {"model": model, "objective": objective})


class _HubFiles:
    """Downloads files of `OWNER/NAME[@REVISION]`, all from the commit that the first came from."""

    def __init__(self, name: str) -> None:
        self._name, (self._repo, _, self._revision) = name, name.partition("@")

    def __call__(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        try:
            path = Path(hf_hub_download(self._repo, file, revision=self._revision or None))
        except Exception as error:  # the client's errors share no base class
            raise InputError(
                f"{self._name} does not exist here, and the Hub gave no {file}: {first_line(error)}"
            ) from None
        self._revision = path.parent.name  # the folder is named after its commit
        return path
