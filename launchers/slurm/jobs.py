"""The record of a folder's latest Slurm job, and the Slurm commands that inspect and cancel it."""

import contextlib
import os
import shutil
import subprocess
import time
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError
from pydantic.dataclasses import dataclass

from did_megatron.console import say
from did_megatron.data_pipeline.files import replace_bytes
from did_megatron.errors import InputError
from did_megatron.training.run_folder import JOB_FILE, LOG_FILE

FOLDER = "slurm"
ATTEMPTS_FILE = f"{FOLDER}/attempts.log"
CANCELLED_FILE = f"{FOLDER}/cancelled"
POLL_SECONDS = 5.0  # between calls of squeue


class Queued(NamedTuple):
    """What `squeue` says of a job."""

    state: str
    elapsed: str
    where: str  # the job's nodes, or why it waits


@dataclass
class Job:
    """The record of a submitted job, which is kept in its run's folder."""

    id: Annotated[str, Field(pattern=r"^\d+(_\d+)?$")]
    name: str
    log: Path
    steps: int | None  # None if the job does not train
    # The first release stored neither of these.
    folder: Path | None = None
    save_seconds: int = 300

    @classmethod
    def of(cls, folder: Path) -> "Job | None":
        """A folder's latest job. A moved folder keeps its job. A copy has none, so it cannot cancel the original's."""
        if not (path := folder / JOB_FILE).is_file():
            return None
        try:
            job = TypeAdapter(cls).validate_json(path.read_bytes())
        except ValidationError:
            raise InputError(f"{path} is damaged: check with squeue that no job is left, and delete it") from None
        above_log = job.log.parent.parent
        original = job.folder or (above_log / folder.resolve().name if "_" in job.id else above_log)
        if os.path.isfile(original / JOB_FILE):  # noqa: PTH113  Path.is_file raises on a folder that we may not read
            return job if original.samefile(folder) else None
        moved_logs = (place / FOLDER / job.log.name for place in (folder.absolute(), folder.absolute().parent))
        job.log = next(filter(Path.exists, moved_logs), job.log)
        return job if shutil.which("squeue") else None  # the folder may have left the cluster

    def record_in(self, folder: Path) -> None:
        replace_bytes(folder / JOB_FILE, TypeAdapter(Job).dump_json(self, indent=1) + b"\n")


def runs_in(folder: Path) -> list[Path]:
    """The folder of a run, or the runs' folders in a sweep."""
    runs = [path for path in [folder, *sorted(folder.iterdir())] if (path / LOG_FILE).is_file() or Job.of(path)]
    if not runs:
        raise InputError(f"{folder} is not the folder of a run or a sweep")
    return runs


def queued_jobs(folders: Collection[Path]) -> dict[Path, tuple[Job, Queued]]:
    """The folders whose jobs are still in the queue, from one `squeue` call."""
    jobs = {folder: job for folder in folders if (job := Job.of(folder))}
    if not jobs:
        return {}
    # Ask by name: `sacct` needs accounting, `squeue` fails on an old id, and Slurm reuses ids.
    names = ",".join(sorted({job.name for job in jobs.values()}))
    listing = _slurm("squeue", "--all", "--array", "--noheader", f"--name={names}", "--format=%i|%T|%M|%R")
    rows = {row[0]: row[1:] for row in (line.split("|", 3) for line in listing.splitlines())}
    return {folder: (job, Queued(*rows[job.id])) for folder, job in jobs.items() if job.id in rows}


def refuse_if_queued(*folders: Path) -> None:
    for folder, (job, queued) in queued_jobs(folders).items():
        raise InputError(f"job {job.id} for {folder} is still {queued.state}: wait, or end it with `did cancel`")


def cancel_jobs(queue: dict[Path, tuple[Job, Queued]]) -> None:
    """Lets training jobs save, and ends all the jobs. `scancel` alone would leave only Slurm's KillWait to save in."""
    for folder in queue:
        (folder / CANCELLED_FILE).touch()
    started = time.monotonic()
    waited = 0.0
    while queue:
        training = {folder: job for folder, (job, queued) in queue.items() if job.steps and queued.state == "RUNNING"}
        saving = {folder: job for folder, job in training.items() if waited < job.save_seconds}
        if others := [job.id for folder, (job, _) in queue.items() if folder not in saving]:
            _slurm("scancel", *others)
        if not saving:
            return
        if not waited:
            say(f"waiting up to {max(job.save_seconds for job in saving.values())} s for a last checkpoint")
        # The signal is sent in every round, since ranks that are still starting miss it.
        with contextlib.suppress(InputError):  # a job may have just ended, or have no ranks yet
            _slurm("scancel", "--signal=USR2", *(job.id for job in saving.values()))
        time.sleep(min(1 + waited / 4, POLL_SECONDS))
        waited = time.monotonic() - started
        queue = queued_jobs(saving)


def _slurm(*command: str) -> str:
    if not shutil.which(command[0]):
        raise InputError(f"no {command[0]} on PATH: run this on the cluster's login node")
    # These variables are filters, and could hide a live job.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=variables)
    if result.returncode:
        raise InputError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
