"""Moves pieces of tensors between a checkpoint's files and a model, whichever layout wrote them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from data_pipeline.errors import DamagedError
from data_pipeline.files import StoredFile, flush
from did_megatron.checkpoints.store import Checkpoint
from did_megatron.model.network import Network
from did_megatron.parallel.engine import EMA, WEIGHTS, Engine
from did_megatron.parallel.pieces import Piece
from did_megatron.parallel.world import World

_KEY = re.compile(r"(.*?)(?:@(\d+),(\d+))?", re.DOTALL)


def write_pieces(path: Path, pieces: Iterable[Piece]) -> StoredFile:
    tensors = {f"{name}@{row},{column}" if row or column else name: values for name, row, column, values in pieces}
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
                if name in names and (values := file.get_tensor(key)).dim() == 2:
                    yield Piece(name, int(row), int(column), values)
    except SafetensorError as error:
        raise DamagedError(f"{path} is damaged: {error}") from None


def _fill(pieces: Iterable[Piece], checkpoint: Checkpoint, kind: str) -> None:
    wanted, missing = defaultdict(list), defaultdict[str, int](int)
    for piece in pieces:
        wanted[piece.name].append(piece)
        missing[piece.name] += piece.values.numel()
    for stored in checkpoint.info.tensors.get(kind, []):
        for source in _read_pieces(stored.present_in(checkpoint.folder), wanted):
            missing[source.name] -= sum(piece.take_overlap(source) for piece in wanted[source.name])
    for name, count in missing.items():
        if count:
            raise DamagedError(f"{checkpoint.folder} does not hold the {kind} of {name} that its model needs")


def _inference_kind(checkpoint: Checkpoint) -> str:
    return EMA if EMA in checkpoint.info.tensors else WEIGHTS


def load_for_training(checkpoint: Checkpoint, engine: Engine, world: World) -> None:
    """Its checksums must have been verified."""
    with world.together():
        for kind in engine.state_kinds:
            _fill(
                engine.pieces(kind, with_copies=True), checkpoint, _inference_kind(checkpoint) if kind == EMA else kind
            )
    engine.continue_from(checkpoint.info.progress.step - checkpoint.info.health.skipped_steps)


def load_for_inference(checkpoint: Checkpoint, networks: Iterable[Network]) -> None:
    kind = _inference_kind(checkpoint)
    for stored in checkpoint.info.tensors.get(kind, []):
        stored.intact_in(checkpoint.folder)
    _fill((piece for network in networks for piece in network.pieces()), checkpoint, kind)
