"""Profiles a piece of work, and sorts its time by kind of kernel."""

import contextlib
import os
import re
import time
from collections import Counter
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
        microseconds: Counter[str] = Counter()
        for event in self.trace.events():
            if self.device.type == "cpu" and event.name.startswith(_CPU_KERNELS):
                microseconds[event.name] += event.self_cpu_time_total
            elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
                microseconds[event.name] += event.device_time_total
        return {name: spent / 1e6 for name, spent in microseconds.most_common()}

    def kinds(self) -> dict[str, float]:
        """The seconds spent in each kind of kernel, and then in none."""
        kinds: dict[str, float] = {}
        for name, seconds in self.kernels().items():
            kinds[kind_of(name)] = kinds.get(kind_of(name), 0) + seconds
        outside = max(0, self.seconds - sum(kinds.values()))
        return dict(sorted(kinds.items(), key=lambda item: -item[1])) | {"outside kernels": outside}


@contextlib.contextmanager
def profiling(device: torch.device) -> Iterator[Profile]:
    silence_profiler()
    wait_for(device)
    with profile(acc_events=True) as trace:
        result, start = Profile(trace, device), time.perf_counter()
        yield result
        wait_for(device)
        result.seconds = time.perf_counter() - start
