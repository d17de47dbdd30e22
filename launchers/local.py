"""Starts several ranks on this machine, and ends them all when one fails or the launcher dies."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import time

_PR_SET_PDEATHSIG = 1
# Long enough for the ranks that remain to print their message and close their trackers.
_GRACE_SECONDS = 5


def run_local_ranks(count: int, arguments: list[str]) -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    launcher = os.getpid()

    def die_with_launcher() -> None:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != launcher:  # it died before the request was made
            os._exit(1)

    ranks: list[subprocess.Popen[bytes]] = []
    try:
        for rank in range(count):
            own = {name: str(value) for name, value in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            # -P keeps the user's own modules, in the working folder, from shadowing ours.
            command = [sys.executable, "-P", "-m", "did_megatron.train", *arguments]
            preexec = die_with_launcher if sys.platform == "linux" else None
            ranks.append(subprocess.Popen(command, env=os.environ | own, preexec_fn=preexec))
        return _first_failure(ranks)
    finally:
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in ranks:
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.05)
            process.kill()
            process.wait()


def _first_failure(ranks: list[subprocess.Popen[bytes]]) -> int:
    """Waits until a rank fails, or all succeed."""
    while True:
        statuses = [process.poll() for process in ranks]
        for rank, status in enumerate(statuses):
            if status and status < 0:
                print(f"error: rank {rank} was killed by signal {-status}", file=sys.stderr)
                return 128 - status
        if any(statuses) or None not in statuses:
            return next(filter(None, statuses), 0)
        time.sleep(0.05)
