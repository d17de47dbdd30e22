"""The acceptance test's report, as JSON and as Markdown."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from did_megatron.console import printable
from did_megatron.data_pipeline.files import replace_text
from did_megatron.launchers.doctor.acceptance.findings import Finding

JSON_FILE, MARKDOWN_FILE, LOG_FILE = "report.json", "report.md", "parts.log"
_LISTED_KERNELS = 8


class Outcome(BaseModel):
    """The status, duration and findings of one part."""

    name: str
    status: Literal["not run", "running", "ok", "FAILED", "skipped"] = "not run"
    seconds: float = 0
    findings: list[Finding] = []


class Report(BaseModel):
    """The machine, each part's outcome and the verdict of an acceptance test."""

    format: str = "did-megatron doctor"
    version: int = 1
    passed: bool = False
    verdict: str = "unfinished"
    seconds: float = 0
    on_gpu: bool
    machine: dict[str, str]
    parts: list[Outcome]

    def conclude(self) -> None:
        names = {
            status: [part.name for part in self.parts if part.status == status] for status in ("FAILED", "not run")
        }
        problems = [f"{status}: {'; '.join(parts)}" for status, parts in names.items() if parts]
        skipped = sum(part.status == "skipped" for part in self.parts)
        self.passed = not problems
        self.verdict = ". ".join(problems) or "passed" + f", with {skipped} of the parts skipped" * bool(skipped)

    def write(self, folder: Path) -> None:
        replace_text(folder / JSON_FILE, self.model_dump_json(indent=1) + "\n")
        replace_text(folder / MARKDOWN_FILE, "\n".join(self._markdown()) + "\n")

    def _markdown(self) -> Iterator[str]:
        yield "# did doctor --full\n"
        yield f"**{_escaped(self.verdict)}**, after {self.seconds:.0f} s. `{LOG_FILE}` has the parts' output.\n"
        yield from _table(["machine", ""], list(self.machine.items()))
        rows = []
        for part in self.parts:
            found = [(str(finding.status), finding.text) for finding in part.findings] or [(part.status, "")]
            rows += [(part.name, f"{part.seconds:.0f}", *found[0]), *(("", "", *more) for more in found[1:])]
        yield "## Parts\n"
        yield from _table(["part", "s", "result", "finding"], rows)
        timed = {part.name: finding.metrics for part in self.parts for finding in part.findings if finding.metrics}
        if not timed:
            return
        yield "## Speed\n"
        if not self.on_gpu:
            yield "On a CPU every row has a toy size, so these figures show only that it runs.\n"
        header = ["", "ms", "GiB", "MFU", "others' time over ours", "ms by kind of kernel, in one profile"]
        yield from _table(header, [(name, *_speed(metrics)) for name, metrics in timed.items()])
        for name, metrics in timed.items():
            size = "{model}, {batch_size:,} x {seq_len:,} tokens, {precision}; {kernels}".format(**metrics)
            yield f"### {name}\n\n{size}\n"
            slowest = list(metrics["profile"]["kernels"].items())[:_LISTED_KERNELS]
            yield from _table(
                ["kernel", "ms"], [(kernel[:110], f"{1000 * seconds:,.2f}") for kernel, seconds in slowest]
            )


def _speed(metrics: dict[str, Any]) -> list[str]:
    others = dict(metrics["sides"])
    ours = others.pop("ours")
    spread = (1000 * ours[key] for key in ("seconds", "fastest_seconds", "slowest_seconds"))
    return [
        "{:,.1f} ({:,.1f} to {:,.1f})".format(*spread),
        f"{ours['peak_memory_gib']:.1f}",
        f"{ours['mfu']:.0%}" if ours["mfu"] else "",
        ", ".join(f"{name} {variant['seconds'] / ours['seconds']:.2f}x" for name, variant in others.items()),
        ", ".join(f"{kind} {1000 * seconds:,.1f}" for kind, seconds in metrics["profile"]["kinds"].items()),
    ]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    for row in (header, ["---"] * len(header), *rows):
        yield f"| {' | '.join(map(_escaped, row))} |"
    yield ""


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_|<\[&~]", r"\\\g<0>", " ".join(printable(text).split()))
