"""The end of a job's script, which decides whether to requeue the job.

This is shell code, so that it works when Python does not, and outside any container.
"""

from did_megatron.console import INPUT_ERROR_STATUS
from did_megatron.launchers.slurm.jobs import ATTEMPTS_FILE, CANCELLED_FILE

NEWEST_CHECKPOINT = """ls "$run/checkpoints" 2>/dev/null | grep -x 'step-[0-9]*' | tail -n 1"""

# A job that Slurm is already cancelling or requeueing is left alone.
_EXIT_IF_ENDING = '[ "$(squeue --noheader --jobs="$job" --format=%T)" = COMPLETING ] && exit "$status"'
# The pauses outlast a restart of the controller.
_REQUEUE = """\
for pause in 1 2 4 8 15 30 60 60 60 0; do
  scontrol requeue "$job" && exit "$status"
  sleep "$pause"
done
give_up "Slurm did not requeue the job; submit it again"
"""
EXIT_IF_DONE = """\
[ "$status" = 0 ] && exit 0
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
give_up() { echo "error: $1"; exit "$status"; }"""


def requeue_while_progressing(saved: str, retries: int) -> str:
    """Requeues a failed job, unless it was cancelled, had bad input or has stopped making progress.

    `saved` is a command whose output changes when the task in `$run` makes progress.
    """
    return f"""\
saved=$({saved})
saved=${{saved:-nothing}}
if [ -e "$run/{CANCELLED_FILE}" ]; then
  echo "the job was cancelled, and has saved $saved"
  scancel "$job"
  exit "$status"
fi
{_EXIT_IF_ENDING}
echo "$(date '+%F %T') status $status, saved $saved" >> "$run/{ATTEMPTS_FILE}" || exit "$status"
[ "$status" = {INPUT_ERROR_STATUS} ] && give_up "another attempt would fail in the same way; the job has saved $saved"
attempts=$(grep -c "saved $saved\\$" "$run/{ATTEMPTS_FILE}")
[ "$attempts" -gt {retries} ] && give_up "nothing new was saved after {retries} requeues (cluster.retries)"
echo "the run ended with status $status and has saved $saved; requeueing"
{_REQUEUE}"""


def requeue_after_any_failure(retries: int) -> str:
    """Requeues an evaluation up to `retries` times. Its input was checked on submission, and it saves no progress."""
    return f"""\
{_EXIT_IF_ENDING}
[ "${{SLURM_RESTART_COUNT:-0}}" -ge {retries} ] && give_up "still failing after {retries} requeues (cluster.retries)"
echo "the job ended with status $status; requeueing"
{_REQUEUE}"""
