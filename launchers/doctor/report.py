"""The acceptance test's report, as JSON and as Markdown."""

import json
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from did_megatron.console import printable
from did_megatron.data_pipeline.files import replace_text
from did_megatron.launchers.doctor.findings import Finding

MARKDOWN_FILE = "report.md"
_LISTED_KERNELS = 8


class Report:
    """Holds each part's outcome, and rewrites the files at each change. Several threads may call it."""

    def __init__(self, folder: Path, on_gpu: bool, machine: dict[str, str], names: Sequence[str]) -> None:
        self._folder = folder
        self._on_gpu = on_gpu
        self._machine = machine
        self._parts: dict[str, Any] = {n: {"name": n, "status": "not run", "seconds": 0, "findings": []} for n in names}
        self._started = time.monotonic()
        self._lock = threading.RLock()
        self.verdict = "unfinished"

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def update(self, name: str, status: str) -> None:
        self._parts[name]["status"] = status
        self._write()

    def record(self, name: str, findings: list[Finding], seconds: float, output: bytes) -> None:
        with self._lock, (self._folder / "parts.log").open("ab") as log:
            log.write(f"===== {name}\n".encode() + output)
            self._parts[name] |= {"seconds": seconds, "findings": findings}
            self.update(name, min((one["status"] for one in findings), key=["FAILED", "ok", "skipped"].index))

    def conclude(self) -> bool:
        """Writes the verdict, and returns whether the test is passed."""
        problems = [
            f"{status}: {'; '.join(names)}" for status in ("FAILED", "not run") if (names := self._with(status))
        ]
        skipped = len(self._with("skipped"))
        self.verdict = ". ".join(problems) or "passed" + f", with {skipped} of the parts skipped" * bool(skipped)
        self._write(passed=not problems)
        return not problems

    def _with(self, status: str) -> list[str]:
        return [name for name, part in self._parts.items() if part["status"] == status]

    def _write(self, passed: bool = False) -> None:
        with self._lock:
            content = {"format": "did-megatron doctor", "version": 1, "passed": passed, "verdict": self.verdict}
            content |= {"seconds": self.seconds, "on_gpu": self._on_gpu, "machine": self._machine}
            content["parts"] = list(self._parts.values())
            replace_text(self._folder / "report.json", json.dumps(content, indent=1) + "\n")
            replace_text(self._folder / MARKDOWN_FILE, "\n\n".join(self._markdown()) + "\n")

    def _markdown(self) -> Iterator[str]:
        yield "# did doctor --full"
        yield f"**{_escaped(self.verdict)}**, after {self.seconds:.0f} s. `parts.log` has the parts' output."
        yield _table(["machine", ""], self._machine.items())
        rows = []
        for name, part in self._parts.items():
            first, *more = [(one["status"], one["text"]) for one in part["findings"]] or [(part["status"], "")]
            rows += [(name, f"{part['seconds']:.0f}", *first), *(("", "", *one) for one in more)]
        yield "## Parts\n\n" + _table(["part", "s", "result", "finding"], rows)
        timed = {
            name: one["metrics"] for name in self._parts for one in self._parts[name]["findings"] if one["metrics"]
        }
        if timed:
            yield "## Speed" + "\n\nOn a CPU every row has a toy size, and shows only that it runs." * (
                not self._on_gpu
            )
            header = ["", "ms", "GiB", "MFU", "others' time over ours", "ms by kind of kernel, in one profile"]
            yield _table(header, [(name, *_speed(metrics)) for name, metrics in timed.items()])
        for name, metrics in timed.items():
            yield f"### {name}"
            yield "{model}, {batch_size:,} x {seq_len:,} tokens, {precision}; {kernels}".format(**metrics)
            slowest = list(metrics["profile"]["kernels"].items())[:_LISTED_KERNELS]
            yield _table(["kernel", "ms"], [(kernel[:110], f"{1000 * seconds:,.2f}") for kernel, seconds in slowest])


def _speed(metrics: dict[str, Any]) -> list[str]:
    others = dict(metrics["sides"])
    ours = others.pop("ours")
    spread = (1000 * ours[key] for key in ("seconds", "fastest_seconds", "slowest_seconds"))
    return [
        "{:,.1f} ({:,.1f} to {:,.1f})".format(*spread),
        f"{ours['peak_memory_gib']:.1f}",
        f"{ours['mfu']:.0%}" if ours["mfu"] else "",
        ", ".join(f"{name} {side['seconds'] / ours['seconds']:.2f}x" for name, side in others.items()),
        ", ".join(f"{kind} {1000 * seconds:,.1f}" for kind, seconds in metrics["profile"]["kinds"].items()),
    ]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(map(_escaped, row))} |" for row in (header, ["---"] * len(header), *rows))


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_|<\[&~]", r"\\\g<0>", " ".join(printable(text).split()))
