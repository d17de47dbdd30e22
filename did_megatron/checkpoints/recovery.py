"""Finds the newest checkpoint that is whole, and loads it, with all ranks sharing the reading."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from did_megatron.checkpoints.store import Checkpoint, checkpoint_folders, remove_leftovers, set_aside
from did_megatron.checkpoints.tensors import fill_shards, stored_shards
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import DamagedError, InputError
from did_megatron.optim import EMA, WEIGHTS
from did_megatron.parallel.sharded_state import ShardedState
from did_megatron.parallel.world import World


def newest_whole_checkpoint(
    run_dir: Path, world: World, check: Callable[[Checkpoint], object]
) -> tuple[Checkpoint | None, list[str]]:
    """Finds the newest whole checkpoint, with a warning for each damaged one that it sets aside.

    `check` may refuse a checkpoint before anything is moved.
    """
    damaged: dict[Path, str] = {}
    found = None
    for folder in reversed(world.share(checkpoint_folders(run_dir))[0]):
        if problem := damage_in(folder, world, check):
            damaged[folder] = problem
        else:
            found = Checkpoint.at(folder)
            break
    if damaged and not found:
        raise InputError(
            f"no checkpoint of {run_dir} is whole: {'; '.join(damaged.values())}. "
            "Restore one from a copy, or choose another run.dir"
        )
    warnings = []
    with world.together():
        if world.is_main:
            remove_leftovers(run_dir)
            for folder, problem in damaged.items():
                warnings.append(f"WARNING: {problem}. Moved to {set_aside(folder)}; falling back to an older one")
    return found, warnings


def damage_in(folder: Path, world: World, check: Callable[[Checkpoint], object] = lambda _: None) -> str:
    """Says what is wrong with a checkpoint, if anything. All ranks must call it."""
    problem = ""
    with world.together():
        try:
            checkpoint = Checkpoint.at(folder)
            check(checkpoint)
            Tokenizer.stored_in(checkpoint.folder, checkpoint.info.tokenizer)
            files = [stored for of_kind in checkpoint.info.tensors.values() for stored in of_kind]
            for stored in files[world.rank :: world.size]:
                stored.intact_in(folder)
        except DamagedError as error:
            problem = str(error)
    return world.first(problem) or ""


def load_for_training(checkpoint: Checkpoint, state: ShardedState, world: World) -> None:
    """Loads a checkpoint whose checksums have been verified."""
    files = checkpoint.info.tensors
    with world.together():
        for kind in state.kinds:
            source = WEIGHTS if kind == EMA and EMA not in files else kind
            read = partial(stored_shards, checkpoint.folder, files.get(source, []))
            fill_shards(state.shards(kind, with_replicas=True), read, checkpoint.folder, source)
    state.continue_from(checkpoint.info.progress.step - checkpoint.info.health.skipped_steps)
