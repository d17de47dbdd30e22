"""`did doctor --full`: runs each part of the acceptance test in its own process, with a time limit."""

import itertools
import json
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from did_megatron.console import printable, say
from did_megatron.data_pipeline.workers import usable_cores
from did_megatron.devices import choose_device, precision_for
from did_megatron.errors import InputError
from did_megatron.launchers.doctor.environment import describe_machine
from did_megatron.launchers.doctor.findings import FINDINGS_FILE, MODULE, OUTPUT_FILE, finding
from did_megatron.launchers.doctor.recipe import doctor_recipe
from did_megatron.launchers.doctor.report import write_report
from did_megatron.launchers.local import start
from did_megatron.recipes.kernels import attention_kernels, choose_kernels

TOTAL_SECONDS = {"cuda": 520, "cpu": math.inf}  # with the start and the end, a GPU takes under nine minutes
CPU_SECONDS_A_PART = 900
_LEAST_SECONDS = 20  # with less left, a part would not get past its imports
_NOT_RUN = {"status": "not run", "seconds": 0, "findings": []}


class ReportPart(NamedTuple):
    """A check that is called with the overrides, and then with these arguments."""

    name: str
    check: str  # MODULE:FUNCTION
    arguments: Sequence[Any] = ()
    seconds: float = 200  # the time limit on a GPU


def checks(attention: Sequence[str]) -> list[ReportPart]:
    """The checks of correctness, slowest first. They time nothing, so they run side by side."""
    return [
        ReportPart("compiled step", f"{__package__}.parts:compiled_step"),
        ReportPart("two ranks", f"{__package__}.parts:two_ranks"),
        ReportPart("pretraining", f"{__package__}.runs:pretrain_and_sample"),
        ReportPart("kill and resume", f"{__package__}.runs:kill_and_resume"),
        ReportPart("FP8", f"{__package__}.parts:fp8"),
        ReportPart("N-ratio", f"{__package__}.parts:n_ratio"),
        *(ReportPart(f"attention, {kernel}", f"{__package__}.parts:attention", [kernel]) for kernel in attention),
        ReportPart("other kernels", f"{__package__}.parts:other_kernels"),
        ReportPart("slow paths", f"{__package__}.parts:slow_paths"),
    ]


def benchmarks(other_attention: Sequence[str], out: Path) -> list[ReportPart]:
    """The rows of the GPU table in docs/performance.md. Each has the machine to itself."""

    def row(name: str, seconds: float, gib: int, command: str, *others: str, traces: bool = False) -> ReportPart:
        trace = str(out / f"trace-{command.split()[1]}.json.gz") if traces else None
        return ReportPart(name, f"{__package__}.parts:time_row", [gib, command, ["ours", *others], trace], seconds)

    return [
        row("a step, small, 64 x 1,024", 100, 22, "train small-fixed 64", "bare", traces=True),
        row("a step, small, variable length", 90, 22, "train small-variable 64", traces=True),
        row("N-ratio, 64 x 1,024", 50, 4, "n-ratio small-fixed 64", "baseline"),
        row("a step, 1.1B, 64 x 2,048", 150, 70, "train 1.1b 64", traces=True),
        row("sampling, small, 32 x 1,024, 64 steps", 90, 8, "sample small-fixed 32"),
        row("a step, large, 64 x 1,024", 120, 70, "train large-fixed 64", traces=True),
        row("a step, 1.1B, FP8", 150, 70, "train 1.1b 64 train.precision=bf16 kernels.fp8=true"),
        row("a step, small, beside the baseline and masked", 100, 70, "train small-fixed 64", "baseline", "masked"),
        *(row(f"a step, small, {k}", 120, 22, f"train small-fixed 64 kernels.attention={k}") for k in other_attention),
    ]


