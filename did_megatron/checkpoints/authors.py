"""Reads the checkpoints of the DID paper's own code (FMD-NEXT/DID), and of RADD (ML-GSAI/RADD)."""

import json
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from did_megatron.checkpoints.huggingface.source import WHOLE_FILE, Fetch, Target, qkv_blocks
from did_megatron.checkpoints.huggingface.tokenizer import resolve_tokenizer
from did_megatron.core.config import TIME_FEATURES
from did_megatron.data_pipeline.tokenizer import FILE, Tokenizer
from did_megatron.errors import DamagedError, InputError, first_line
from did_megatron.recipes.keys import explain
from did_megatron.recipes.schema import MAX_SEQ_LEN, ModelSettings, Recipe
from did_megatron.tensor_shards import TensorShard

_LATEST = "checkpoints-meta/checkpoint.pth"
_CONFIGS = (".hydra/config.yaml", "config.yaml")
_TOKENIZERS = {50_257: "openai-community/gpt2", 30_522: "google-bert/bert-base-uncased"}
_EMBEDDING = "vocab_embed.embedding"
_HEAD = "output_layer.linear.weight"
_RATE_HEAD = "output_layer.linear2"
_BUFFER = "rotary_emb.inv_freq"
_BASE = 10_000.0  # of RoPE


class _Model(BaseModel):
    hidden_size: int = Field(ge=2)
    n_blocks: int = Field(ge=1, le=10_000)
    n_heads: int = Field(ge=1)
    length: int = Field(ge=2, le=MAX_SEQ_LEN)
    name: str = ""
    cond_dim: int = 128
    dropout: float = 0.0


class _Config(BaseModel):
    """The keys of their Hydra config that decide what a model computes."""

    tokens: int
    model: _Model
    final_layer: str | None = None
    dummy_class: bool = False
    scaled_rope: bool = False
    tie_weight: bool = False
    gpt_dir: str | None = None
    bert_dir: str | None = None
    noise: dict[str, Any] = Field(default_factory=dict)
    training: dict[str, Any] = Field(default_factory=dict)


@dataclass(frozen=True)
class AuthorsInfo:
    """One of their models, described as one of ours."""

    file: Path
    recipe: Recipe
    tokenizer_name: str
    vocab_size: int
    step: int
    has_ema: bool
    is_did: bool  # or else RADD

    @property
    def objective_family(self) -> str:
        return self.recipe.objective.name

    def open_tokenizer(self) -> Tokenizer:
        tokenizer = resolve_tokenizer(self.tokenizer_name)
        if (size := tokenizer.info.vocab_size) != self.vocab_size:
            raise InputError(f"{self.file} has {self.vocab_size:,} tokens, and {self.tokenizer_name} has {size:,}")
        return tokenizer

    @property
    def absent(self) -> tuple[str, ...]:
        """The endings of the names of our tensors that they lack, which stay zero."""
        return ("pins.weight", "norm.bias") if self.recipe.data.mode == "variable" else ("pins.weight",)

    def shards(self, kind: str, names: Container[str]) -> Iterator[TensorShard]:
        tensors = _Stored.read(self.file).tensors(kind, self.recipe.model.tied_embeddings)
        for key, target in _targets(self):
            if target.name in names:
                values = tensors[key].reshape(len(tensors[key]), -1)
                yield from (TensorShard(target.name, row, 0, values[rows]) for rows, row in target.row_blocks)


def local_model(path: Path) -> AuthorsInfo | None:
    """The model in one of their run folders or .pth files. None if the path is neither."""
    file = path if path.suffix in (".pth", ".pt") else next(filter(Path.is_file, _files_in(path)), None)
    if not file or not file.is_file():
        return None
    places = (folder / name for folder in file.absolute().parents[:2] for name in _CONFIGS)
    if not (config := next(filter(Path.is_file, places), None)):
        raise InputError(
            f"{file} needs the Hydra config of its run, as .hydra/config.yaml in its folder or the one above"
        )
    try:
        fields = yaml.safe_load(config.read_bytes()) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise DamagedError(f"{config} is damaged: {first_line(error)}") from None
    return _describe(fields, file, str(config), file.absolute().parents[:2])


def _files_in(folder: Path) -> list[Path]:
    return [folder / _LATEST, folder / Path(_LATEST).name]


def hub_model(text: bytes, fetch: Fetch, name: str) -> AuthorsInfo | None:
    """The model whose config.json this is, as their `save_pretrained` writes it. None if it is another kind."""
    try:
        fields = json.loads(text)
        fields = fields.get("config", fields)  # newer versions of the Hub's client nest it
        is_theirs = "tokens" in fields and "n_blocks" in fields["model"]
    except (ValueError, RecursionError, AttributeError, KeyError, TypeError):
        return None
    if not is_theirs:
        return None
    file = fetch(WHOLE_FILE)
    return _describe(fields, file, f"the config.json of {name}", (file.parent,))


