"""The record of a folder's latest job, and what Slurm says of it."""

import contextlib
import os
import shutil
import subprocess
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from did_megatron.data_pipeline.files import replace_text
from did_megatron.errors import InputError
from did_megatron.training.run_folder import JOB_FILE

FOLDER = "slurm"
ATTEMPTS_FILE, CANCELLED_FILE = f"{FOLDER}/attempts.log", f"{FOLDER}/cancelled"


class Queued(NamedTuple):
    """What `squeue` says of a job."""

    state: str
    elapsed: str
    where: str  # its nodes, or why it waits


class Job(BaseModel):
    """The record of a submitted job, which is kept in its run's folder."""

    model_config = ConfigDict(frozen=True)

    id: str = Field(pattern=r"^\d+(_\d+)?$")
    name: str
    log: Path
    steps: int | None
    # The first release wrote neither.
    folder: Path | None = None
    save_seconds: int = 300

    @classmethod
    def of(cls, folder: Path) -> "Job | None":
        """A folder's latest job, if any. A moved folder keeps it, but not a copy, which could cancel the original's."""
        path = folder / JOB_FILE
        try:
            job = cls.model_validate_json(path.read_bytes()) if path.is_file() else None
        except ValidationError:
            raise InputError(f"{path} is damaged: see with squeue that no job is left, and delete it") from None
        if job is None:
            return None
        above_log = job.log.parent.parent
        home = job.folder or (above_log / folder.resolve().name if "_" in job.id else above_log)
        if os.path.isfile(home / JOB_FILE):  # noqa: PTH113  it may be out of our reach
            return job if home.samefile(folder) else None
        moved = (place.absolute() / FOLDER / job.log.name for place in (folder, folder.absolute().parent))
        return (
            job.model_copy(update={"log": next(filter(Path.exists, moved), job.log)})
            if shutil.which("squeue")
            else None
        )

    def record_in(self, folder: Path) -> None:
        replace_text(folder / JOB_FILE, self.model_dump_json(indent=1) + "\n")

    def in_queue(self) -> Queued | None:
        return in_queue([self]).get(self)


def jobs_of(folders: Iterable[Path]) -> dict[Path, Job]:
    return {folder: job for folder in folders if (job := Job.of(folder))}


def in_queue(jobs: Collection[Job]) -> dict[Job, Queued]:
    """The state of each job that is still in the queue, from one `squeue` call.

    It asks by name: `sacct` needs accounting, an old id is an error to `squeue`, and ids are used again.
    """
    if not jobs:
        return {}
    names = ",".join(sorted({job.name for job in jobs}))
    listing = _slurm("squeue", "--all", "--array", "--noheader", f"--name={names}", "--format=%i|%T|%M|%R")
    rows = {row[0]: row[1:] for row in (line.split("|", 3) for line in listing.splitlines())}
    return {job: Queued(*rows[job.id]) for job in jobs if job.id in rows}


def end_now(jobs: Collection[Job]) -> None:
    if jobs:
        _slurm("scancel", *(job.id for job in jobs))


def ask_to_save(jobs: Collection[Job]) -> None:
    if jobs:
        with contextlib.suppress(InputError):  # one may have just ended, or have no ranks yet
            _slurm("scancel", "--signal=USR2", *(job.id for job in jobs))


def refuse_if_queued(*folders: Path) -> None:
    jobs = jobs_of(folders)
    queue = in_queue(jobs.values())
    for folder, job in jobs.items():
        if job in queue:
            raise InputError(
                f"job {job.id} for {folder} is still {queue[job].state}: wait, or end it with `did cancel`"
            )


def _slurm(*command: str) -> str:
    if not shutil.which(command[0]):
        raise InputError(f"no {command[0]} on PATH: run this on the cluster's login node")
    # These are filters, and would hide a live job.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=variables)
    if result.returncode:
        raise InputError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
