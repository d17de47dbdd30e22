"""Starts `did prepare` on this machine or as a Slurm array. Run as a module, it is one task of that array."""

import contextlib
import fcntl
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock

from did_megatron.console import print_error, printable, say, status_for
from did_megatron.data_pipeline.dataset import Dataset, count_empty, describe_empty
from did_megatron.data_pipeline.prepare import Preparation
from did_megatron.data_pipeline.shards import Manifest
from did_megatron.data_pipeline.sources import listed
from did_megatron.data_pipeline.workers import run_parts, usable_cores
from did_megatron.errors import InputError, OutageError
from did_megatron.launchers.slurm.jobs import refuse_if_queued
from did_megatron.training.run_folder import JOB_FILE


def prepare_here(preparation: Preparation, workers: int | None) -> None:
    _refuse_while_queued(preparation)
    _print(preparation.run(workers or usable_cores(), say))


def submit_preparation(preparation: Preparation, profile: str, overrides: Sequence[str], workers: int | None) -> None:
    from did_megatron.launchers.slurm.batch import BatchScript, Task, require_slurm
    from did_megatron.launchers.slurm.cluster import take_cluster

    cluster, _ = take_cluster(profile, overrides)
    folder = _job_folder(preparation)
    parts = len(preparation.parts())
    count = min(cluster.nodes, parts)
    cpus = cluster.cpus or 8 * cluster.gpus or 1
    tasks = [
        Task(folder / f"task-{index}", [__name__, str(folder), str(index), str(count), str(workers or cpus)])
        for index in range(count)
    ]
    # A shell command that counts a task's finished shards, from which the job script tells whether it makes progress.
    records = shlex.quote(str(preparation.work / "parts"))
    print_records = (
        f"for part in $(seq ${{run##*-}} {count} {parts - 1}); do cat {records}/$part.json; done 2>/dev/null"
    )
    saved = f"""echo $({print_records} | grep -o '"sha256"' | wc -l) shards"""
    batch = BatchScript(folder, cluster.model_copy(update={"nodes": 1, "gpus": 0, "cpus": cpus}), 1, tasks, saved=saved)
    require_slurm()
    _refuse_while_queued(preparation)
    with preparation.locked(say):
        is_new = not folder.exists()
        try:
            folder.mkdir(exist_ok=True)
            preparation.save(folder)
            jobs = batch.submit()
        except BaseException:
            if is_new and not any(folder.glob(f"task-*/{JOB_FILE}")):
                shutil.rmtree(folder, ignore_errors=True)
            raise
    if count < cluster.nodes:
        say(f"the input makes {parts} parts, so the array has {count} tasks")
    if whole := preparation.huge_whole_files():
        say(f"warning: one task reads the whole of {listed(whole)}. docs/data.md lists the formats that are divided")
    print(printable(f"submitted job {jobs[0].id.partition('_')[0]}; {preparation.out} appears when its last task ends"))
    say(f"`did status` and `did cancel` take {folder}, and `did logs` takes a task's folder in it")


def _job_folder(preparation: Preparation) -> Path:
    out = preparation.out.resolve()
    return out.parent / f"{out.name}.slurm"


def _refuse_while_queued(preparation: Preparation) -> None:
    refuse_if_queued(*sorted(_job_folder(preparation).glob("task-*")))


def _print(manifests: dict[Path, Manifest]) -> None:
    for folder, manifest in manifests.items():
        dataset = Dataset(folder)
        empty = count_empty(manifest, map(dataset.read, manifest.shards if manifest.has_prompts else []))
        print(printable(f"{folder}: {manifest}{describe_empty(empty)}"))


@contextlib.contextmanager
def _cleaning_up(preparation: Preparation, folder: Path) -> Iterator[None]:
    """After bad input, which no requeue can fix, the last running task cleans up. Each holds a shared lock."""
    with (folder / ".working").open("a+") as working:
        fcntl.flock(working, fcntl.LOCK_SH)
        try:
            yield
        except OutageError:
            raise
        except InputError:
            fcntl.flock(working, fcntl.LOCK_UN)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(working, fcntl.LOCK_EX | fcntl.LOCK_NB)
                preparation.clean_up(say)
            raise


def _run_task(folder: Path, index: int, count: int, workers: int) -> None:
    preparation = Preparation.load(folder)
    parts = preparation.parts()
    with _cleaning_up(preparation, folder):
        if not preparation.is_done:
            preparation.work.mkdir(exist_ok=True)  # a task that failed may have removed it
            run_parts(parts[index::count], workers, say)
        with FileLock(folder / ".lock"):  # whichever task ends last finds every part finished
            if not preparation.is_done and all(part.record().finished for part in reversed(parts)):
                _print(preparation.assemble(say))
            else:
                say(f"task {index} has finished its parts")


if __name__ == "__main__":
    try:
        _run_task(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    except (InputError, OSError) as error:
        print_error(error)
        sys.exit(status_for(error))