def _describe(fields: Any, file: Path, source: str, folders: Sequence[Path]) -> AuthorsInfo:
    """The tensors say which of the three networks it is, and the config must agree with them."""
    stored = _Stored.read(file)
    has_time = "sigma_map.mlp.0.weight" in stored.raw
    try:
        config = _Config.model_validate(fields)
        # Their code trains RADD under the same config as DID, and goes by the model's name.
        is_named_did = bool(config.final_layer) and "radd" not in config.model.name.lower()
        is_did = is_named_did or f"{_RATE_HEAD}.weight" in stored.raw
        _refuse_others(config, is_did, has_time)
        width = config.model.hidden_size
        model = ModelSettings(
            layers=config.model.n_blocks,
            width=width,
            heads=config.model.n_heads,
            mlp_width=int(3.5 * width) if has_time else None,
            time_width=config.model.cond_dim,
            dropout=config.model.dropout,
            tanh_gelu=True,
            head_bias=True,
            tied_embeddings=is_did and config.tie_weight,
        )
    except (ValidationError, InputError) as error:
        problem = " ".join(explain(error, {}).splitlines()) if isinstance(error, ValidationError) else error
        raise InputError(f"cannot use {source}: {problem}") from None
    objective: dict[str, Any] = {"name": "did" if is_did else "masked"} | ({"absolute_rates": True} if has_time else {})
    data = {"train": ".", "seq_len": config.model.length, "mode": "variable" if has_time else "fixed"}
    sections = {
        "run": {"dir": "."},
        "data": data,
        "model": model,
        "objective": objective,
        "train": {"precision": "fp32"},
    }
    tokenizer = _tokenizer_name(config, folders, source)
    recipe = Recipe.model_validate(sections)
    info = AuthorsInfo(file, recipe, tokenizer, config.tokens, stored.step, bool(stored.ema), is_did)
    for kind in ("raw", "ema") if stored.ema else ("raw",):
        _check_tensors(info, stored.tensors(kind, model.tied_embeddings))
    _check_rotary(info, stored.frequencies)
    return info


def _refuse_others(config: _Config, is_did: bool, has_time: bool) -> None:
    head = "csoftmax" if has_time else "seqnorm"
    problems = {
        f"final_layer={config.final_layer}": is_did and config.final_layer not in (None, head),
        "dummy_class=true": is_did and config.dummy_class,
        "scaled_rope=true": is_did and not has_time and config.scaled_rope,
        "noise.type=geometric": has_time and config.noise.get("type") == "geometric",
        "training.varylen=true for RADD, which pads with another token": not is_did and config.training.get("varylen"),
    }
    for setting in filter(problems.get, problems):
        raise InputError(f"it has {setting}, which our models cannot represent exactly")


def _tokenizer_name(config: _Config, folders: Sequence[Path], source: str) -> str:
    """A tokenizer beside the model, or a local one that the config names, or else the one with that many tokens."""
    usual = _TOKENIZERS.get(config.tokens)
    named = [config.gpt_dir] if usual and "gpt2" in usual else [config.bert_dir, None if usual else config.gpt_dir]
    for folder in (*folders, *map(Path, filter(None, named))):
        if (folder / FILE).is_file():
            return str(folder)
    if not usual:
        raise InputError(
            f"{source} has {config.tokens:,} tokens, unlike GPT-2 or BERT: put its {FILE} in {folders[-1]}"
        )
    return usual


