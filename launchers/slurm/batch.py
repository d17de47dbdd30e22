"""Writes a job's batch script and submits it."""

import contextlib
import io
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError
from submitit.helpers import clean_env

from did_megatron.errors import InputError
from did_megatron.launchers.slurm import requeueing
from did_megatron.launchers.slurm.cluster import Cluster
from did_megatron.launchers.slurm.jobs import ATTEMPTS_FILE, CANCELLED_FILE, FOLDER, Job
from did_megatron.launchers.slurm.node import FIRST_NODE, run_node

QUEUE_EVALUATIONS = f"{FOLDER}/queue-evaluations.sh"
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_ACCOUNT")


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise InputError("no sbatch on PATH: submit from a cluster's login node. --dry-run prints the script")


class _Executor(SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 2  # lets a dry run write its script on a machine with no Slurm


class Task(NamedTuple):
    """The folder and command of one job, or of one element of an array."""

    folder: Path
    module_and_arguments: list[str]  # what each rank runs
    steps: int | None = None


@dataclass(frozen=True)
class BatchScript:
    """The batch script of a Slurm job. Several tasks make an array. An evaluation's script has no tasks."""

    folder: Path
    cluster: Cluster
    ranks: int  # on each node
    tasks: list[Task]
    requeues: bool = True
    saved: str = requeueing.NEWEST_CHECKPOINT  # a shell command that shows the progress of the task in `$run`
    evaluates: bool = False  # whether each task's folder has a script that queues evaluations

    def __post_init__(self) -> None:
        if {"%", "\\"} & set(str(self.folder)) or not str(self.folder).isprintable():
            raise InputError(f"Slurm cannot write a log under {str(self.folder)!r}: avoid %, \\ and line breaks")

    def script(self, python_arguments: str | None = None) -> str:
        """The script's text. It runs the tasks, or else Python with these arguments, which are shell text."""
        executor = self._executor()
        if len(self.tasks) > 1:
            executor.parameters["map_count"] = len(self.tasks)
        command = f"{executor.python} {python_arguments}" if python_arguments else executor._submitit_command_str
        return executor._make_submission_file_text(command, "")

    def submit(self) -> list[Job]:
        """Submits the tasks, and records each one's job in its folder."""
        for task in self.tasks:
            (task.folder / FOLDER).mkdir(parents=True, exist_ok=True)
            (task.folder / ATTEMPTS_FILE).unlink(missing_ok=True)
            (task.folder / CANCELLED_FILE).unlink(missing_ok=True)
        seconds = self.cluster.save_seconds
        node = partial(run_node, self.ranks, 0.9 * seconds)  # the script needs the rest of the time to requeue
        site = {name: value for name, value in os.environ.items() if name.startswith(_SITE_VARIABLES)}
        try:
            # Slurm's variables would override the script, for example with the size of an enclosing job.
            with clean_env(), contextlib.redirect_stderr(io.StringIO()) as warnings:
                os.environ.update(site)
                submitted = self._executor().map_array(node, [task.module_and_arguments for task in self.tasks])
        except FailedJobError as error:
            raise InputError(f"Slurm refused the job: {str(error).strip()}") from None
        sys.stderr.write(warnings.getvalue())
        jobs = []
        for (folder, _, steps), job in zip(self.tasks, submitted, strict=True):
            log = self.folder / FOLDER / f"{job.job_id}.log"
            jobs.append(Job(job.job_id, self._name, log, steps, folder.absolute(), seconds))
            jobs[-1].record_in(folder)
        return jobs

    @property
    def python(self) -> str:
        """The command that starts Python. -P keeps modules in the working folder from shadowing ours."""
        return f"{self.cluster.python or shlex.quote(sys.executable)} -P"

    @property
    def _name(self) -> str:
        return ("did-" if self.tasks else "did-eval-") + re.sub(r"[^\w.-]", "_", self.folder.name, flags=re.ASCII)[:60]

    def _executor(self) -> SlurmExecutor:
        cluster = self.cluster
        cpus = cluster.cpus or 8 * cluster.gpus or self.ranks
        # All nodes and attempts of a job append to one log.
        log = str(self.folder / FOLDER / {0: "eval-%j.log", 1: "%j.log"}.get(len(self.tasks), "%A_%a.log"))
        options: dict[str, Any] = {"output": log, "requeue" if self.requeues else "no-requeue": True}
        for name, value in cluster.sbatch.items():
            if value.lower() != "false":
                options[name] = True if value.lower() in ("true", "") else value
        srun = ["srun", "--unbuffered", "--output", log, "--open-mode=append", f"--cpus-per-task={cpus}"]
        srun += ["--kill-on-bad-exit=0", "--wait=60"]  # when one node ends, the others get a minute to save
        srun += ["--export=ALL", *cluster.srun]  # srun would inherit sbatch's --export=NONE
        executor = _Executor(self.folder / FOLDER, python=f"{shlex.join(srun)} {self.python}")
        executor.update_parameters(
            job_name=self._name,
            partition=cluster.partition,
            account=cluster.account,
            qos=cluster.qos,
            nodes=cluster.nodes,
            ntasks_per_node=1,
            cpus_per_task=cpus,
            gres=f"gpu:{cluster.gpus}" if cluster.gpus else None,
            time=cluster.minutes,
            signal_delay_s=cluster.save_seconds,
            wckey=None,
            stderr_to_stdout=True,
            additional_parameters=options,
            setup=self._setup(),
            use_srun=False,  # submitit's srun would write a separate log
            teardown=self._teardown() if self.requeues else None,
        )
        return executor

    def _setup(self) -> list[str]:
        lines = ["set -e", *self.cluster.setup, "set +e"]
        lines += [f"export {name}={shlex.quote(value)}" for name, value in self.cluster.env.items()]
        lines.append('unset "${!SBATCH_@}" "${!SQUEUE_@}" "${!SCANCEL_@}"')  # they would affect the commands below
        lines.append(f"export {FIRST_NODE}=$SLURMD_NODENAME SUBMITIT_LOG_LEVEL=ERROR")
        lines += ["runs=(", *(f"  {shlex.quote(str(task.folder))}" for task in self.tasks), ")"]
        lines.append("run=${runs[${SLURM_ARRAY_TASK_ID:-0}]}")
        if self.evaluates:
            lines += [f'while sleep 30; do bash "$run/{QUEUE_EVALUATIONS}"; done &', "watcher=$!"]
        return lines

    def _teardown(self) -> list[str]:
        lines = ["status=$?"]
        if self.evaluates:
            lines += ['kill "$watcher"', f'bash "$run/{QUEUE_EVALUATIONS}"']
        lines.append(requeueing.EXIT_IF_DONE)
        if self.tasks:
            return [*lines, requeueing.requeue_while_progressing(self.saved, self.cluster.retries)]
        return [*lines, requeueing.requeue_after_any_failure(self.cluster.retries)]
