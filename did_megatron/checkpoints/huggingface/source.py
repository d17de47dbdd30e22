"""A transformers model's files: its config, and which file holds each tensor. Everything is checked, little is read."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from did_megatron.checkpoints.huggingface.family import HEAD, Family, TensorRule
from did_megatron.checkpoints.huggingface.gpt2 import Gpt2
from did_megatron.checkpoints.huggingface.llama import Llama, Mistral
from did_megatron.checkpoints.huggingface.qwen import Qwen2, Qwen3
from did_megatron.data_pipeline.files import FileName
from did_megatron.errors import DamagedError, InputError

FAMILIES: dict[str, type[Family]] = {"gpt2": Gpt2, "llama": Llama, "mistral": Mistral, "qwen2": Qwen2, "qwen3": Qwen3}
MAX_LAYERS = 10_000
WHOLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F16", "BF16", "F32", "F64")

# Gives the path of one of the model's files, downloading it if need be, or raises InputError.
Fetch = Callable[[str], Path]


class _ShardIndex(BaseModel):
    weight_map: dict[str, FileName]


@dataclass(frozen=True)
class StoredTensor:
    """One of their tensors."""

    path: Path
    key: str
    rule: TensorRule


def family_of(config: bytes, name: str) -> Family | None:
    """Reads a config.json, or returns None if it is not transformers'."""
    try:
        fields = json.loads(config)
    except (ValueError, RecursionError):
        return None  # an export's reader says what is wrong with it
    if not isinstance(fields, dict) or "format" in fields or "model_type" not in fields:
        return None
    if not (kind := FAMILIES.get(str(fields["model_type"]))):
        raise InputError(f"{name} has model_type={fields['model_type']}, and we read {', '.join(FAMILIES)}")
    try:
        family = kind.model_validate(fields)
        if family.settings().layers > MAX_LAYERS:
            raise InputError(f"{name} has more than the limit of {MAX_LAYERS:,} layers")
    except ValidationError as error:
        raise InputError(f"the config.json of {name} {'; '.join(map(_explain, error.errors()))}") from None
    return family


def _explain(problem: Any) -> str:
    field = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"lacks {field}"
    if problem["type"] == "value_error":
        return f"has {field or 'a shape'} that we cannot honour: {problem['ctx']['error']}"
    value = json.dumps(problem["input"])[:80]
    return f"has {field}={value}, which we cannot honour: it {problem['msg'].partition(' ')[2]}"


def stored_tensors(family: Family, fetch: Fetch, name: str) -> list[StoredTensor]:
    """Finds each tensor that the config implies. One too many, too few or of another shape is refused."""
    rules, found = family.rules(), dict[str, StoredTensor]()
    if family.tie_word_embeddings:  # which may be stored under either name, or both
        rules[HEAD] = rules[family.EMBEDDING]
    for path in _weight_files(fetch, name):
        for key, dtype, shape in _header(path):
            if (short := key.removeprefix(family.PREFIX)).endswith(family.BUFFERS):
                continue
            if not (rule := rules.get(short)):
                raise InputError(f"{name} has the tensor {key}, for which its config.json has no place")
            if shape != rule.shape or dtype not in _FLOATS:
                raise InputError(
                    f"{name} has {key} as {dtype} {list(shape)}, and its config.json implies floats {list(rule.shape)}"
                )
            found[short] = StoredTensor(path, key, rule)
    if family.tie_word_embeddings:
        del rules[HEAD]
        if (head := found.pop(HEAD, None)) and not _are_equal(head, found.setdefault(family.EMBEDDING, head)):
            raise InputError(
                f"{name} has tie_word_embeddings=true, and a {HEAD} that is not its embedding: "
                "set it to false in config.json to use that head"
            )
    if missing := [key for key in rules if key not in found]:
        raise DamagedError(f"{name} lacks {len(missing):,} of its tensors, such as {missing[0]}")
    return list(found.values())


def _weight_files(fetch: Fetch, name: str) -> list[Path]:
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


def _header(path: Path) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    try:
        with safe_open(path, "np") as file:
            slices = ((key, file.get_slice(key)) for key in file.offset_keys())
            yield from [(key, part.get_dtype(), tuple(part.get_shape())) for key, part in slices]
    except SafetensorError as error:
        raise DamagedError(f"{path} is damaged: {error}") from None


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    with safe_open(first.path, "pt") as one, safe_open(second.path, "pt") as other:
        return bool(one.get_tensor(first.key).equal(other.get_tensor(second.key)))
