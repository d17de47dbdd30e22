"""Finds a run's newest undamaged checkpoint, and loads it. The ranks share the reading, so all must call these."""

from functools import partial
from pathlib import Path

from did_megatron.checkpoints.store import Checkpoint, CheckpointInfo, checkpoint_folders
from did_megatron.checkpoints.tensors import fill_shards, stored_shards
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import DamagedError
from did_megatron.optim import EMA, WEIGHTS
from did_megatron.parallel.sharded_state import ShardedState
from did_megatron.parallel.world import World


def newest_whole_checkpoint(run_dir: Path, world: World) -> tuple[Checkpoint | None, dict[Path, str]]:
    """Also returns what is wrong with each newer checkpoint."""
    damaged: dict[Path, str] = {}
    for folder in reversed(world.share(checkpoint_folders(run_dir))[0]):
        if not (problem := damage_in(folder, world)):
            return Checkpoint.at(folder), damaged
        damaged[folder] = problem
    return None, damaged


def damage_in(folder: Path, world: World) -> str | None:
    """Verifies a checkpoint's checksums, and says what is wrong."""
    problem = None
    with world.together():
        try:
            info = CheckpointInfo.read(folder)
            Tokenizer.stored_in(folder, info.tokenizer)
            files = [stored for of_kind in info.tensors.values() for stored in of_kind]
            for stored in files[world.rank :: world.size]:
                stored.intact_in(folder)
        except DamagedError as error:
            problem = str(error)
    return world.first(problem)


def load_for_training(checkpoint: Checkpoint, state: ShardedState, world: World) -> None:
    """Loads a checkpoint whose checksums have been verified."""
    files = checkpoint.info.tensors
    with world.together():
        for kind in state.kinds:
            source = WEIGHTS if kind == EMA and EMA not in files else kind  # a resume may turn the EMA on
            read = partial(stored_shards, checkpoint.folder, files.get(source, []))
            fill_shards(state.shards(kind, with_replicas=True), read, checkpoint.folder, source)
    state.continue_from(checkpoint.info.progress.step - checkpoint.info.health.skipped_steps)
