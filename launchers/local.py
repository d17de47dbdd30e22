"""Starts this machine's ranks, forwards stop signals to them, and ends them all if one fails or the launcher dies."""

import ctypes
import math
import os
import signal
import socket
import subprocess
import sys
import time
from typing import IO, Any, NamedTuple

from did_megatron.console import say, status_after
from did_megatron.signals import StopRequest, stop_requests

_PR_SET_PDEATHSIG = 1
_GRACE_SECONDS = 5  # after a failure, for the other ranks to print their message or stack
_CLOSING_SECONDS = 40  # after a stop, for rank 0 to close its trackers


class Node(NamedTuple):
    """This machine's place in the job."""

    address: str  # of the first node
    port: int
    number: int = 0
    nodes: int = 1

    @classmethod
    def only(cls) -> "Node":
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return cls(*probe.getsockname())


def start(
    module_and_arguments: list[str], variables: dict[str, str], output: IO[Any] | None = None
) -> subprocess.Popen[bytes]:
    """Starts a Python module in a process that does not outlive this one."""
    launcher = os.getpid()
    libc = ctypes.CDLL(None)

    def die_with_launcher() -> None:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != launcher:  # the launcher died before that call
            os._exit(1)

    return subprocess.Popen(
        # -P keeps modules in the working folder from shadowing ours.
        [sys.executable, "-P", "-m", *module_and_arguments],
        env=os.environ | variables,
        stdout=output,
        stderr=output,
        preexec_fn=die_with_launcher if sys.platform == "linux" else None,
    )


def forward_signal(request: StopRequest, process: subprocess.Popen[bytes]) -> None:
    # A child gets the terminal's Ctrl-C directly, and would take another SIGINT for a second press.
    process.send_signal(signal.SIGTERM if request.number == signal.SIGINT else request.number)


def run_local_ranks(
    count: int,
    module_and_arguments: list[str],
    node: Node,
    patience: float = math.inf,
    variables: dict[str, str] | None = None,
    owns_process: bool = True,
) -> int:
    """Runs the ranks and returns their exit status. Once asked to stop, they are killed after `patience` seconds."""
    shared = {"MASTER_ADDR": node.address, "MASTER_PORT": node.port, "WORLD_SIZE": node.nodes * count}
    ranks: dict[int, subprocess.Popen[bytes]] = {}
    with stop_requests(owns_process) as request:
        try:
            for local_rank in range(count):
                rank = node.number * count + local_rank
                values = (
                    shared | {"RANK": rank, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": count} | (variables or {})
                )
                ranks[rank] = start(module_and_arguments, {name: str(value) for name, value in values.items()})
            return _supervise(ranks, request, patience)
        finally:
            for process in ranks.values():
                process.kill()
                process.wait()


def _supervise(ranks: dict[int, subprocess.Popen[bytes]], request: StopRequest, patience: float) -> int:
    running = dict(ranks)
    first_status = 0
    deadline = math.inf
    is_stopping = False
    while running and time.monotonic() < deadline:
        time.sleep(0.05)
        if request.number and not is_stopping:
            is_stopping = True
            deadline = min(deadline, time.monotonic() + patience)
            for process in running.values():
                forward_signal(request, process)
        for rank, process in list(running.items()):
            if (status := process.poll()) is None:
                continue
            del running[rank]
            if status < 0 and not request.number:
                say(f"error: rank {rank} was killed by signal {-status}")
            if status and not first_status:
                first_status = status_after(-status) if status < 0 else status
                has_saved = status > status_after(0)  # a rank exits in this way after a stop signal
                deadline = min(deadline, time.monotonic() + (_CLOSING_SECONDS if has_saved else _GRACE_SECONDS))
    if running and not first_status:
        say(f"error: the ranks did not stop within {patience:g} seconds, and were killed")
    return status_after(request.number) if request.number and (running or first_status) else first_status
