"""Writes an export: the weights and their config, and beside them the tokenizer, the code and the card."""

import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from did_megatron import core
from did_megatron.checkpoints.huggingface.source import INDEX_FILE, WHOLE_FILE
from did_megatron.checkpoints.loading import load_weights
from did_megatron.checkpoints.tensors import write_tensors
from did_megatron.checkpoints.weights import ExportInfo, Weights
from did_megatron.core.model import Transformer
from did_megatron.data_pipeline.files import StoredFile, partial_name, publish
from did_megatron.errors import InputError
from did_megatron.exporting.model_card import write_card
from did_megatron.exporting.tokenizer_files import write_tokenizer_files
from did_megatron.objectives import family_of, objective_for
from did_megatron.ops.kernels import Kernels
from did_megatron.tensor_shards import placements_of

_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
_ENTRY = Path(__file__).with_name("modeling_did.py")
CODE_FILES = [_ENTRY, *(path for path in Path(core.__file__).parent.glob("*.py") if path.stem != "__init__")]


class _Config(ExportInfo):
    """An export's config, with the keys that only transformers reads."""

    model_type: str = "did"
    architectures: tuple[str, ...] = ("DidModel",)
    auto_map: dict[str, str]
    dtype: str
    tie_word_embeddings: bool
    resolved: dict[str, Any]  # the core's configs


def export(weights: Weights, out: Path, precision: str, shard_gb: float) -> None:
    """Writes an export, which appears whole or not at all."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use: --out takes a new or empty folder")
    if not shard_gb > 0:
        raise InputError(f"--shard-gb must be above 0, not {shard_gb:g}")
    recipe, tokenizer = weights.recipe, weights.open_tokenizer()
    objective = objective_for(recipe, tokenizer.info.vocab_size, tokenizer.info.separator)
    network = Transformer(objective.architecture, Kernels())
    load_weights(weights, [network])
    network.to(getattr(torch, _DTYPES[precision]))
    tensors = {
        placement.name: parameter.detach()[: placement.shape[0]] for parameter, placement in placements_of(network)
    }

    partial = partial_name(out, os.urandom(4).hex())
    partial.mkdir(parents=True)
    try:
        info = _Config(
            model=recipe.model,
            objective=recipe.objective,
            objective_family=family_of(recipe),
            mode=recipe.data.mode,
            seq_len=recipe.data.seq_len,
            long_documents=recipe.data.long_documents,
            precision=recipe.train.precision,
            sample_grid=recipe.eval.sample_grid,
            tokenizer=write_tokenizer_files(
                tokenizer, recipe.data.seq_len, weights.source_adds_bos is not False, partial
            ),
            source_adds_bos=weights.source_adds_bos,
            progress=weights.progress,
            weights=weights.kind,
            tensors=_write_weights(tensors, shard_gb * 1e9, partial),
            auto_map={"AutoConfig": f"{_ENTRY.stem}.DidConfig", "AutoModel": f"{_ENTRY.stem}.DidModel"},
            dtype=_DTYPES[precision],
            tie_word_embeddings=recipe.model.tied_embeddings,
            resolved={"architecture": asdict(objective.architecture), "objective": asdict(objective.config)},
        )
        info.write(partial)
        for path in CODE_FILES:
            shutil.copyfile(path, partial / path.name)
        write_card(weights, info, objective, precision, partial)
        publish(partial, out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_weights(tensors: dict[str, Tensor], limit: float, folder: Path) -> list[StoredFile]:
    """Writes one file, or several and their index, under transformers' names."""
    shards = list(_shards_of(tensors, limit))
    if len(shards) == 1:
        return [write_tensors(folder / WHOLE_FILE, tensors)]
    files = {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in files.items() for name in shard},
    }
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=1) + "\n")
    return [write_tensors(folder / file, shard) for file, shard in files.items()]


def _shards_of(tensors: dict[str, Tensor], limit: float) -> Iterator[dict[str, Tensor]]:
    shard, size = dict[str, Tensor](), 0
    for name, tensor in tensors.items():
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor, size + tensor.nbytes
    yield shard
