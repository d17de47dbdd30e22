"""The record of a folder's latest job, and what Slurm says of it."""

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field, ValidationError

from data_pipeline.errors import InputError
from data_pipeline.files import replace_text

FOLDER = "slurm"
ATTEMPTS_FILE = f"{FOLDER}/attempts.log"
_JOB_FILE = f"{FOLDER}/job.json"


class Queued(NamedTuple):
    state: str
    elapsed: str
    where: str  # its nodes, or why it waits


class Job(BaseModel):
    id: str = Field(pattern=r"^\d+(_\d+)?$")
    name: str
    log: Path
    steps: int | None

    @classmethod
    def of(cls, folder: Path) -> "Job | None":
        path = folder / _JOB_FILE
        try:
            return cls.model_validate_json(path.read_bytes()) if path.is_file() else None
        except ValidationError:
            raise InputError(f"{path} is damaged: see with squeue that no job is left, and delete it") from None

    def record_in(self, folder: Path) -> None:
        replace_text(folder / _JOB_FILE, self.model_dump_json(indent=1) + "\n")

    def in_queue(self) -> Queued | None:
        """Asked by name: `sacct` needs accounting, an old id is an error to `squeue`, and ids are used again."""
        listing = _slurm("squeue", "--all", "--array", "--noheader", f"--name={self.name}", "--format=%i|%T|%M|%R")
        rows = (line.split("|", 3) for line in listing.splitlines())
        return next((Queued(*row[1:]) for row in rows if row[0] == self.id), None)

    def cancel(self) -> None:
        _slurm("scancel", self.id)


def refuse_if_queued(folder: Path) -> None:
    if (job := Job.of(folder)) and (queued := job.in_queue()):
        raise InputError(f"job {job.id} for {folder} is still {queued.state}: wait, or end it with `did cancel`")


def _slurm(*command: str) -> str:
    if not shutil.which(command[0]):
        raise InputError(f"no {command[0]} on PATH: run this on the cluster's login node")
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise InputError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout
