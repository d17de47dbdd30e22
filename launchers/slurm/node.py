"""What Slurm runs on each node of a job."""

import os
import sys
import zlib

from submitit import JobEnvironment

from did_megatron.console import IN_JOB
from did_megatron.launchers.local import Node, run_local_ranks

FIRST_NODE = "DID_FIRST_NODE"  # the batch script sets it to the node that it runs on
_PORTS = range(20_000, 30_000)  # below Linux's ephemeral ports


def run_node(ranks: int, patience: float, module_and_arguments: list[str]) -> None:
    """Runs this node's ranks. Rank 0 is on the batch script's node, whose IP Slurm gives, so no DNS is needed."""
    names = sorted(JobEnvironment().hostnames, key=lambda name: name != os.environ[FIRST_NODE])
    # The port changes with each attempt, in case the last one was in use.
    attempt = f"{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    port = _PORTS[zlib.crc32(attempt.encode()) % len(_PORTS)]
    node = Node(os.environ["SLURM_LAUNCH_NODE_IPADDR"], port, names.index(os.environ["SLURMD_NODENAME"]), len(names))
    # Not every cluster hides the cores that a job did not ask for.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, int(os.environ["SLURM_CPUS_PER_TASK"]) // ranks)))
    os.environ[IN_JOB] = "1"
    if status := run_local_ranks(ranks, module_and_arguments, node, patience):
        sys.exit(status)
