"""`did status`, `did logs` and `did cancel`. Each takes a run's folder, or a sweep's."""

import codecs
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from data_pipeline.errors import InputError
from did_megatron.checkpoints.store import checkpoint_folders, step_of
from did_megatron.console import printable
from did_megatron.training.run_folder import LOG_FILE, METRICS_FILE, read_metrics
from launchers.slurm.jobs import ATTEMPTS_FILE, Job

_READ_SECONDS, _ASK_SLURM_SECONDS = 0.25, 5.0


def status(folder: Path) -> None:
    for run_dir in _runs_in(folder):
        print(printable("\n".join([str(run_dir), *(f"  {name:<12}{text}" for name, text in _state_of(run_dir))])))


def cancel(folder: Path) -> None:
    for run_dir in _runs_in(folder):
        if (job := Job.of(run_dir)) and job.in_queue():
            job.cancel()
            print(printable(f"cancelled job {job.id} for {run_dir}; submit it again to resume"))
        else:
            print(printable(f"{run_dir} has no job in the queue"))


def logs(folder: Path, follow: bool) -> None:
    if (runs := _runs_in(folder)) != [folder]:
        raise InputError(f"{folder} holds several runs: name one, such as {runs[0]}")
    job = Job.of(folder)
    path, position, decoder = job.log if job else folder / LOG_FILE, 0, codecs.getincrementaldecoder("utf-8")("replace")
    if job and not path.exists():
        print(f"job {job.id} has written nothing yet", file=sys.stderr)
    asked = 0.0
    while True:
        if follow and job and time.monotonic() > asked + _ASK_SLURM_SECONDS:
            follow, asked = job.in_queue() is not None, time.monotonic()
        if path.exists():
            with path.open("rb") as file:  # opened anew, or NFS may not show what was added
                file.seek(position)
                while chunk := file.read(2**20):
                    print(printable(decoder.decode(chunk)), end="", flush=True)
                position = file.tell()
        if not follow:
            return
        time.sleep(_READ_SECONDS)


def _runs_in(folder: Path) -> list[Path]:
    def is_run(path: Path) -> bool:
        return (path / LOG_FILE).is_file() or Job.of(path) is not None

    runs = list(filter(is_run, [folder, *sorted(folder.iterdir())]))
    if not runs:
        raise InputError(f"{folder} is not the folder of a run or a sweep")
    return runs


def _state_of(run_dir: Path) -> Iterator[tuple[str, str]]:
    job, saved = Job.of(run_dir), [step_of(folder) for folder in checkpoint_folders(run_dir)]
    if job is None:
        yield "job", "none was submitted"
    elif queued := job.in_queue():
        yield "job", f"{job.id} {queued.state} for {queued.elapsed}, {queued.where}"
    elif job.steps is None:
        yield "job", f"{job.id} has ended; `did logs` has its report"
    elif saved and saved[-1] >= job.steps:
        yield "job", f"{job.id} has finished"
    else:
        yield "job", f"{job.id} has ended before the run did; `did logs` says why, and `did submit` resumes"
    if lines := read_metrics(run_dir):
        last, total = lines[-1], f" of {job.steps:,}" if job and job.steps else ""
        age = (time.time() - (run_dir / METRICS_FILE).stat().st_mtime) / 60
        yield "step", f"{last['step']:,}{total}, logged {age:,.0f} minutes ago"
        yield "loss", "not finite" if last["loss"] is None else f"{last['loss']:.4f}"
        yield "speed", f"{last['clean_tokens_per_second']:,.0f} clean tokens a second"
    if job is None or job.steps:
        yield "checkpoint", f"step {saved[-1]:,}" if saved else "none"
    if (attempts := run_dir / ATTEMPTS_FILE).exists() and (ends := attempts.read_text().splitlines()):
        yield "restarts", f"{len(ends)} attempts ended early, the last at {ends[-1]}"
    if job:
        yield "log", str(job.log)