def accept(out: Path, overrides: Sequence[str]) -> int:
    if "WORLD_SIZE" in os.environ:
        raise InputError("`did doctor --full` starts its own processes: run it without a launcher")
    for override in overrides:
        if not override.startswith(("kernels.", "run.device=")):
            raise InputError(f"{override}: `did doctor --full` takes kernels.* and run.device")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} must be a new or empty folder")
    recipe = doctor_recipe(overrides)
    device = choose_device(recipe.run.device)
    kernels = choose_kernels(recipe.kernels, device, precision_for(device), recipe.model.head_size)
    attention = attention_kernels(device)
    untimed = checks(attention)
    timed = benchmarks([name for name in attention if name not in ("sdpa", "flex", kernels.attention)], out.absolute())
    outcomes = {part.name: {"name": part.name} | _NOT_RUN for part in untimed + timed}
    facts = {"on_gpu": device.type == "cuda", "machine": describe_machine(device, kernels)}
    out.mkdir(parents=True, exist_ok=True)
    say(f"testing on {device.type}, in {len(outcomes)} parts; {out / 'report.md'} is written as they end")
    started = time.monotonic()
    run = partial(_run_part, [*overrides, f"run.device={device.type}"], started + TOTAL_SECONDS[device.type])
    threads = str(max(1, usable_cores() // len(untimed)))
    fewer_threads = {"OMP_NUM_THREADS": threads, "TORCHINDUCTOR_COMPILE_THREADS": threads}
    with ThreadPool(usable_cores()) as pool, (out / "parts.log").open("wb", buffering=0) as log:
        side_by_side = pool.imap_unordered(partial(run, fewer_threads), untimed)
        for name, outcome, output in itertools.chain(side_by_side, map(partial(run, {}), timed)):
            outcomes[name] |= outcome
            log.write(f"===== {name}\n".encode() + output)
            report = write_report(out, list(outcomes.values()), seconds=time.monotonic() - started, **facts)
            late = {"status": "not run", "text": "the nine minutes are used up. A second try reuses the compiled code"}
            for one in outcome["findings"] or [late]:
                print(printable(f"{one['status']:<9}{name}: {one['text']}"), flush=True)
    print(printable(f"{report['verdict']}, after {report['seconds']:.0f} s. The report is {out / 'report.md'}"))
    return int(not report["passed"])


def _run_part(
    overrides: list[str], deadline: float, variables: dict[str, str], part: ReportPart
) -> tuple[str, Any, bytes]:
    """Returns a part's name, outcome and output. A crash or a hang is one more finding."""
    started = time.monotonic()
    if deadline - started < _LEAST_SECONDS:
        return part.name, _NOT_RUN, b""
    limit = min(part.seconds, deadline - started) if "run.device=cuda" in overrides else CPU_SECONDS_A_PART
    variables = variables | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0"}  # some containers set it, but fp32 must be exact
    with tempfile.TemporaryDirectory(prefix="did-doctor-", ignore_cleanup_errors=True) as folder:
        Path(folder, FINDINGS_FILE).touch()
        with Path(folder, OUTPUT_FILE).open("wb") as output:
            process = start([MODULE, folder, part.check, json.dumps([overrides, *part.arguments])], variables, output)
        try:
            status = process.wait(limit)
            problem = f"its process was killed by signal {-status}" if status < 0 else f"it ended with status {status}"
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGQUIT)
            time.sleep(0.5)
            process.kill()
            status = process.wait()
            problem = f"not done within its {limit:.0f} s"
        findings = [json.loads(line) for line in Path(folder, FINDINGS_FILE).read_bytes().split(b"\n")[:-1]]
        is_explained = status == 1 and any(one["status"] == "FAILED" for one in findings)  # by an exception
        if (status and not is_explained) or not findings:
            findings.append(finding(False, problem if status else "it found nothing"))
        worst = min((one["status"] for one in findings), key=["FAILED", "ok", "skipped"].index)
        outcome = {"status": worst, "seconds": time.monotonic() - started, "findings": findings}
        return part.name, outcome, Path(folder, OUTPUT_FILE).read_bytes()
