"""Finds a transformers model's tensors in its files, checks their shapes, and says where they go in our model."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from did_megatron.checkpoints.huggingface.config import PretrainedInfo
from did_megatron.data_pipeline.files import FileName
from did_megatron.errors import DamagedError, InputError
from did_megatron.recipes.schema import ModelSettings

WHOLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
HEAD = "lm_head.weight"
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")  # stored in some files, but not weights

# Returns the path of one of a model's files, after any download, or raises InputError.
Fetch = Callable[[str], Path]


class Target(NamedTuple):
    """Where one of transformers' tensors or modules goes in our model."""

    name: str
    shape: tuple[int, ...]  # as stored; for a module, the shape of its weight
    has_bias: bool = False
    row_blocks: tuple[tuple[slice, int], ...] = ((slice(None), 0),)  # source rows, and the row of ours where they start
    is_transposed: bool = False


class StoredTensor(NamedTuple):
    path: Path
    key: str
    target: Target


class _ShardIndex(BaseModel):
    weight_map: dict[str, FileName]


def find_tensors(info: PretrainedInfo, fetch: Fetch, name: str) -> list[StoredTensor]:
    """Finds each tensor that the config implies. An extra or missing one, or one of another shape, is refused."""
    targets = dict(tensor_targets(info))
    found = {}
    for path in weight_files(fetch, name):
        for key, (dtype, shape) in header_of(path).items():
            short_key = key.removeprefix("transformer.").removeprefix("model.")
            if not (target := targets.get(short_key)):
                raise InputError(f"{name} has the tensor {key}, for which its config.json has no place")
            if tuple(shape) != target.shape or dtype not in ("F16", "BF16", "F32", "F64"):
                raise InputError(
                    f"{name} has {key} as {dtype} {shape}, and its config.json implies floats {list(target.shape)}"
                )
            found[short_key] = StoredTensor(path, key, target)
    if info.model.tied_embeddings:  # the matrix may be stored under either name, or under both
        embedding = next(key for key, target in targets.items() if target.name == "embedding.weight")
        del targets[HEAD]
        if head := found.pop(HEAD, None):
            found.setdefault(embedding, head._replace(target=targets[embedding]))
            if not _are_equal(head, found[embedding]):
                raise InputError(
                    f"{name} has tie_word_embeddings=true, and a {HEAD} that is not its embedding: "
                    "set it to false in config.json to use that head"
                )
    if missing := [key for key in targets if key not in found]:
        raise DamagedError(f"{name} lacks {len(missing):,} of its tensors, such as {missing[0]}")
    return list(found.values())


def tensor_targets(info: PretrainedInfo) -> Iterator[tuple[str, Target]]:
    table = (info.vocab_size, info.model.width)
    yield HEAD, Target("token_head.weight", table)
    for module, target in (_gpt2_modules if info.model.style == "gpt" else _llama_modules)(info.model, table):
        yield f"{module}.weight", target._replace(name=f"{target.name}.weight")
        if target.has_bias:
            outputs = target.shape[-1 if target.is_transposed else 0]
            yield f"{module}.bias", Target(f"{target.name}.bias", (outputs,), row_blocks=target.row_blocks)


def _gpt2_modules(model: ModelSettings, table: tuple[int, int]) -> Iterator[tuple[str, Target]]:
    width = model.width
    yield "wte", Target("embedding", table)
    yield "wpe", Target("positions", (model.learned_positions or 0, width))
    yield "ln_f", Target("norm", (width,), has_bias=True)
    layer = {
        "ln_1": Target("attention.norm", (width,)),
        "attn.c_attn": Target("attention.branch.qkv", (width, 3 * width), row_blocks=qkv_blocks(model, "qkv")),
        "attn.c_proj": Target("attention.branch.out", (width, width)),
        "ln_2": Target("mlp.norm", (width,)),
        "mlp.c_fc": Target("mlp.branch.up", (width, model.inner_width)),
        "mlp.c_proj": Target("mlp.branch.out", (model.inner_width, width)),
    }
    for module, target in _in_each_layer(model, "h", layer):
        yield module, target._replace(has_bias=True, is_transposed=len(target.shape) == 2)


