"""`did status`: shows the state of a run or a sweep."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

from did_megatron.checkpoints.mirror.uploader import MirrorState
from did_megatron.checkpoints.store import checkpoint_folders, newest_readable, step_of
from did_megatron.console import printable, time_left
from did_megatron.data_pipeline.files import is_taken
from did_megatron.launchers.slurm.jobs import ATTEMPTS_FILE, Job, Queued, queued_jobs, runs_in
from did_megatron.training.layer_faults import LayerWatch
from did_megatron.training.run_folder import METRICS_FILE, read_facts, read_metrics


def add_arguments(command: ArgumentParser) -> None:
    command.add_argument("folder", type=Path, metavar="RUN_DIR")


def run(arguments: Namespace) -> None:
    runs = runs_in(arguments.folder)
    queue = queued_jobs(runs)
    for run_dir in runs:
        job, queued = queue.get(run_dir) or (Job.of(run_dir), None)
        print(printable(str(run_dir)))
        for name, text in _rows(run_dir, job, queued):
            print(printable(f"  {name:<12}{text}"))


def _total_steps(run_dir: Path, job: Job | None, queued: Queued | None) -> int | None:
    """The run's length. A queued job may have changed it since the run last started."""
    if not queued and (facts := read_facts(run_dir)) and facts.steps:
        return facts.steps
    if job:
        return job.steps
    return checkpoint.info.recipe.train.steps if (checkpoint := newest_readable(run_dir)) else None


def _rows(run_dir: Path, job: Job | None, queued: Queued | None) -> Iterator[tuple[str, str]]:
    saved = max(map(step_of, checkpoint_folders(run_dir)), default=0)
    total = _total_steps(run_dir, job, queued)
    is_training = queued.state == "RUNNING" if queued else is_taken(run_dir)
    if job is None or job.steps is not None:  # the jobs of `did prepare` and `did doctor` have no steps
        idle = "not training" if not total else "finished" if saved >= total else "stopped"
        yield "state", "training" if is_training else "waiting" if queued else idle
        yield "checkpoint", f"step {saved:,}" if saved else "none"
    if mirror := MirrorState.of(run_dir):
        yield "mirror", str(mirror)
    if lines := read_metrics(run_dir):
        last = lines[-1]
        minutes = (time.time() - (run_dir / METRICS_FILE).stat().st_mtime) / 60
        share = f" of {total:,} ({100 * last['step'] // total}%)" if total else ""
        yield "step", f"{last['step']:,}{share}, logged {minutes:,.0f} minutes ago"
        yield "loss", "not finite" if last["loss"] is None else f"{last['loss']:.4f}"
        if fault := LayerWatch(lines).fault:
            yield "layers", f"{fault}; {fault.way_back(run_dir)}"
        yield "speed", f"{last['clean_tokens_per_second']:,.0f} clean tokens a second"
        if total and (left := total - (last["step"] if is_training else saved)) > 0:
            yield "time", f"{time_left(left, last['steps_per_second'])} at that speed"
    elif total:
        yield "step", f"none logged yet, of {total:,}"
    yield "job", f"{job.id} {_job_state(job, queued, saved)}" if job else "none was submitted"
    if (attempts := run_dir / ATTEMPTS_FILE).exists() and (ends := attempts.read_text().splitlines()):
        yield "restarts", f"{len(ends)} attempts ended early, the last at {ends[-1]}"
    if job:
        yield "log", str(job.log)


def _job_state(job: Job, queued: Queued | None, saved: int) -> str:
    if queued:
        return f"{queued.state} for {queued.elapsed}, {queued.where}"
    if job.steps is None:
        return "has ended; `did logs` has its report"
    if saved >= job.steps:
        return "has finished"
    return "has ended before the run did; `did logs` says why, and `did submit` resumes"
