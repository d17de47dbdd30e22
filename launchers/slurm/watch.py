"""`did status`, `did logs` and `did cancel`. Each takes a run's folder, or a sweep's."""

import codecs
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from did_megatron.checkpoints.store import checkpoint_folders, newest_readable, step_of
from did_megatron.console import printable, say, time_left
from did_megatron.data_pipeline.files import is_taken
from did_megatron.errors import InputError
from did_megatron.launchers.slurm.jobs import (
    ATTEMPTS_FILE,
    CANCELLED_FILE,
    Job,
    Queued,
    ask_to_save,
    end_now,
    in_queue,
    jobs_of,
)
from did_megatron.training.run_folder import LOG_FILE, METRICS_FILE, read_facts, read_metrics

_READ_SECONDS, _ASK_SLURM_SECONDS = 0.25, 5.0


def status(folder: Path) -> None:
    jobs = jobs_of(runs := _runs_in(folder))
    queue = in_queue(jobs.values())
    for run_dir in runs:
        job = jobs.get(run_dir)
        rows = _state_of(run_dir, job, queue.get(job) if job else None)
        print(printable("\n".join([str(run_dir), *(f"  {name:<12}{text}" for name, text in rows)])))


def cancel(folder: Path) -> None:
    """Lets a folder's jobs save, and then ends them. `scancel` alone would leave only Slurm's KillWait to save in."""
    jobs = jobs_of(runs := _runs_in(folder))
    queue = cancelled = in_queue(jobs.values())
    for run_dir in (run_dir for run_dir, job in jobs.items() if job in queue):
        (run_dir / CANCELLED_FILE).touch()
    start, is_told = time.monotonic(), False
    while queue:
        waited = time.monotonic() - start
        saving = [job for job in queue if job.steps and queue[job].state == "RUNNING" and waited < job.save_seconds]
        end_now(queue.keys() - set(saving))
        ask_to_save(saving)  # again and again, since ranks that are only starting miss it
        if saving and not is_told:
            is_told = True
            say(f"waiting up to {max(job.save_seconds for job in saving)} s for a last checkpoint")
        time.sleep(min(1 + waited / 4, _ASK_SLURM_SECONDS) if saving else 0)
        queue = in_queue(saving)
    for run_dir in runs:
        if (job := jobs.get(run_dir)) and job in cancelled:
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


def _total_steps(run_dir: Path, job: Job | None, queued: Queued | None) -> int | None:
    facts = read_facts(run_dir)
    if job and (queued or not (facts and facts.steps)):
        return job.steps
    if facts and facts.steps:
        return facts.steps
    return checkpoint.info.recipe.train.steps if (checkpoint := newest_readable(run_dir)) else None


def _state_of(run_dir: Path, job: Job | None, queued: Queued | None) -> Iterator[tuple[str, str]]:
    saved, total = max(map(step_of, checkpoint_folders(run_dir)), default=0), _total_steps(run_dir, job, queued)
    is_training = queued.state == "RUNNING" if queued else is_taken(run_dir)
    trains = job is None or job.steps is not None
    if trains:
        idle = (
            "waiting" if queued else "finished" if total and saved >= total else "stopped" if total else "not training"
        )
        yield "state", "training" if is_training else idle
    if job is None:
        yield "job", "none was submitted"
    elif queued:
        yield "job", f"{job.id} {queued.state} for {queued.elapsed}, {queued.where}"
    elif job.steps is None:
        yield "job", f"{job.id} has ended; `did logs` has its report"
    elif saved >= job.steps:
        yield "job", f"{job.id} has finished"
    else:
        yield "job", f"{job.id} has ended before the run did; `did logs` says why, and `did submit` resumes"
    if lines := read_metrics(run_dir):
        last, age = lines[-1], (time.time() - (run_dir / METRICS_FILE).stat().st_mtime) / 60
        share = f" of {total:,} ({100 * last['step'] // total}%)" if total else ""
        yield "step", f"{last['step']:,}{share}, logged {age:,.0f} minutes ago"
        yield "loss", "not finite" if last["loss"] is None else f"{last['loss']:.4f}"
        yield "speed", f"{last['clean_tokens_per_second']:,.0f} clean tokens a second"
        if total and (left := total - (last["step"] if is_training else saved)) > 0:
            yield "time", f"{time_left(left, last['steps_per_second'])} at that speed"
    elif total:
        yield "step", f"none logged yet, of {total:,}"
    if trains:
        yield "checkpoint", f"step {saved:,}" if saved else "none"
    if (attempts := run_dir / ATTEMPTS_FILE).exists() and (ends := attempts.read_text().splitlines()):
        yield "restarts", f"{len(ends)} attempts ended early, the last at {ends[-1]}"
    if job:
        yield "log", str(job.log)
