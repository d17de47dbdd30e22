"""The scripts that evaluate a run's checkpoints, each in a separate Slurm job."""

import shlex
from pathlib import Path

from did_megatron.launchers.slurm.batch import QUEUE_EVALUATIONS, BatchScript
from did_megatron.launchers.slurm.cluster import Cluster
from did_megatron.launchers.slurm.jobs import FOLDER
from did_megatron.training.inputs import Inputs

QUEUED = f"{FOLDER}/evaluations"  # holds a file for each checkpoint whose evaluation was queued
_JOB_SCRIPT = f"{FOLDER}/evaluate.sh"
# The training job runs this periodically, outside any container. A job that Slurm refuses is tried again next time.
_QUEUE = """\
run={run}
mkdir -p "$run/{queued}" && exec 9> "$run/{queued}/.lock" && flock 9 || exit
for name in ${{!SLURM_@}} ${{!SRUN_@}} ${{!SBATCH_@}} ${{!SUBMITIT_@}}; do
  case $name in SLURM_CONF* | SLURM_CLUSTERS | SLURM_ACCOUNT) ;; *) unset "$name" ;; esac
done
for name in $(ls "$run/checkpoints" 2>/dev/null | grep -x 'step-[0-9]*'); do
  step=$((10#${{name#step-}}))
  if (( step == {last} || step % {every} == 0 )) && [ ! -e "$run/{queued}/$name" ]; then
    job=$(sbatch --parsable "$run/{job_script}" "$run/checkpoints/$name") || exit
    echo "$job" > "$run/{queued}/$name"
    echo "step $step: queued its evaluation as job $job"
  fi
done
"""


def evaluation_scripts(arguments: str, every: int, inputs: Inputs, cluster: Cluster) -> dict[Path, str]:
    """Scripts, by path, that run Python on the checkpoint of every so many steps, and on the last.

    `arguments` is shell text, in which `$1` is the checkpoint.
    """
    run_dir = inputs.folder
    job = BatchScript(run_dir, cluster.model_copy(update={"nodes": 1}), inputs.recipe.parallel.processes, [])
    queue = _QUEUE.format(
        run=shlex.quote(str(run_dir)), queued=QUEUED, job_script=_JOB_SCRIPT, last=inputs.steps, every=every
    )
    return {run_dir / _JOB_SCRIPT: job.script(arguments), run_dir / QUEUE_EVALUATIONS: queue}
