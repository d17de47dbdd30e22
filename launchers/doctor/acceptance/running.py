"""Runs the acceptance test's parts, each in its own process, and keeps the report up to date."""

import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from did_megatron.console import printable, say
from did_megatron.data_pipeline.workers import usable_cores
from did_megatron.devices import choose_device, precision_for
from did_megatron.errors import InputError
from did_megatron.launchers.doctor.acceptance import parts
from did_megatron.launchers.doctor.acceptance.findings import Assignment, Finding
from did_megatron.launchers.doctor.acceptance.parts import Check
from did_megatron.launchers.doctor.acceptance.report import LOG_FILE, MARKDOWN_FILE, Outcome, Report
from did_megatron.launchers.doctor.environment import describe_gpus, describe_nvcc
from did_megatron.launchers.doctor.recipe import doctor_recipe
from did_megatron.launchers.local import start
from did_megatron.recipes.kernels import attention_kernels, choose_kernels
from did_megatron.versions import versions

GPU_SECONDS = 520  # with the start and the end, under nine minutes
CPU_SECONDS_A_PART = 900
_LEAST_SECONDS = 20  # with less left, a part would not get past its imports


def accept(out: Path, overrides: Sequence[str]) -> int:
    if "WORLD_SIZE" in os.environ:
        raise InputError("`did doctor --full` starts its own processes: run it without a launcher")
    for override in overrides:
        if not override.startswith(("kernels.", "run.device=")):
            raise InputError(f"{override}: `did doctor --full` takes kernels.* and run.device")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out {out} must be a new or empty folder")
    recipe = doctor_recipe(overrides, 1)
    device = choose_device(recipe.run.device)
    precision = precision_for(device)
    kernels = choose_kernels(recipe.kernels, device, precision, recipe.model.head_size)
    attention = attention_kernels(device)
    checks = parts.checks(attention)
    benchmarks = parts.benchmarks([name for name in attention if name not in ("sdpa", kernels.attention)])
    machine = {
        "CPU": f"{usable_cores()} cores, {torch.cpu.get_capabilities()['cpu_name']}",
        "GPU": describe_gpus(),
        "nvcc": describe_nvcc(),
        "versions": ", ".join(map(" ".join, versions().items())),
        "a run uses": f"{device.type}, {precision}, {kernels}",
    }
    outcomes = [Outcome(name=part.name) for part in (*checks, *benchmarks)]
    report = Report(on_gpu=device.type == "cuda", machine=machine, parts=outcomes)
    out.mkdir(parents=True, exist_ok=True)
    say(f"testing on {device.type}, in {len(outcomes)} parts; {out / MARKDOWN_FILE} is written as they end")
    with tempfile.TemporaryDirectory(prefix="did-doctor-") as work:
        runner = _Runner(report, out.absolute(), Path(work), [*overrides, f"run.device={device.type}"])
        runner.run(checks, at_once=usable_cores())
        runner.run(benchmarks, at_once=1)
        report.conclude()
        runner.write()
    print(printable(f"{report.verdict}, after {report.seconds:.0f} s. The report is {out / MARKDOWN_FILE}"))
    return int(not report.passed)


@dataclass
class _Running:
    outcome: Outcome
    assignment: Assignment
    process: subprocess.Popen[bytes]
    log: Path
    started: float
    limit: float

    def end(self) -> str | None:
        """Kills the process if it still runs, and returns what went wrong besides its findings."""
        if (status := self.process.poll()) is None:
            self.process.send_signal(signal.SIGQUIT)
            time.sleep(0.5)
            self.process.kill()
            self.process.wait()
            return f"not done within its {self.limit:.0f} s"
        if status:
            return f"its process was killed by signal {-status}" if status < 0 else f"it ended with status {status}"
        return None if self.assignment.findings else "it found nothing"


class _Runner:
    def __init__(self, report: Report, out: Path, work: Path, overrides: list[str]) -> None:
        self._report, self._out, self._work, self._overrides = report, out, work, overrides
        self._started = time.monotonic()
        self._deadline = self._started + GPU_SECONDS if report.on_gpu else math.inf

    def run(self, waiting: list[Check], at_once: int) -> None:
        waiting, running = list(waiting), list[_Running]()
        threads = str(max(1, usable_cores() // min(at_once, len(waiting))))
        variables = {"OMP_NUM_THREADS": threads, "TORCHINDUCTOR_COMPILE_THREADS": threads} if at_once > 1 else {}
        variables["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "0"  # some containers set it, and fp32 is checked closely
        try:
            while waiting or running:
                if waiting and len(running) < at_once:
                    running += self._start(waiting.pop(0), variables)
                    continue
                time.sleep(0.05)
                for one in list(running):
                    if one.process.poll() is not None or time.monotonic() > one.started + one.limit:
                        running.remove(one)
                        self._record(one)
        finally:
            for one in running:
                one.process.kill()
                one.process.wait()

    def write(self) -> None:
        self._report.seconds = time.monotonic() - self._started
        self._report.write(self._out)

    def _start(self, part: Check, variables: dict[str, str]) -> list[_Running]:
        outcome = next(outcome for outcome in self._report.parts if outcome.name == part.name)
        if (left := self._deadline - time.monotonic()) < _LEAST_SECONDS:
            print(
                f"not run  {part.name}: the nine minutes are used up. A second try finds the compiled code in its cache"
            )
            return []
        work = Path(tempfile.mkdtemp(dir=self._work))
        assignment = Assignment(
            function=part.function,
            arguments=list(part.arguments),
            overrides=self._overrides,
            on_gpu=self._report.on_gpu,
            work=work,
            out=self._out,
        )
        with (log := work.with_suffix(".log")).open("wb") as output:
            process = start(
                ["did_megatron.launchers.doctor.acceptance.worker", assignment.model_dump_json()], variables, output
            )
        outcome.status = "running"
        self.write()
        limit = min(part.seconds, left) if self._report.on_gpu else CPU_SECONDS_A_PART
        return [_Running(outcome, assignment, process, log, time.monotonic(), limit)]

    def _record(self, one: _Running) -> None:
        problem, outcome = one.end(), one.outcome
        outcome.seconds = time.monotonic() - one.started
        outcome.findings = one.assignment.findings + ([Finding(status="FAILED", text=problem)] if problem else [])
        statuses = {finding.status for finding in outcome.findings}
        outcome.status = "FAILED" if "FAILED" in statuses else "ok" if "ok" in statuses else "skipped"
        with (self._out / LOG_FILE).open("ab") as log:
            log.write(f"===== {outcome.name}\n".encode())
            log.writelines(map(Path.read_bytes, [*sorted(one.assignment.work.glob("*.log")), one.log]))
        self.write()
        for finding in outcome.findings:
            print(printable(f"{finding.status:<9}{outcome.name}: {finding.text}"), flush=True)
