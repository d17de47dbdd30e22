"""Moves shards of tensors between safetensors files and a model, whichever layout wrote the files."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from did_megatron.checkpoints.huggingface.source import StoredTensor
from did_megatron.data_pipeline.files import StoredFile, flush
from did_megatron.errors import DamagedError
from did_megatron.tensor_shards import TensorShard

TRANSFORMERS_PREFIX = "network."  # what save_pretrained puts before the names in an export
_HEADER_START = 8  # in a safetensors file, after the header's length
_KEY = re.compile(r"(.*?)(?:@(\d+),(\d+))?", re.DOTALL)

# Yields the stored shards of the tensors with these names. They are memory-mapped, so only what is copied is read.
Read = Callable[[Container[str]], Iterator[TensorShard]]


def write_shards(path: Path, shards: Iterable[TensorShard]) -> StoredFile:
    tensors = {f"{name}@{row},{column}" if row or column else name: values for name, row, column, values in shards}
    return write_tensors(path, tensors)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> StoredFile:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from None
    if metadata:
        _order_metadata(path, metadata)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes the file private, whatever the umask
    flush(path)
    return StoredFile.of(path)


def _order_metadata(path: Path, metadata: dict[str, str]) -> None:
    """safetensors writes these entries in a random order. The same weights should give the same bytes."""
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(_HEADER_START), "little")
        header = json.loads(file.read(size)) | {"__metadata__": metadata}
        file.seek(_HEADER_START)
        file.write(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode().ljust(size))


def stored_shards(folder: Path, files: list[StoredFile], names: Container[str]) -> Iterator[TensorShard]:
    for stored in files:
        try:
            with safe_open(stored.present_in(folder), "pt") as file:
                for key in file.offset_keys():
                    name, row, column = _KEY.fullmatch(key.removeprefix(TRANSFORMERS_PREFIX)).groups("0")  # type: ignore[union-attr]
                    if name in names and (values := file.get_tensor(key)).dim() in (1, 2):
                        yield TensorShard(name, int(row), int(column), _as_matrix(values))
        except SafetensorError as error:
            raise DamagedError(f"{folder / stored.name} is damaged: {error}") from None


def pretrained_shards(tensors: list[StoredTensor], names: Container[str]) -> Iterator[TensorShard]:
    """Presents a transformers model's tensors as shards of ours."""
    for path, key, target in (tensor for tensor in tensors if tensor.target.name in names):
        with safe_open(path, "pt") as file:  # opened for each tensor, so that its pages are released before the next
            values = file.get_tensor(key).T if target.is_transposed else _as_matrix(file.get_tensor(key))
            yield from (TensorShard(target.name, row, 0, values[rows]) for rows, row in target.row_blocks)


def _as_matrix(values: Tensor) -> Tensor:
    return values[:, None] if values.dim() == 1 else values


def fill_shards(shards: Iterable[TensorShard], read: Read, folder: Path, kind: str) -> None:
    """Fills each shard from the stored ones that overlap it. `folder` and `kind` name the source in an error."""
    wanted = defaultdict(list)
    missing: Counter[str] = Counter()
    for shard in shards:
        wanted[shard.name].append(shard)
        missing[shard.name] += shard.values.numel()
    for source in read(wanted):
        missing[source.name] -= sum(shard.copy_overlap(source) for shard in wanted[source.name])
    for name, count in missing.items():
        if count:
            raise DamagedError(f"{folder} does not hold the {kind} of {name} that its model needs")
