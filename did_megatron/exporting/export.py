"""Writes an export: the weights and their config, and beside them the tokenizer, the code and the card."""

import contextlib
import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards
from tokenizers.processors import TemplateProcessing
from torch import Tensor

from did_megatron import core
from did_megatron.checkpoints.averaging import earlier_weights, load_mean
from did_megatron.checkpoints.exports import NATIVE_KEY, WRITER, ExportInfo
from did_megatron.checkpoints.huggingface.source import INDEX_FILE
from did_megatron.checkpoints.huggingface.tokenizer import CONFIG_FILE, GENERATION_FILE, TEMPLATE_FILE
from did_megatron.checkpoints.loading import load_weights
from did_megatron.checkpoints.tensors import write_tensors
from did_megatron.checkpoints.weights import Weights
from did_megatron.console import say
from did_megatron.core.model import Transformer
from did_megatron.data_pipeline.chat import DEFAULT_TEMPLATE, ChatFormat
from did_megatron.data_pipeline.files import StoredFile, partial_name, publish
from did_megatron.data_pipeline.readers import BadRecord
from did_megatron.data_pipeline.tokenizer import FILE, Tokenizer, TokenizerInfo
from did_megatron.devices import DTYPES
from did_megatron.errors import InputError
from did_megatron.exporting.model_card import shareable, write_card
from did_megatron.exporting.native import native_config, native_settings, native_tensors, obstacle
from did_megatron.objectives import family_of, objective_for
from did_megatron.objectives.base import Objective
from did_megatron.objectives.built_in import Causal
from did_megatron.ops.kernels import Kernels
from did_megatron.tensor_shards import placements_of

_ENTRY = Path(__file__).with_name("modeling_did.py")
_CODE_FILES = [_ENTRY, *(path for path in Path(core.__file__).parent.glob("*.py") if path.stem != "__init__")]


class _RemoteCodeConfig(ExportInfo):
    """An export's config, with the keys that only transformers reads."""

    model_type: str = "did"
    architectures: tuple[str, ...] = ("DidModel",)
    auto_map: dict[str, str]
    dtype: str
    tie_word_embeddings: bool
    vocab_size: int
    bos_token_id: int
    eos_token_id: list[int]
    pad_token_id: int


def export(
    weights: Weights, out: Path, precision: str, shard_gb: float, average: int = 1, remote_code: bool = False
) -> ExportInfo:
    """Writes an export, which appears whole or not at all. It is the mean of `average` checkpoints, up to this one."""
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use: --out takes a new or empty folder")
    if not shard_gb > 0:
        raise InputError(f"--shard-gb must be above 0, not {shard_gb:g}")
    recipe = weights.recipe
    tokenizer = weights.tokenizer
    objective = objective_for(recipe, tokenizer.info.vocab_size, tokenizer.info.separator)
    earlier = earlier_weights(weights, average)
    tensors = _whole_tensors(objective, [*earlier, weights], precision)
    is_native = type(objective) is Causal and not remote_code
    if is_native and (reason := obstacle(recipe.model, tensors)):
        say(f"this causal model goes with our code, and not as a class of transformers, since {reason}")
        is_native = False
    model = native_settings(recipe.model) if is_native else recipe.model
    tensors = native_tensors(model, tokenizer.info.vocab_size, tensors) if is_native else tensors

    partial = partial_name(out, os.urandom(4).hex())
    partial.mkdir(parents=True)
    try:
        info = ExportInfo(
            model=model,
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
            tensors=_write_weights(tensors, int(min(shard_gb, 1e6) * 1e9), partial),
            names_its_writer=True,
        )
        ids = _special_ids(tokenizer)
        shared = ids | {"dtype": str(DTYPES[precision]).removeprefix("torch.")}
        if is_native:
            fields = native_config(model, tokenizer.info.vocab_size, info.seq_len) | shared
            _write_json(partial / info.FILE, fields | {NATIVE_KEY: info.to_content()})
        else:
            _write_remote_code(info, objective, shared, partial)
        _write_json(partial / GENERATION_FILE, ids | {"do_sample": True} | ({"top_k": 0} if is_native else {}))
        write_card(weights, info, objective, precision, is_native, partial)
        publish(partial, out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return info


def _whole_tensors(objective: Objective, checkpoints: list[Weights], precision: str) -> dict[str, Tensor]:
    """The mean of some weights, by name. Padding rows are left out."""
    network = Transformer(objective.architecture, Kernels())
    if len(checkpoints) > 1:
        load_mean(checkpoints, network)
    else:
        load_weights(checkpoints[0], [network])
    network.to(DTYPES[precision])
    return {place.name: parameter.detach()[: place.shape[0]] for parameter, place in placements_of(network)}


def _write_remote_code(info: ExportInfo, objective: Objective, shared: dict[str, Any], folder: Path) -> None:
    classes = {"AutoConfig": "DidConfig", "AutoModel": "DidModel", "AutoModelForCausalLM": "DidModel"}
    resolved = {"architecture": asdict(objective.architecture), "objective": asdict(objective.config)}
    fields: dict[str, Any] = dict(info) | shared | {"resolved": resolved}
    config = _RemoteCodeConfig(
        **fields,
        auto_map={auto: f"{_ENTRY.stem}.{name}" for auto, name in classes.items()},
        tie_word_embeddings=info.model.tied_embeddings,
        vocab_size=info.tokenizer.vocab_size,
    )
    config.write(folder)
    for path in _CODE_FILES:
        shutil.copyfile(path, folder / path.name)


def _special_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """A text ends at the separator, at a stop token, or at the token that ends a turn."""
    info = tokenizer.info
    ends = [info.separator, *info.stops]
    with contextlib.suppress(InputError, BadRecord):  # a template that we cannot read may still serve there
        ends += ChatFormat(tokenizer).end_tokens if info.chat_template else []
    return {"bos_token_id": info.bos, "eos_token_id": list(dict.fromkeys(ends)), "pad_token_id": info.separator}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")


def _write_weights(tensors: dict[str, Tensor], shard_bytes: int, folder: Path) -> list[StoredFile]:
    """Writes one file, or several and their index, under transformers' names."""
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=shard_bytes)
    if split.is_sharded:
        _write_json(folder / INDEX_FILE, {"metadata": split.metadata, "weight_map": split.tensor_to_filename})
    shards = split.filename_to_tensors.items()
    return [write_tensors(folder / file, {name: tensors[name] for name in names}, WRITER) for file, names in shards]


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
    _write_json(folder / CONFIG_FILE, config)
    (folder / TEMPLATE_FILE).write_text(info.chat_template or DEFAULT_TEMPLATE, encoding="utf-8")
    return info.model_copy(update={"name": shareable(info.name), "file": original})
