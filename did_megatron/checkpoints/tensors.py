"""Moves shards of tensors between a checkpoint's files and a model, whichever layout wrote them."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from did_megatron.data_pipeline.files import StoredFile, flush
from did_megatron.errors import DamagedError
from did_megatron.tensor_shards import TensorShard

_KEY = re.compile(r"(.*?)(?:@(\d+),(\d+))?", re.DOTALL)

# Gives the stored shards of the tensors that have these names.
Read = Callable[[Container[str]], Iterator[TensorShard]]


def write_shards(path: Path, shards: Iterable[TensorShard]) -> StoredFile:
    tensors = {f"{name}@{row},{column}" if row or column else name: values for name, row, column, values in shards}
    return write_tensors(path, tensors)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> StoredFile:
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask
    flush(path)
    return StoredFile.of(path)


def _read_shards(path: Path, names: Container[str]) -> Iterator[TensorShard]:
    """Maps the named tensors' shards in a file, so that only what is then copied is read."""
    try:
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                name, row, column = _KEY.fullmatch(key).groups("0")  # type: ignore[union-attr]
                if name in names and (values := file.get_tensor(key)).dim() in (1, 2):
                    yield TensorShard(name, int(row), int(column), values if values.dim() == 2 else values[:, None])
    except SafetensorError as error:
        raise DamagedError(f"{path} is damaged: {error}") from None


def stored_shards(folder: Path, files: list[StoredFile], names: Container[str]) -> Iterator[TensorShard]:
    for stored in files:
        yield from _read_shards(stored.present_in(folder), names)


def fill_shards(shards: Iterable[TensorShard], read: Read, folder: Path, kind: str) -> None:
    wanted, missing = defaultdict(list), defaultdict[str, int](int)
    for shard in shards:
        wanted[shard.name].append(shard)
        missing[shard.name] += shard.values.numel()
    for source in read(wanted):
        missing[source.name] -= sum(shard.copy_overlap(source) for shard in wanted[source.name])
    for name, count in missing.items():
        if count:
            raise DamagedError(f"{folder} does not hold the {kind} of {name} that its model needs")