def _llama_modules(model: ModelSettings, table: tuple[int, int]) -> Iterator[tuple[str, Target]]:
    width = model.width
    size = model.head_size
    yield "embed_tokens", Target("embedding", table)
    yield "norm", Target("norm", (width,))
    layer = {
        "input_layernorm": Target("attention.norm", (width,)),
        "self_attn.o_proj": Target("attention.branch.out", (width, model.heads * size), model.attention_bias == "all"),
        "post_attention_layernorm": Target("mlp.norm", (width,)),
        "mlp.gate_proj": Target("mlp.branch.gate", (model.inner_width, width)),
        "mlp.up_proj": Target("mlp.branch.up", (model.inner_width, width)),
        "mlp.down_proj": Target("mlp.branch.out", (width, model.inner_width)),
    }
    for kind, heads in (("q", model.heads), ("k", model.query_groups), ("v", model.query_groups)):
        layer[f"self_attn.{kind}_proj"] = Target(
            "attention.branch.qkv", (heads * size, width), model.attention_bias != "none", qkv_blocks(model, kind)
        )
    if model.qk_norm:
        layer["self_attn.q_norm"] = Target("attention.branch.query_norm", (size,))
        layer["self_attn.k_norm"] = Target("attention.branch.key_norm", (size,))
    yield from _in_each_layer(model, "layers", layer)


def _in_each_layer(model: ModelSettings, prefix: str, layer: dict[str, Target]) -> Iterator[tuple[str, Target]]:
    for index in range(model.layers):
        for module, target in layer.items():
            yield f"{prefix}.{index}.{module}", target._replace(name=f"block.layers.{index}.{target.name}")


def qkv_blocks(model: ModelSettings, kinds: str) -> tuple[tuple[slice, int], ...]:
    """transformers stores all queries, then all keys, then all values. Our rows go by key-value head."""
    size = model.head_size
    queries = model.heads // model.query_groups * size
    blocks = []
    start = 0
    for kind in kinds:
        offset, height = {"q": (0, queries), "k": (queries, size), "v": (queries + size, size)}[kind]
        for group in range(model.query_groups):
            blocks.append((slice(start, start + height), group * (queries + 2 * size) + offset))
            start += height
    return tuple(blocks)


def weight_files(fetch: Fetch, name: str) -> list[Path]:
    try:
        return [fetch(WHOLE_FILE)]
    except InputError as error:
        try:
            index = fetch(INDEX_FILE)
        except InputError:
            raise InputError(f"{error}. Only safetensors are read, which save_pretrained writes") from None
    try:
        files = _ShardIndex.model_validate(json.loads(index.read_bytes())).weight_map.values()
    except ValueError:
        raise DamagedError(f"the {INDEX_FILE} of {name} is damaged: it must map tensors to files beside it") from None
    return list(map(fetch, sorted(set(files))))


def header_of(path: Path) -> dict[str, tuple[str, list[int]]]:
    """The type and shape of each weight in a file."""
    try:
        with safe_open(path, "np") as file:
            slices = {key: file.get_slice(key) for key in file.offset_keys() if not key.endswith(_BUFFERS)}
            return {key: (part.get_dtype(), part.get_shape()) for key, part in slices.items()}
    except SafetensorError as error:
        raise DamagedError(f"{path} is damaged: {error}") from None


def metadata_of(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "np") as file:
            return file.metadata() or {}
    except SafetensorError as error:
        raise DamagedError(f"{path} is damaged: {error}") from None


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    with safe_open(first.path, "pt") as one, safe_open(second.path, "pt") as other:
        return bool(one.get_tensor(first.key).equal(other.get_tensor(second.key)))
