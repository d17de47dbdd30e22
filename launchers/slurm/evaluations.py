"""`did submit --eval`: a job for each checkpoint that a run keeps for good."""

import shlex
from pathlib import Path
from typing import NamedTuple

from did_megatron.checkpoints.store import folder_for
from did_megatron.console import say
from did_megatron.evaluation.evaluation import EvalRequest
from did_megatron.launchers.slurm.batch import QUEUE_EVALUATIONS, BatchScript
from did_megatron.launchers.slurm.cluster import Cluster
from did_megatron.launchers.slurm.jobs import FOLDER
from did_megatron.recipes.plugins import trust_flag
from did_megatron.training.inputs import Inputs

_JOB_SCRIPT, _QUEUED = f"{FOLDER}/evaluate.sh", f"{FOLDER}/evaluations"
# The training job's script runs this now and then, outside any container. A refused job is tried again the next time.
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


class EvalJob(NamedTuple):
    """Options of `did eval`, and what they ask for."""

    words: list[str]
    request: EvalRequest


def evaluation_scripts(job: EvalJob, runs: list[Inputs], cluster: Cluster, dry_run: bool) -> dict[Path, str]:
    """The runs' evaluation scripts, by path. The options are checked now, and not first in a job a week from now."""
    request, files = job.request, dict[Path, str]()
    for inputs in runs:
        recipe = inputs.recipe
        request.open_data(recipe, inputs.train.tokenizer, say)
        words = [
            f"--processes={recipe.parallel.processes}",
            f"--device={recipe.run.device}",
            *trust_flag(recipe),
            *job.words,
        ]
        arguments = f'-m did_megatron.launchers.cli eval "$1" {shlex.join(words)}'
        files |= scripts_for(arguments, recipe.checkpoint.keep_every or inputs.steps, inputs, cluster)
    request.fetch(with_weights=not dry_run)
    return files


def scripts_for(arguments: str, every: int, inputs: Inputs, cluster: Cluster) -> dict[Path, str]:
    """Scripts that run Python every so many steps. Its arguments are shell text, in which `$1` is the checkpoint."""
    run_dir, one_node = Path(inputs.recipe.run.dir), cluster.model_copy(update={"nodes": 1})
    job = BatchScript(run_dir, one_node, inputs.recipe.parallel.processes, [], prefix="eval-")
    queue = _QUEUE.format(
        run=shlex.quote(str(run_dir)), queued=_QUEUED, job_script=_JOB_SCRIPT, last=inputs.steps, every=every
    )
    return {run_dir / _JOB_SCRIPT: job.script_for(arguments), run_dir / QUEUE_EVALUATIONS: queue}


def allow_again(run_dir: Path, step: int) -> None:
    """Lets the next job queue an evaluation of a step that has had one."""
    (run_dir / _QUEUED / folder_for(run_dir, step).name).unlink(missing_ok=True)
