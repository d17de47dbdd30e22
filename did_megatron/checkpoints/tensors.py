"""Moves tensors between checkpoints and models. Each is stored whole, in fp32, so any number of ranks can resume."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from data_pipeline.errors import InputError
from data_pipeline.files import StoredFile, atomic_folder
from data_pipeline.tokenizer import Tokenizer
from did_megatron.checkpoints.store import Checkpoint, CheckpointInfo, folder_for, prune
from did_megatron.model.network import Network
from did_megatron.parallel.engine import EMA, WEIGHTS, Engine
from did_megatron.parallel.world import World

# A file is closed once it has this many numbers, which bounds the memory that a save needs.
FILE_ELEMENTS = 2**27

_Part = tuple[str, dict[str, Tensor]]


def save_checkpoint(run_dir: Path, info: CheckpointInfo, tokenizer: Tokenizer, engine: Engine, world: World) -> None:
    """All ranks must call it."""
    parts = _gather_parts(engine, world)
    with world.together():
        try:
            if world.is_main:
                _write(folder_for(run_dir, info.progress.step), info, tokenizer, parts)
                prune(run_dir, info.recipe.checkpoint.keep)
        except OSError as error:
            raise InputError(f"could not save step {info.progress.step} in {run_dir}: {error}") from None
        finally:
            deque(parts, maxlen=0)  # every rank takes part in every gather, even after a failed write


def _gather_parts(engine: Engine, world: World) -> Iterator[_Part]:
    for kind in engine.state_kinds:
        part: dict[str, Tensor] = {}
        for name, parameter, rows in engine.model.parameters_and_rows():
            whole = engine.get_state(parameter, kind)
            if world.is_main:
                part[name] = whole[:rows].cpu()
            if sum(tensor.numel() for tensor in part.values()) >= FILE_ELEMENTS:
                yield kind, part
                part = {}
        if part:
            yield kind, part


def _write(final: Path, info: CheckpointInfo, tokenizer: Tokenizer, parts: Iterator[_Part]) -> None:
    files: dict[str, list[StoredFile]] = {}
    with atomic_folder(final) as folder:
        for kind, tensors in parts:
            stored = files.setdefault(kind, [])
            path = folder / f"{kind}-{len(stored):04d}.safetensors"
            path.write_bytes(save(tensors))
            stored.append(StoredFile.of(path))
        tokenizer.store_in(folder)
        info.model_copy(update={"tensors": files}).write(folder)


def load_for_training(checkpoint: Checkpoint, engine: Engine, world: World) -> None:
    with world.together():
        for kind in engine.state_kinds:
            for parameter, value in _read(checkpoint, kind, engine.model):
                engine.set_state(parameter, kind, value)
    engine.continue_from(checkpoint.info.progress.step)


@torch.no_grad()
def load_for_inference(checkpoint: Checkpoint, network: Network) -> None:
    for parameter, value in _read(checkpoint, EMA, network):
        parameter.copy_(value)


def _read(checkpoint: Checkpoint, kind: str, network: Network) -> Iterator[tuple[nn.Parameter, Tensor]]:
    if kind == EMA and EMA not in checkpoint.info.tensors:
        kind = WEIGHTS
    wanted = {name: (parameter, rows) for name, parameter, rows in network.parameters_and_rows()}
    for stored in checkpoint.info.tensors.get(kind, []):
        path = stored.intact_in(checkpoint.folder)
        try:
            with safe_open(path, "pt") as file:
                for name in file.offset_keys():
                    value = file.get_tensor(name)
                    parameter, rows = wanted.pop(name, (None, 0))
                    if parameter is None or value.shape != parameter[:rows].shape:
                        raise InputError(f"{path}: the tensor {name} does not fit the model that the checkpoint names")
                    yield parameter, F.pad(value, (0, 0) * (value.dim() - 1) + (0, len(parameter) - rows))
        except SafetensorError as error:
            raise InputError(f"{path} is damaged: {error}") from None
    if wanted:
        raise InputError(f"{checkpoint.folder} lacks the {kind} of {next(iter(wanted))}")
