"""An export's index, and its files as we wrote them or as transformers has saved them again."""

import json
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import Field

from did_megatron.checkpoints.huggingface.config import PretrainedInfo, parse_config
from did_megatron.checkpoints.huggingface.source import Fetch, header_of, metadata_of, weight_files
from did_megatron.checkpoints.huggingface.tokenizer import TEMPLATE_FILE
from did_megatron.checkpoints.migrations import migrate_index
from did_megatron.checkpoints.progress import Progress
from did_megatron.checkpoints.tensors import TRANSFORMERS_PREFIX
from did_megatron.core.config import Architecture, BackboneSpec, Grid
from did_megatron.core.model import Transformer
from did_megatron.data_pipeline.chat import DEFAULT_TEMPLATE
from did_megatron.data_pipeline.files import Index, StoredFile
from did_megatron.data_pipeline.tokenizer import FILE, Tokenizer, TokenizerInfo
from did_megatron.errors import DamagedError, InputError
from did_megatron.recipes.schema import MAX_SEQ_LEN, ModelSettings, ObjectiveSettings, Recipe
from did_megatron.tensor_shards import placements_of

Kind = Literal["ema", "raw"]
NATIVE_KEY = "did_megatron"  # under which the config of one of transformers' own classes has our index
WRITER = {"format": "pt", "writer": "did-megatron"}  # the metadata of our weights' files


class ExportInfo(Index):
    """An export's config.json. It holds only what inference needs, since a recipe names folders and servers."""

    FILE = "config.json"
    FORMAT = "did-megatron export"
    VERSION = 1
    migrated = staticmethod(migrate_index)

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
    names_its_writer: bool = False  # whether those files have our metadata
    source_adds_bos: bool | None = Field(default=None, exclude_if=lambda adds: adds is None)
    averaged_steps: list[int] | None = Field(default=None, exclude_if=lambda steps: steps is None)
    resolved: dict[str, Any] | None = Field(default=None, exclude_if=lambda configs: configs is None)  # the core's
    _native: PretrainedInfo | None = None
    _is_saved_again: bool = False

    @property
    def native(self) -> PretrainedInfo | None:
        """What transformers reads in the config, if the model is of one of its own classes."""
        return self._native

    @property
    def origin(self) -> str:
        """Which checkpoints the weights are from."""
        if steps := self.averaged_steps:
            return f"the mean of steps {', '.join(map(str, steps[:-1]))} and {steps[-1]}"
        return f"step {self.progress.step:,}"

    @property
    def recipe(self) -> Recipe:
        data = {"train": ".", "mode": self.mode, "seq_len": self.seq_len, "long_documents": self.long_documents}
        sections = {"run": {"dir": "."}, "data": data, "model": self.model, "objective": self.objective}
        sections |= {"train": {"precision": self.precision}, "eval": {"sample_grid": self.sample_grid}}
        return Recipe.model_validate(sections)

    def open_files(self, fetch: Fetch, name: str) -> list[StoredFile]:
        """The weights' files. Ours keep their checksums. Another tool's have none, so their tensors are checked."""
        paths = weight_files(fetch, name) if self._is_saved_again else [fetch(one.name) for one in self.tensors]
        if not self._is_saved_again and all(map(self._is_ours, paths)):
            return self.tensors
        if not self._native:
            self._check_shapes(paths, name)
        return list(map(StoredFile.of, paths))

    def open_tokenizer(self, folder: Path, fetch: Fetch, name: str) -> Tokenizer:
        if not self._is_saved_again:
            if self.tokenizer.file:
                fetch(self.tokenizer.file.name)
            return Tokenizer.stored_in(folder, self.tokenizer)
        info = self.tokenizer
        if (path := _if_there(fetch, TEMPLATE_FILE)) and (text := path.read_text(encoding="utf-8")) != DEFAULT_TEMPLATE:
            info = info.model_copy(update={"chat_template": text})
        if info.file and not _if_there(fetch, info.file.name):  # the one for transformers has the same ids
            if not (path := _if_there(fetch, FILE)):
                raise InputError(f"{name} has no {FILE}: call the tokenizer's save_pretrained on that folder too")
            info = info.model_copy(update={"file": StoredFile.of(path)})
        return Tokenizer.stored_in(folder, info)

    def _is_ours(self, path: Path) -> bool:
        """Our earlier files have no metadata, and what transformers writes always has some."""
        try:
            metadata = metadata_of(path)
        except DamagedError:  # its checksum will say how
            return True
        return "writer" in metadata or not (metadata or self.names_its_writer) or not (self.resolved or self._native)

    def _check_shapes(self, paths: list[Path], name: str) -> None:
        try:
            with torch.device("meta"):
                network = Transformer(Architecture.from_dict((self.resolved or {})["architecture"]))
        except (KeyError, TypeError, ValueError) as error:
            raise DamagedError(f"the {self.FILE} of {name} is damaged, in `resolved`: {error!r}") from None
        shapes = {placement.name: list(placement.shape) for _, placement in placements_of(network)}
        for key, (_, shape) in (pair for path in paths for pair in header_of(path).items()):
            if ".base_layer." in key or ".lora_" in key:
                raise InputError(f"{name} has adapters that are not merged: save what merge_and_unload() returns")
            if (expected := shapes.get(key.removeprefix(TRANSFORMERS_PREFIX))) != shape:
                place = f"implies {expected}" if expected else "has no place for it"
                raise InputError(f"{name} has the tensor {key} as {shape}, and its {self.FILE} {place}")


def read_config(text: bytes, name: str) -> ExportInfo | PretrainedInfo:
    """What a config.json describes: an export, or a causal model of transformers' that we did not write."""
    path = f"{name}/{ExportInfo.FILE}"
    try:
        fields = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        fields = {}  # the index's own parser says what is wrong
    is_saved_again = "transformers_version" in fields  # we never write that key
    if not (native := parse_config(text, name)):
        info = ExportInfo.parse(text, path, verifies=not is_saved_again)
    elif NATIVE_KEY not in fields:
        return native
    else:
        info = ExportInfo.parse(json.dumps(fields[NATIVE_KEY]).encode(), path)
        if (_network(info.model), info.tokenizer.vocab_size) != (_network(native.model), native.vocab_size):
            if is_saved_again:  # it has been changed there, and is now theirs
                return native
            raise DamagedError(f"{path} is damaged: its own keys and those under {NATIVE_KEY} describe two models")
    info._native = native
    info._is_saved_again = is_saved_again
    return info


def _network(model: ModelSettings) -> Architecture:
    """What a model computes, without the keys that only training reads."""
    unread = {"dropout": 0, "base_width": None, "time_width": 1, "norm_bias": None}
    return model.model_copy(update=unread).architecture(1, 2, BackboneSpec())


def _if_there(fetch: Fetch, name: str) -> Path | None:
    try:
        return fetch(name)
    except InputError:
        return None
