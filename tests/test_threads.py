"""Loading a model for the server leaves no OpenMP threads behind."""

import subprocess
import sys

import pytest

COUNT_NEW_THREADS = """
import os, torch
from did_megatron.threads import without_openmp

def new_threads():
    before = len(os.listdir("/proc/self/task"))
    torch.ones(2**20).exp()
    return len(os.listdir("/proc/self/task")) - before

torch.set_num_threads(2)
with without_openmp():
    print(new_threads())
print(new_threads())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_openmp_threads_start_only_afterwards():
    done = subprocess.run([sys.executable, "-c", COUNT_NEW_THREADS], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["0", "1"]