class _Ignored:
    """Stands for the NumPy numbers in their optimizer's state, so that no code of NumPy's runs either."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


@dataclass(frozen=True)
class _Stored:
    """The contents of one of their files, memory-mapped."""

    file: Path
    raw: dict[str, Tensor]  # in the order of the model's parameters
    ema: list[Tensor]
    step: int = 0
    frequencies: Tensor | None = None

    @classmethod
    def read(cls, file: Path) -> "_Stored":
        content: Any = {"model": _safetensors(file)} if file.suffix == ".safetensors" else _unpickled(file)
        try:
            named = {re.sub(r"^(module\.|_orig_mod\.)+", "", key): value for key, value in content["model"].items()}
            frequencies = named.pop(_BUFFER, None)
            stored = cls(
                file, named, list(content.get("ema", {}).get("shadow_params", [])), int(content.get("step", 0))
            )
        except (KeyError, TypeError, AttributeError, ValueError):
            raise InputError(f"{file} is not a checkpoint of DID's or RADD's code, with a model and its ema") from None
        if not all(isinstance(value, Tensor) for value in (*named.values(), *stored.ema)):
            raise InputError(f"{file} has a weight that is not a tensor")
        return replace(stored, frequencies=frequencies)

    def tensors(self, kind: str, is_tied: bool) -> dict[str, Tensor]:
        """By name. A tied matrix comes once, as the embedding. The EMA is a bare list of the parameters."""
        raw = dict(self.raw)
        if is_tied and _HEAD in raw:
            head = raw.pop(_HEAD)
            if not raw.setdefault(_EMBEDDING, head).equal(head):
                raise InputError(f"{self.file} has tie_weight=true, and a head that is not its embedding")
        if kind == "ema" and len(self.ema) != len(raw):
            raise DamagedError(f"{self.file} has {len(raw):,} parameters, and {len(self.ema):,} in its EMA")
        return dict(zip(raw, self.ema, strict=True)) if kind == "ema" else raw


def _safetensors(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except SafetensorError as error:
        raise DamagedError(f"{file} is damaged: {error}") from None


def _unpickled(file: Path) -> Any:
    numbers = ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
    allowed = torch.serialization.get_safe_globals()  # Megatron adds classes of its own and of NumPy's
    torch.serialization.clear_safe_globals()
    try:
        with torch.serialization.safe_globals([(_Ignored, name) for name in numbers]):
            return torch.load(file, "cpu", weights_only=True, mmap=True)
    except OSError as error:
        raise DamagedError(f"{file} cannot be read: {error.strerror}") from None
    except Exception as error:  # a bad pickle can raise anything
        if code := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{file} would run {code[1]} if it were opened, and only its weights may be read"
            ) from None
        raise DamagedError(f"{file} is damaged, or is not what torch.save writes") from None
    finally:
        torch.serialization.add_safe_globals(allowed)


def _check_tensors(info: AuthorsInfo, tensors: Mapping[str, Tensor]) -> None:
    shapes = {key: target.shape for key, target in _targets(info)}
    for key, values in tensors.items():
        if key not in shapes:
            raise InputError(f"{info.file} has the tensor {key}, for which our models have no place")
        if tuple(values.shape) != shapes[key] or not values.is_floating_point():
            raise InputError(
                f"{info.file} has {key} as {list(values.shape)}, and its config implies {list(shapes[key])}"
            )
    if missing := [key for key in shapes if key not in tensors]:
        raise DamagedError(f"{info.file} lacks {len(missing):,} of its tensors, such as {missing[0]}")


def _check_rotary(info: AuthorsInfo, stored: Tensor | None) -> None:
    size = info.recipe.model.head_size
    expected = _BASE ** -(torch.arange(0, size, 2) / size)
    if stored is not None and not (stored.shape == expected.shape and torch.allclose(stored.float(), expected, 0.01)):
        raise InputError(f"{info.file} has a {_BUFFER} that is not that of heads of {size} with a base of {_BASE:,.0f}")


def _targets(info: AuthorsInfo) -> Iterator[tuple[str, Target]]:
    """Where each of their tensors goes. One of adaLN's goes to two places."""
    model = info.recipe.model
    is_masked = not info.is_did
    table = (info.vocab_size + is_masked, model.width)  # RADD's head has a row for MASK too, which it never uses
    yield _EMBEDDING, Target("embedding.weight", table)
    for module, target in _modules(info, table):
        if f"{module}.weight" != _HEAD or not model.tied_embeddings:
            yield f"{module}.weight", target._replace(name=f"{target.name}.weight")
        if target.has_bias:
            yield f"{module}.bias", target._replace(name=f"{target.name}.bias", shape=target.shape[:1])


def _modules(info: AuthorsInfo, table: tuple[int, int]) -> Iterator[tuple[str, Target]]:
    model = info.recipe.model
    width = model.width
    time = model.time_width
    has_time = info.recipe.data.mode == "variable"
    yield "output_layer.norm_final", Target("norm", (width,), not has_time)
    yield "output_layer.linear", Target("token_head", table, True, ((slice(info.vocab_size), 0),))
    if info.is_did:  # at fixed length its bias cancels, and ours has none
        yield _RATE_HEAD, Target("rate_head", (1, width), True)
    layer = [
        ("norm1", Target("attention.norm", (width,), not has_time)),
        ("attn_qkv", Target("attention.branch.qkv", (3 * width, width), False, qkv_blocks(model, "qkv"))),
        ("attn_out", Target("attention.branch.out", (width, width))),
        ("norm2", Target("mlp.norm", (width,), not has_time)),
        ("mlp.0", Target("mlp.branch.up", (model.inner_width, width), True)),
        ("mlp.2", Target("mlp.branch.out", (width, model.inner_width), True)),
    ]
    if has_time:
        yield "sigma_map.mlp.0", Target("time.first", (time, TIME_FEATURES), True)
        yield "sigma_map.mlp.2", Target("time.second", (time, time), True)
        yield "output_layer.adaLN_modulation", Target("modulation", (2 * width, time), True)
        for branch, rows in (("attention", slice(3 * width)), ("mlp", slice(3 * width, None))):
            layer.append(("adaLN_modulation", Target(f"{branch}.modulation", (6 * width, time), True, ((rows, 0),))))
    for index in range(model.layers):
        for module, target in layer:
            yield f"blocks.{index}.{module}", target._replace(name=f"block.layers.{index}.{target.name}")
