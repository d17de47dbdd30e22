"""Finds the tokenizer for `did prepare --tokenizer`, which may also name prepared data, a run or an export."""

from functools import partial
from pathlib import Path

from did_megatron.checkpoints.huggingface.tokenizer import CONFIG_FILE, resolve_tokenizer, tokenizer_folder
from did_megatron.checkpoints.store import checkpoint_meant_by
from did_megatron.console import say
from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.files import existing_file
from did_megatron.data_pipeline.locations import is_url
from did_megatron.data_pipeline.remote import Access
from did_megatron.data_pipeline.shards import Manifest
from did_megatron.data_pipeline.tokenizer import FILE, Tokenizer
from did_megatron.errors import InputError


def find_tokenizer(name: str) -> Tokenizer:
    path = Path(name).expanduser()
    if name == "bytes":
        return Tokenizer.named(name)
    if is_url(name) or (path / Manifest.FILE).is_file():
        return Dataset(name, Access(cache_gib=0, say=say)).tokenizer
    return _tokenizer_of_model(name, path)


def _tokenizer_of_model(name: str, path: Path) -> Tokenizer:
    # These import torch, which `did prepare --help` should not wait for.
    from did_megatron.checkpoints.authors import local_model
    from did_megatron.checkpoints.exports import ExportInfo, read_config
    from did_megatron.checkpoints.weights import find_weights

    if checkpoint_meant_by(path):
        return find_weights(path).tokenizer
    if theirs := local_model(path):
        return theirs.open_tokenizer()
    if path.suffix.lower() == ".json" and not path.exists():
        raise InputError(f"--tokenizer {name}: no such file")
    folder = tokenizer_folder(name)
    if (config := folder / ExportInfo.FILE).is_file() and ExportInfo.FORMAT.encode() in config.read_bytes():
        # An export also holds the tokenizer that it was made from.
        info = read_config(config.read_bytes(), str(folder))
        if isinstance(info, ExportInfo):
            return info.open_tokenizer(folder, partial(existing_file, folder), name)
    if path.is_dir() and not any((path / file).is_file() for file in (FILE, CONFIG_FILE, ExportInfo.FILE)):
        raise InputError(
            f"--tokenizer {name} has no {FILE} (save_pretrained in transformers writes one), "
            "and is not prepared data, an export or a run with a checkpoint"
        )
    return resolve_tokenizer(name, folder)
