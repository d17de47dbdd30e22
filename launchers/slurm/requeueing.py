"""How a job's script ends. It is shell, so that it works when Python does not, and outside any container."""

from did_megatron.console import INPUT_ERROR_STATUS
from did_megatron.launchers.slurm.jobs import ATTEMPTS_FILE, CANCELLED_FILE

NEWEST_CHECKPOINT = """ls "$run/checkpoints" 2>/dev/null | grep -x 'step-[0-9]*' | tail -n 1"""

# A job that Slurm is already cancelling or requeueing is left alone.
_UNLESS_ENDING = """[ "$(squeue --noheader --jobs="$job" --format=%T)" = COMPLETING ] && exit "$status\""""
# The pauses outlast a controller's restart, or its backup's taking over.
_REQUEUE = """\
for pause in 1 2 4 8 15 30 60 60 60 0; do
  scontrol requeue "$job" && exit "$status"
  sleep "$pause"
done
echo "error: Slurm did not requeue the job, so it ends; submit it again"
exit "$status"
"""


def until_done(saved: str, retries: int) -> str:
    """Shell that requeues a failed job, unless it was cancelled, had bad input or has stopped making progress.

    `saved` is a command whose output changes when the task in `$run` gets further.
    """
    return f"""\
[ "$status" = 0 ] && exit 0
saved=$({saved})
saved=${{saved:-nothing}}
if [ -e "$run/{CANCELLED_FILE}" ]; then
  echo "the job was cancelled, and has saved $saved"
  scancel "$job"
  exit "$status"
fi
{_UNLESS_ENDING}
echo "$(date '+%F %T') status $status, saved $saved" >> "$run/{ATTEMPTS_FILE}" || exit "$status"
if [ "$status" = {INPUT_ERROR_STATUS} ]; then
  echo "error: another attempt would meet the same error, so the job ends; it has saved $saved"
  exit "$status"
fi
if [ "$(grep -c "saved $saved\\$" "$run/{ATTEMPTS_FILE}")" -gt {retries} ]; then
  echo "error: nothing new was saved after {retries} requeues (cluster.retries), so the job ends"
  exit "$status"
fi
echo "the run ended with status $status and has saved $saved; requeueing"
{_REQUEUE}"""


def after_any_failure(retries: int) -> str:
    """Shell that requeues a job after any failure, up to `retries` times.

    It is for a job whose input was checked when it was submitted, and that saves nothing on its way.
    """
    return f"""\
[ "$status" = 0 ] && exit 0
job=$SLURM_JOB_ID
{_UNLESS_ENDING}
if [ "${{SLURM_RESTART_COUNT:-0}}" -ge {retries} ]; then
  echo "error: the job still fails after {retries} requeues (cluster.retries), so it ends"
  exit "$status"
fi
echo "the job ended with status $status; requeueing"
{_REQUEUE}"""
