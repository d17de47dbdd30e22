"""A run and its mirror: whether the mirror is this run's, and resuming from it."""

import contextlib
import shutil
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from did_megatron.checkpoints.mirror.owner import Owner
from did_megatron.checkpoints.mirror.store import Mirror
from did_megatron.checkpoints.store import Checkpoint, CheckpointInfo, folder_for, newest_readable, set_aside
from did_megatron.data_pipeline.files import publish
from did_megatron.data_pipeline.locations import is_url
from did_megatron.errors import DamagedError, InputError, OutageError, Say
from did_megatron.parallel.world import World
from did_megatron.recipes.keys import LEARNING_KEYS, changed_keys
from did_megatron.recipes.schema import ORIGIN_KEYS, Recipe
from did_megatron.training.run_folder import holds_run, record_run_id

PATIENCE_SECONDS = 30.0  # of a run that can go on without its mirror
_ADVICE = "Two runs never share a mirror: choose another checkpoint.mirror"


def own_mirror(recipe: Recipe, run_id: str | None) -> Mirror:
    """Opens a run's mirror, and refuses another run's. `run_id` is None while the run's folder has no checkpoint."""
    url = recipe.checkpoint.mirror or ""
    folder = Path(recipe.run.dir).expanduser().resolve()
    place = Path(url.removeprefix("file://")).expanduser().resolve()
    if not is_url(url.removeprefix("file://")) and (place.is_relative_to(folder) or folder.is_relative_to(place)):
        raise InputError(f"checkpoint.mirror={url} and run.dir overlap, so they would be lost together")
    try:
        mirror = Mirror(url)
        if problem := _other_use(mirror, recipe, folder, run_id):
            raise InputError(f"{mirror.url} {problem}. {_ADVICE}")
    except InputError as error:
        raise type(error)(f"checkpoint.mirror: {error}") from None
    return mirror


def _other_use(mirror: Mirror, recipe: Recipe, folder: Path, run_id: str | None) -> str | None:
    owner = Owner.of(mirror)
    newest = next(mirror.indexes(), None)
    if owner is None and (names := mirror.names()) and Owner.FILE not in names:
        return f"is not a mirror, and holds other files, such as {min(names)}"
    if not (theirs := owner or newest):  # a kill may have cut mirror.json short
        return None
    their_folder = Path(owner.folder if owner else theirs.recipe.run.dir)
    if run_id and run_id != (newest or theirs).run_id and (newest or their_folder != folder):
        return f"is the mirror of another run, in {their_folder}"
    if their_folder.resolve() == folder:
        return None
    if holds_run(their_folder, theirs.run_id):
        return f"is the mirror of the run in {their_folder}"
    # That folder is gone, or on another machine. This is its run only if it would learn the same.
    changes = changed_keys(theirs.recipe, recipe)
    telling = [key for key in changes if key.startswith((*LEARNING_KEYS, "run.seed"))]
    telling += [key for key in ORIGIN_KEYS if key in changes and recipe.flat()[key]]
    if telling and not run_id and "run.dir" in changes:
        return f"is the mirror of a run in {their_folder}, where {changes[telling[0]]}"
    return None


def claim_mirror(recipe: Recipe, run_id: str, is_new: bool, damaged_up_to: int) -> tuple[Mirror, Owner]:
    """Makes this job the mirror's only writer. Its checkpoints are known to be of no use up to `damaged_up_to`."""
    folder = Path(recipe.run.dir).expanduser().resolve()
    mirror = own_mirror(recipe, None if is_new else run_id)
    local = newest_readable(folder)
    reached = max(damaged_up_to, local.info.progress.step if local else 0)
    if (newest := next(mirror.indexes(), None)) and newest.progress.step > reached:
        raise OutageError(f"{mirror.url} has the later step {newest.progress.step:,}: a restart would resume from it")
    owner = Owner(run_id=run_id, job=uuid.uuid4().hex, folder=str(folder), recipe=recipe)
    mirror.write(Owner.FILE, owner.to_text().encode(), is_new=not mirror.names())
    return mirror, owner


def mirrored_after(recipe: Recipe, local: Checkpoint | None, say: Say) -> list[CheckpointInfo]:
    """The mirror's checkpoints that are newer than the run's own, newest first."""

    def look() -> list[CheckpointInfo]:
        mirror = own_mirror(recipe, local.info.run_id if local else None)
        step = local.info.progress.step if local else 0
        return [info for later in reversed(mirror.steps()) if later > step and (info := mirror.index(later))]

    try:
        return _within(PATIENCE_SECONDS, look) if local else look()
    except OutageError as error:
        if local:
            say(f"warning: {error}. Going on from the run's own folder")
            return []
        raise OutageError(f"{error}. It may hold this run's checkpoints, so the run does not start afresh") from None


def _within(seconds: float, look: Callable[[], list[CheckpointInfo]]) -> list[CheckpointInfo]:
    """A store's client may retry for minutes. A daemon thread, unlike a pool's, does not hold up the exit."""
    result = Future[list[CheckpointInfo]]()

    def work() -> None:
        try:
            result.set_result(look())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=work, name="mirror", daemon=True).start()
    try:
        return result.result(seconds)
    except TimeoutError:
        raise OutageError(f"checkpoint.mirror gave no answer in {seconds:g} s") from None


def restore(recipe: Recipe, local: Checkpoint | None, world: World, say: Say) -> tuple[Checkpoint | None, int]:
    """Fetches the mirror's newest whole checkpoint into the run's folder, if it is newer than `local`.

    Returns the checkpoint to resume from, and the mirror's newest step if that is later. All ranks must call this.
    """
    with world.together():
        later = mirrored_after(recipe, local, say) if world.is_main else []
    later = world.share(later)[0]
    newest_step = later[0].progress.step if later else 0
    for info in later:
        if not (problem := _download(recipe, info, world)):
            say(f"fetched step {info.progress.step} from {recipe.checkpoint.mirror}")
            return Checkpoint(folder_for(Path(recipe.run.dir).expanduser(), info.progress.step), info), newest_step
        say(f"warning: {problem}; falling back to an older checkpoint")
    if later and not local:
        raise InputError(f"no checkpoint of {recipe.checkpoint.mirror} is whole. For a new run, choose another mirror")
    return local, newest_step


def _download(recipe: Recipe, info: CheckpointInfo, world: World) -> str | None:
    """The ranks share the files. Returns what is wrong with the checkpoint, if anything."""
    run_dir = Path(recipe.run.dir).expanduser()
    step = info.progress.step
    final = folder_for(run_dir, step)
    partial = final.with_name(f".{final.name}.restoring")  # not a leftover, so that the next try goes on with it
    problem = None
    with world.together():
        mirror = Mirror(recipe.checkpoint.mirror or "")
        partial.mkdir(parents=True, exist_ok=True)
        try:
            for stored in info.files[world.rank :: world.size]:
                mirror.download(step, stored, partial)
                world.watchdog.note_progress()
        except DamagedError as error:
            problem = str(error)
    problem = world.first(problem)
    with world.together():
        if world.is_main and not problem:
            mirror.download_records(step, run_dir)
            record_run_id(run_dir, info.run_id)
            info.write(partial)
            with contextlib.suppress(FileNotFoundError):
                set_aside(final)  # it is damaged, or it would have been the run's newest
            publish(partial, final)
        for leftover in final.parent.glob(".*.restoring") if world.is_main else ():
            shutil.rmtree(leftover, ignore_errors=True)
    return problem
