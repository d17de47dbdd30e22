"""Writes an export: the weights and their config, and beside them the tokenizer, the code and the card."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards
from tokenizers.processors import TemplateProcessing

from did_megatron import core
from did_megatron.checkpoints.averaging import earlier_weights, load_mean
from did_megatron.checkpoints.huggingface.source import INDEX_FILE
from did_megatron.checkpoints.huggingface.tokenizer import CONFIG_FILE, TEMPLATE_FILE
from did_megatron.checkpoints.loading import load_weights
from did_megatron.checkpoints.tensors import write_tensors
from did_megatron.checkpoints.weights import ExportInfo, Weights
from did_megatron.core.model import Transformer
from did_megatron.data_pipeline.chat import DEFAULT_TEMPLATE
from did_megatron.data_pipeline.files import StoredFile, partial_name, publish
from did_megatron.data_pipeline.tokenizer import FILE, Tokenizer, TokenizerInfo
from did_megatron.devices import DTYPES
from did_megatron.errors import InputError
from did_megatron.exporting.model_card import shareable, write_card
from did_megatron.objectives import family_of, objective_for
from did_megatron.ops.kernels import Kernels
from did_megatron.tensor_shards import placements_of

_ENTRY = Path(__file__).with_name("modeling_did.py")
_CODE_FILES = [_ENTRY, *(path for path in Path(core.__file__).parent.glob("*.py") if path.stem != "__init__")]


class _Config(ExportInfo):
    """An export's config, with the keys that only transformers reads."""

    model_type: str = "did"
    architectures: tuple[str, ...] = ("DidModel",)
    auto_map: dict[str, str]
    dtype: str
    tie_word_embeddings: bool
    resolved: dict[str, Any]  # the core's configs


def export(weights: Weights, out: Path, precision: str, shard_gb: float, average: int = 1) -> ExportInfo:
    """Writes an export, which appears whole or not at all. It is the mean of `average` checkpoints, up to this one."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use: --out takes a new or empty folder")
    if not shard_gb > 0:
        raise InputError(f"--shard-gb must be above 0, not {shard_gb:g}")
    recipe = weights.recipe
    tokenizer = weights.tokenizer
    objective = objective_for(recipe, tokenizer.info.vocab_size, tokenizer.info.separator)
    network = Transformer(objective.architecture, Kernels())
    if earlier := earlier_weights(weights, average):
        load_mean([*earlier, weights], network)
    else:
        load_weights(weights, [network])
    network.to(DTYPES[precision])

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
            tokenizer=_write_tokenizer(tokenizer, weights, partial),
            source_adds_bos=weights.source_adds_bos,
            progress=weights.progress,
            weights=weights.kind,
            averaged_steps=[one.progress.step for one in (*earlier, weights)] if earlier else None,
            tensors=_write_weights(network, int(min(shard_gb, 1e6) * 1e9), partial),
            auto_map={"AutoConfig": f"{_ENTRY.stem}.DidConfig", "AutoModel": f"{_ENTRY.stem}.DidModel"},
            dtype=str(DTYPES[precision]).removeprefix("torch."),
            tie_word_embeddings=recipe.model.tied_embeddings,
            resolved={"architecture": asdict(objective.architecture), "objective": asdict(objective.config)},
        )
        info.write(partial)
        for path in _CODE_FILES:
            shutil.copyfile(path, partial / path.name)
        write_card(weights, info, objective, precision, partial)
        publish(partial, out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return info


def _write_weights(network: Transformer, shard_bytes: int, folder: Path) -> list[StoredFile]:
    """Writes one file, or several and their index, under transformers' names. Padding rows are left out."""
    tensors = {place.name: parameter.detach()[: place.shape[0]] for parameter, place in placements_of(network)}
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=shard_bytes)
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=1) + "\n")
    shards = split.filename_to_tensors.items()
    return [write_tensors(folder / file, {name: tensors[name] for name in names}) for file, names in shards]


def _write_tokenizer(tokenizer: Tokenizer, weights: Weights, folder: Path) -> TokenizerInfo:
    """Writes the data's tokenizer byte for byte, and the files for `AutoTokenizer`. Returns the config's entry."""
    info = tokenizer.info
    tokenizer.store_in(folder)
    original = info.file and StoredFile.of((folder / FILE).rename(folder / "data_tokenizer.json"))
    backend = tokenizer.standalone_backend()
    bos, separator = map(backend.id_to_token, (info.bos, info.separator))
    single = ["$A"] if weights.source_adds_bos is False else [bos, "$A"]
    backend.post_processor = TemplateProcessing(single=single, special_tokens=[(bos, info.bos)])
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos,
        "eos_token": separator,
        "pad_token": separator,
        "padding_side": "left",
        "model_max_length": weights.recipe.data.seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    (folder / FILE).write_text(backend.to_str(), encoding="utf-8")
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=1) + "\n")
    (folder / TEMPLATE_FILE).write_text(info.chat_template or DEFAULT_TEMPLATE, encoding="utf-8")
    return info.model_copy(update={"name": shareable(info.name), "file": original})
