"""Profiles a piece of work, and sorts its time by kind of kernel."""

import contextlib
import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

_POINTWISE = "pointwise and copies"
_CPU_KERNELS = ("aten::", "mkldnn::", "c10d::", "_c10d_functional::")
# The first match counts. A compiled pointwise kernel is named after its neighbours too, so it comes first.
_KINDS = (
    (_POINTWISE, r"^triton_(poi|red|per)"),
    ("communication", r"nccl|c10d"),
    ("attention", r"attention|flash|fmha"),
    ("optimizer", r"adam|lerp"),
    ("products", r"^aten::(add|b)?mm_?$|mkldnn.*(linear|convolution)|scaled_mm|gemm|nvjet|cutlass|xmma|^triton_tem"),
)


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in _KINDS if re.search(pattern, kernel, re.IGNORECASE)), _POINTWISE)


def silence_profiler() -> None:
    """Keeps the profiler from announcing each start and stop."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@dataclass
class Profile:
    """A trace, and the time that it covers."""

    trace: profile
    device: torch.device
    seconds: float = 0.0

    def kernels(self) -> dict[str, float]:
        """The seconds spent in each kernel, the slowest first."""
        seconds = defaultdict[str, float](float)
        for event in self.trace.events():
            if self.device.type == "cpu" and event.name.startswith(_CPU_KERNELS):
                seconds[event.name] += event.self_cpu_time_total / 1e6
            elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
                seconds[event.name] += event.device_time_total / 1e6
        return dict(Counter(seconds).most_common())

    def kinds(self) -> dict[str, float]:
        """The seconds spent in each kind of kernel, the slowest first, and then outside any kernel."""
        seconds = defaultdict[str, float](float)
        for name, spent in self.kernels().items():
            seconds[kind_of(name)] += spent
        return dict(Counter(seconds).most_common()) | {"outside kernels": max(0, self.seconds - sum(seconds.values()))}


@contextlib.contextmanager
def profiling(device: torch.device) -> Iterator[Profile]:
    silence_profiler()
    wait_for(device)
    with profile(acc_events=True) as trace:
        result = Profile(trace, device)
        start = time.perf_counter()
        yield result
        wait_for(device)
        result.seconds = time.perf_counter() - start
