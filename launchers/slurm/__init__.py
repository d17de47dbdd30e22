"""Jobs under Slurm, through submitit: submitting, requeueing, watching and cancelling."""
