"""Starts this machine's ranks, passes on requests to stop, and ends them all when one fails or the launcher dies."""

import ctypes
import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO, Any

from did_megatron.console import status_after
from did_megatron.signals import StopRequest, stop_requests

_PR_SET_PDEATHSIG = 1
# Long enough for the ranks that remain to print their message, or their stack.
_GRACE_SECONDS = 5
# After a stop, the first rank still has its tracker to close.
_CLOSING_SECONDS = 40


@dataclass(frozen=True)
class Node:
    """This machine's place in the job."""

    address: str  # of the first node
    port: int
    index: int = 0
    count: int = 1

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

    def die_with_launcher() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != launcher:  # it died before the request was made
            os._exit(1)

    return subprocess.Popen(
        # -P keeps the user's own modules, in the working folder, from shadowing ours.
        [sys.executable, "-P", "-m", *module_and_arguments],
        env=os.environ | variables,
        stdout=output,
        stderr=output,
        preexec_fn=die_with_launcher if sys.platform == "linux" else None,
    )


def pass_on(request: StopRequest, processes: Iterable[subprocess.Popen[bytes]]) -> None:
    # They get a terminal's Ctrl-C by themselves, and would take a copy of it for a second one.
    for process in processes:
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
    shared = {
        "MASTER_ADDR": node.address,
        "MASTER_PORT": node.port,
        "WORLD_SIZE": node.count * count,
        **(variables or {}),
    }
    ranks: dict[int, subprocess.Popen[bytes]] = {}
    with stop_requests(owns_process) as request:
        try:
            for local_rank in range(count):
                rank = node.index * count + local_rank
                own = shared | {"RANK": rank, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": count}
                ranks[rank] = start(module_and_arguments, {name: str(value) for name, value in own.items()})
            return _supervise(ranks, request, patience)
        finally:
            for process in ranks.values():
                process.kill()
                process.wait()


def _supervise(ranks: dict[int, subprocess.Popen[bytes]], request: StopRequest, patience: float) -> int:
    running, first_status, deadline, passed_on = dict(ranks), 0, math.inf, False
    while running and time.monotonic() < deadline:
        time.sleep(0.05)
        if request.number and not passed_on:
            passed_on, deadline = True, min(deadline, time.monotonic() + patience)
            pass_on(request, running.values())
        for rank, process in list(running.items()):
            if (status := process.poll()) is None:
                continue
            del running[rank]
            if status < 0 and not request.number:
                print(f"error: rank {rank} was killed by signal {-status}", file=sys.stderr, flush=True)
            if status and not first_status:
                first_status = status_after(-status) if status < 0 else status
                has_saved = status > status_after(0)
                deadline = min(deadline, time.monotonic() + (_CLOSING_SECONDS if has_saved else _GRACE_SECONDS))
    if running and not first_status:
        print(f"error: the ranks did not stop within {patience:g} seconds, and were killed", file=sys.stderr)
    return status_after(request.number) if request.number and (running or first_status) else first_status
