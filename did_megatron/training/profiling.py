"""`log.profile_steps`: a trace of a step, and a line on where its time went."""

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

from data_pipeline.errors import describe
from did_megatron.training.run import Run

FOLDER = "profiles"
_POINTWISE = "pointwise and copies"
# The first match counts. A compiled pointwise kernel is named after its neighbours too, so it comes first.
_KINDS = (
    (_POINTWISE, r"^triton_(poi|red|per)"),
    ("communication", r"nccl|c10d::"),
    ("attention", r"attention|flash|fmha"),
    ("optimizer", r"adam|lerp"),
    ("products", r"^aten::(add|b)?mm_?$|gemm|nvjet|cutlass|xmma|^triton_tem"),
)


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in _KINDS if re.search(pattern, kernel, re.IGNORECASE)), _POINTWISE)


def silence_profiler() -> None:
    """It would announce each start and stop."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def profiled(run: Run, step: int) -> Iterator[None]:
    if step not in run.recipe.log.profile_steps:
        yield
        return
    device = run.world.device
    silence_profiler()
    wait_for(device)
    with profile(acc_events=True) as trace:
        start = time.perf_counter()
        yield
        wait_for(device)
        seconds = time.perf_counter() - start
    with run.meter.paused():
        run.tracker.say(f"step {step} took {1000 * seconds:,.1f} ms: {_shares(trace, device, seconds)}")
        path = Path(run.recipe.run.dir).expanduser() / FOLDER / f"step-{step:08d}-rank-{run.world.rank}.json.gz"
        try:
            path.parent.mkdir(exist_ok=True)
            trace.export_chrome_trace(str(path))
            run.tracker.say(f"wrote {path}")
        except OSError as error:  # a trace is not worth a run
            run.tracker.say(f"warning: the trace of step {step} is not saved: {describe(error)}")


def _shares(trace: profile, device: torch.device, seconds: float) -> str:
    microseconds: Counter[str] = Counter()
    for event in trace.events():
        if device.type == "cpu" and event.name.startswith(("aten::", "c10d::")):
            microseconds[kind_of(event.name)] += event.self_cpu_time_total
        elif event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            microseconds[kind_of(event.name)] += event.device_time_total
    shares = {kind: spent / 1e6 / seconds for kind, spent in microseconds.most_common()}
    shares["outside kernels"] = max(0, 1 - sum(shares.values()))
    return ", ".join(f"{kind} {share:.0%}" for kind, share in shares.items())
