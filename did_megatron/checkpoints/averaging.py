"""The mean of a run's last checkpoints."""

from collections.abc import Sequence
from pathlib import Path

import torch

from did_megatron.checkpoints.loading import load_shards
from did_megatron.checkpoints.mirror.cache import mirrored_at
from did_megatron.checkpoints.mirror.store import name_of
from did_megatron.checkpoints.store import checkpoint_folders, step_of
from did_megatron.checkpoints.weights import Weights, find_weights
from did_megatron.core.model import Transformer
from did_megatron.errors import InputError
from did_megatron.tensor_shards import shards_of


def earlier_weights(last: Weights, count: int) -> list[Weights]:
    """The same kind of weights from the checkpoints before `last`, oldest first. With it they number `count`."""
    if count < 1:
        raise InputError(f"--average must be at least 1, not {count}")
    if count == 1:
        return []
    step = last.progress.step
    names: Sequence[str | Path]
    if last.url:
        names = [f"{mirror.url}/{name_of(info.progress.step)}" for mirror, info in mirrored_at(last.url, count)][:0:-1]
    elif last.run_dir:
        names = [folder for folder in checkpoint_folders(last.run_dir) if step_of(folder) < step][1 - count :]
    else:
        raise InputError(f"--average takes a run, a mirror or a checkpoint in one, and {last.folder} is none of those")
    if len(names) + 1 < count:
        raise InputError(
            f"--average {count} needs that many checkpoints, and the run has {len(names) + 1} up to step {step:,}. "
            "A run keeps as many as its checkpoint.keep"
        )
    found = [find_weights(name, last.kind) for name in names]
    for name, weights in zip(names, found, strict=True):
        if weights.run_id != last.run_id:
            raise InputError(f"{name} is a checkpoint of another run than step {step:,}")
    return found


def load_mean(checkpoints: list[Weights], network: Transformer) -> None:
    """Sets a network to the mean of some weights. Besides it, only two copies of one tensor are ever in memory."""
    for weights in checkpoints:
        weights.check_files()
    for shard in shards_of(network):
        total = torch.zeros_like(shard.values, dtype=torch.float64)
        for weights in checkpoints:
            load_shards(weights, network, [shard], converts=False, seed=0)
            total += shard.values
        shard.values.copy_(total.div_(len(checkpoints)))
