"""Moves pieces of tensors between a checkpoint's files and a model, whichever layout wrote them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from did_megatron.checkpoints.store import Checkpoint
from did_megatron.checkpoints.weights import Weights
from did_megatron.data_pipeline.files import StoredFile, flush
from did_megatron.errors import DamagedError
from did_megatron.model.network import Network
from did_megatron.parallel.engine import EMA, WEIGHTS, Engine
from did_megatron.parallel.pieces import Piece
from did_megatron.parallel.world import World

_KEY = re.compile(r"(.*?)(?:@(\d+),(\d+))?", re.DOTALL)


def write_pieces(path: Path, pieces: Iterable[Piece]) -> StoredFile:
    tensors = {f"{name}@{row},{column}" if row or column else name: values for name, row, column, values in pieces}
    return write_tensors(path, tensors)


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> StoredFile:
    try:
        save_file(tensors, path)
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, whatever the umask
    flush(path)
    return StoredFile.of(path)


def _read_pieces(path: Path, names: Iterable[str]) -> Iterator[Piece]:
    """The file is mapped, so only what is then copied is read."""
    try:
        with safe_open(path, "pt") as file:
            for key in file.offset_keys():
                name, row, column = _KEY.fullmatch(key).groups("0")  # type: ignore[union-attr]
                if name in names and (values := file.get_tensor(key)).dim() in (1, 2):
                    yield Piece(name, int(row), int(column), values if values.dim() == 2 else values[:, None])
    except SafetensorError as error:
        raise DamagedError(f"{path} is damaged: {error}") from None


def _fill(pieces: Iterable[Piece], folder: Path, files: list[StoredFile], kind: str) -> None:
    wanted, missing = defaultdict(list), defaultdict[str, int](int)
    for piece in pieces:
        wanted[piece.name].append(piece)
        missing[piece.name] += piece.values.numel()
    for stored in files:
        for source in _read_pieces(stored.present_in(folder), wanted):
            missing[source.name] -= sum(piece.take_overlap(source) for piece in wanted[source.name])
    for name, count in missing.items():
        if count:
            raise DamagedError(f"{folder} does not hold the {kind} of {name} that its model needs")


def load_for_training(checkpoint: Checkpoint, engine: Engine, world: World) -> None:
    """Its checksums must have been verified."""
    files = checkpoint.info.tensors
    with world.together():
        for kind in engine.state_kinds:
            source = WEIGHTS if kind == EMA and EMA not in files else kind
            _fill(engine.pieces(kind, with_copies=True), checkpoint.folder, files.get(source, []), source)
    engine.continue_from(checkpoint.info.progress.step - checkpoint.info.health.skipped_steps)


def load_weights(weights: Weights, networks: Iterable[Network]) -> None:
    for stored in weights.files:
        stored.intact_in(weights.folder)
    pieces = (piece for network in networks for piece in network.pieces())
    _fill(pieces, weights.folder, weights.files, f"{weights.kind} weights")
