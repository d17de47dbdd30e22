"""A job's batch script, and its way into the queue."""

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
from typing import Any

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError
from submitit.helpers import clean_env

from did_megatron.errors import InputError
from did_megatron.launchers.slurm.cluster import Cluster
from did_megatron.launchers.slurm.jobs import ATTEMPTS_FILE, CANCELLED_FILE, FOLDER, Job
from did_megatron.launchers.slurm.node import FIRST_NODE, run_node
from did_megatron.launchers.slurm.requeueing import NEWEST_CHECKPOINT, after_any_failure, until_done

QUEUE_EVALUATIONS = f"{FOLDER}/queue-evaluations.sh"
_QUEUE_SECONDS = 30
_SITE_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_ACCOUNT")
# They would beat the options of the Slurm commands in a script.
_UNSET_OPTIONS = 'unset "${!SBATCH_@}" "${!SQUEUE_@}" "${!SCANCEL_@}"'


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise InputError("no sbatch on PATH: submit from a cluster's login node. --dry-run prints the script")


class _Executor(SlurmExecutor):
    @classmethod
    def affinity(cls) -> int:
        return 2  # it can write a script on a machine with no Slurm


@dataclass(frozen=True)
class Task:
    """The command and folder of one job, or of one element of an array."""

    folder: Path
    module_and_arguments: list[str]  # what each rank runs
    steps: int | None = None


@dataclass(frozen=True)
class BatchScript:
    """The batch script of one Slurm job, or of an array if there are several tasks."""

    folder: Path
    cluster: Cluster
    ranks: int  # on each node
    tasks: list[Task]
    requeues: bool = True
    saved: str = NEWEST_CHECKPOINT  # a shell command whose output changes when the task in `$run` gets further
    evaluates: bool = False  # whether each task's folder has a script that queues evaluations
    prefix: str = ""  # of the job's name and its log's

    def __post_init__(self) -> None:
        if {"%", "\\"} & set(str(self.folder)) or not str(self.folder).isprintable():
            raise InputError(f"Slurm cannot write a log under {str(self.folder)!r}: avoid %, \\ and line breaks")

    def script(self) -> str:
        executor = self._executor()
        if self._is_array:
            executor.parameters["map_count"] = len(self.tasks)
        return executor._make_submission_file_text(executor._submitit_command_str, "")

    def script_for(self, arguments: str) -> str:
        """The script of a job that runs Python with these arguments, which are shell text, in place of any task."""
        executor = self._executor()
        return executor._make_submission_file_text(f"{executor.python} {arguments}", "")

    def submit(self) -> list[Job]:
        # Ranks that have not stopped by then are killed, which leaves the script time to requeue.
        node = partial(run_node, self.ranks, 0.9 * self.cluster.save_seconds)
        for task in self.tasks:
            (task.folder / FOLDER).mkdir(parents=True, exist_ok=True)
            for name in (ATTEMPTS_FILE, CANCELLED_FILE):
                (task.folder / name).unlink(missing_ok=True)
        site = {name: value for name, value in os.environ.items() if name.startswith(_SITE_VARIABLES)}
        try:
            # Or a job submitted from inside another would inherit its cores and memory, and SBATCH_ variables
            # would beat the script.
            with clean_env(), contextlib.redirect_stderr(io.StringIO()) as warnings:
                os.environ.update(site)
                submitted = self._executor().map_array(node, [task.module_and_arguments for task in self.tasks])
        except FailedJobError as error:
            raise InputError(f"Slurm refused the job: {str(error).strip()}") from None
        sys.stderr.write(warnings.getvalue())
        jobs = []
        for task, job in zip(self.tasks, submitted, strict=True):
            log = self._log.replace("%A_%a" if self._is_array else "%j", job.job_id)
            own = {"steps": task.steps, "folder": task.folder.absolute(), "save_seconds": self.cluster.save_seconds}
            jobs.append(Job.model_validate({"id": job.job_id, "name": self._name, "log": log} | own))
            jobs[-1].record_in(task.folder)
        return jobs

    def command_of(self, task: Task) -> str:
        """The shell command that each rank of a task runs."""
        return f"{self._python} -m {shlex.join(task.module_and_arguments)}"

    @property
    def _python(self) -> str:
        """The command that starts Python. -P keeps the user's modules, in the working folder, from shadowing ours."""
        return f"{self.cluster.python or shlex.quote(sys.executable)} -P"

    @property
    def _is_array(self) -> bool:
        return len(self.tasks) > 1

    @property
    def _name(self) -> str:
        return f"did-{self.prefix}" + re.sub(r"[^\w.-]", "_", self.folder.name, flags=re.ASCII)[:60]

    @property
    def _log(self) -> str:
        """The path pattern of a job's log, which is one file for all nodes and attempts."""
        return str(self.folder / FOLDER / f"{self.prefix}{'%A_%a' if self._is_array else '%j'}.log")

    def _executor(self) -> SlurmExecutor:
        cluster = self.cluster
        cpus = cluster.cpus or 8 * cluster.gpus or self.ranks
        options: dict[str, Any] = {"output": self._log, "requeue" if self.requeues else "no-requeue": True}
        for name, value in cluster.sbatch.items():
            if value.lower() != "false":
                options[name] = value.lower() in ("true", "") or value
        srun = [
            *("srun", "--unbuffered", "--output", self._log, "--open-mode=append", f"--cpus-per-task={cpus}"),
            # When one node's ranks have ended, the others get a minute to save or to print their stacks.
            *("--kill-on-bad-exit=0", "--wait=60"),
            *("--export=ALL", *cluster.srun),  # or it would inherit sbatch's --export=NONE
        ]
        executor = _Executor(self.folder / FOLDER, python=f"{shlex.join(srun)} {self._python}")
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
            use_srun=False,  # it would name a log of its own
            teardown=self._teardown(),
        )
        return executor

    def _setup(self) -> list[str]:
        variables = [f"export {name}={shlex.quote(value)}" for name, value in self.cluster.env.items()]
        own = ["set -e", *self.cluster.setup, "set +e"] if self.cluster.setup else []
        lines = [*own, *variables, _UNSET_OPTIONS, f"export {FIRST_NODE}=$SLURMD_NODENAME SUBMITIT_LOG_LEVEL=ERROR"]
        lines += self._which_task() if self.requeues and self.tasks else []
        if self.evaluates:
            lines += [f'while sleep {_QUEUE_SECONDS}; do bash "$run/{QUEUE_EVALUATIONS}"; done &', "watcher=$!"]
        return lines

    def _which_task(self) -> list[str]:
        folders = [shlex.quote(str(task.folder)) for task in self.tasks]
        if not self._is_array:
            return [f"run={folders[0]}", "job=$SLURM_JOB_ID"]
        runs = ["runs=(", *(f"  {folder}" for folder in folders), ")"]
        return [*runs, "run=${runs[$SLURM_ARRAY_TASK_ID]}", "job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"]

    def _teardown(self) -> list[str] | None:
        if not self.requeues:
            return None
        last_look = ['kill "$watcher"', f'bash "$run/{QUEUE_EVALUATIONS}"'] if self.evaluates else []
        retries = self.cluster.retries
        return ["status=$?", *last_look, until_done(self.saved, retries) if self.tasks else after_any_failure(retries)]
