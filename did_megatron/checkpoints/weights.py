"""Finds a model's weights: in a run, a checkpoint, a mirror, an export or a transformers model, here or on the Hub."""

import os
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from did_megatron.checkpoints import authors
from did_megatron.checkpoints.authors import AuthorsInfo
from did_megatron.checkpoints.exports import ExportInfo, Kind, read_config
from did_megatron.checkpoints.huggingface.config import PretrainedInfo
from did_megatron.checkpoints.huggingface.source import Fetch, find_tensors
from did_megatron.checkpoints.huggingface.tokenizer import resolve_tokenizer
from did_megatron.checkpoints.mirror.cache import CachedCheckpoint
from did_megatron.checkpoints.progress import Progress
from did_megatron.checkpoints.store import CheckpointInfo, checkpoint_meant_by, run_dir_of
from did_megatron.checkpoints.tensors import Read, pretrained_shards, stored_shards
from did_megatron.data_pipeline.files import StoredFile, existing_file
from did_megatron.data_pipeline.locations import is_url
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError, first_line
from did_megatron.recipes.schema import Recipe
from did_megatron.tensor_shards import TensorShard

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)

ModelInfo = CheckpointInfo | ExportInfo | PretrainedInfo | AuthorsInfo


@dataclass(frozen=True)
class Weights:
    """Where one set of a model's weights is stored, and what is needed to use them."""

    folder: Path
    recipe: Recipe
    objective_family: str
    tokenizer: Tokenizer
    progress: Progress = field(default_factory=Progress)
    kind: Kind = "raw"
    files: list[StoredFile] = field(default_factory=list)
    run_id: str | None = None
    # Whether a transformers model reads a BOS before a text. None for a model that we trained, which always does.
    source_adds_bos: bool | None = None
    url: str | None = None  # of the mirror, if `folder` is only a copy in the cache
    reader: Read | None = None  # for files that are not in our layout
    absent: tuple[str, ...] = ()  # the endings of the names of tensors that such files lack, which are zero

    @property
    def run_dir(self) -> Path | None:
        return run_dir_of(self.folder) if self.run_id and not self.url else None

    @property
    def known_ids(self) -> int:
        """The number of ids that have a row in the stored embedding."""
        return self.tokenizer.info.vocab_size

    def read(self, names: Container[str]) -> Iterator[TensorShard]:
        """The stored shards of the tensors with these names."""
        return self.reader(names) if self.reader else stored_shards(self.folder, self.files, names)

    def check_files(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks the files against their checksums, or one rank's share of the files."""
        for stored in self.files[rank::ranks]:
            stored.intact_in(self.folder)


@dataclass(frozen=True, kw_only=True)
class PretrainedWeights(Weights):
    """A transformers model, described as a causal model of ours."""

    info: PretrainedInfo

    @property
    def known_ids(self) -> int:
        return min(super().known_ids, self.info.vocab_size)


def find_weights(name: str | os.PathLike[str], kind: str = "auto", trust: bool = False) -> Weights:
    """Finds the `ema` or `raw` weights; `auto` prefers `ema`. With `trust`, their recipe may import outside code."""
    if kind not in ("auto", "ema", "raw"):
        raise InputError(f"weights must be auto, ema or raw, not {kind!r}")
    folder, info, fetch = find_model(name)
    weights: Weights
    common = (folder, info.recipe.trusted() if trust else info.recipe, info.objective_family)
    if isinstance(info, PretrainedInfo):
        reader = partial(pretrained_shards, find_tensors(info, fetch, str(name)))
        tokenizer = resolve_tokenizer(str(name))
        weights = PretrainedWeights(*common, tokenizer, source_adds_bos=tokenizer.adds_bos, reader=reader, info=info)
    elif isinstance(info, ExportInfo):
        files = info.open_files(fetch, str(name))
        tokenizer = info.open_tokenizer(folder, fetch, str(name))
        weights = Weights(*common, tokenizer, info.progress, info.weights, files, None, info.source_adds_bos)
        if info.native:
            reader = partial(pretrained_shards, find_tensors(info.native, fetch, str(name)))
            weights = replace(weights, reader=reader, absent=("pins.weight",))
    elif isinstance(info, AuthorsInfo):
        found: Kind = "ema" if kind != "raw" and info.has_ema else "raw"
        weights = Weights(*common, info.open_tokenizer(), Progress(step=info.step), found)
        weights = replace(weights, reader=partial(info.shards, found), absent=info.absent)
    else:
        found = "ema" if kind != "raw" and "ema" in info.tensors else "raw"
        files = info.tensors.get("ema" if found == "ema" else "weights", [])
        for stored in files:
            fetch(stored.name)
        tokenizer = Tokenizer.stored_in(folder, info.tokenizer)
        url = str(name) if is_url(str(name)) else None
        weights = Weights(*common, tokenizer, info.progress, found, files, info.run_id, url=url)
    if kind not in ("auto", weights.kind):
        raise InputError(f"{name} has no {kind} weights, only {weights.kind} ones")
    return weights


def find_model(name: str | os.PathLike[str]) -> tuple[Path, ModelInfo, Fetch]:
    """Returns a model's folder, its index, and a function that fetches its other files. No weight is read."""
    if is_url(str(name)):
        cached = CachedCheckpoint.at(str(name))
        return cached.folder, cached.info, cached.fetch
    path = Path(name).expanduser()
    if folder := checkpoint_meant_by(path):
        return folder, CheckpointInfo.read(folder), partial(existing_file, folder)
    fetch: Fetch = partial(existing_file, path)
    if theirs := authors.local_model(path):
        return theirs.file.parent, theirs, fetch
    if is_hub_name(name):
        path = _download(str(name), str(name).partition("@")[2] or None, ExportInfo.FILE).parent
        fetch = partial(_download, str(name), path.name)  # the folder is named after its commit
    elif (path / "adapter_config.json").is_file() and not (path / ExportInfo.FILE).is_file():
        raise InputError(f"{path} holds only an adapter: save what PEFT's merge_and_unload() returns")
    elif not (path / ExportInfo.FILE).is_file():
        kinds = "a checkpoint, an export, a transformers model, or a run folder with a checkpoint"
        raise InputError(f"{path} is not {kinds}" if path.exists() else f"{path} does not exist")
    text = (path / ExportInfo.FILE).read_bytes()
    return path, authors.hub_model(text, fetch, str(name)) or read_config(text, str(name)), fetch


def is_hub_name(name: str | os.PathLike[str]) -> bool:
    """Whether a name means a Hub repository. One that starts with `runs` or with a local folder is a path."""
    owner = str(name).partition("/")[0]
    return isinstance(name, str) and bool(_HUB_NAME.fullmatch(name)) and owner != "runs" and not Path(owner).exists()


def _download(name: str, revision: str | None, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name.partition("@")[0], file, revision=revision))
    except Exception as error:  # the client's errors share no base class
        raise InputError(f"{name} does not exist here, and the Hub gave no {file}: {first_line(error)}") from None
