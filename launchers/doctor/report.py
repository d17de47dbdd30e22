"""The acceptance test's report, as JSON and as Markdown."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from did_megatron.console import printable
from did_megatron.data_pipeline.files import replace_text

_LISTED_KERNELS = 8


def write_report(folder: Path, parts: list[dict[str, Any]], **facts: Any) -> dict[str, Any]:
    """Writes both files, and returns the content of the JSON one. A part that has not ended counts as not run."""
    statuses = ("FAILED", "not run", "skipped")
    names = {status: [part["name"] for part in parts if part["status"] == status] for status in statuses}
    problems = ". ".join(f"{status}: {'; '.join(names[status])}" for status in statuses[:2] if names[status])
    verdict = problems or "passed" + f", with {len(names['skipped'])} of the parts skipped" * bool(names["skipped"])
    report = {"format": "did-megatron doctor", "version": 1, "passed": not problems, "verdict": verdict}
    report |= facts | {"parts": parts}
    replace_text(folder / "report.json", json.dumps(report, indent=1) + "\n")
    replace_text(folder / "report.md", "\n\n".join(_markdown(report)) + "\n")
    return report


def _markdown(report: dict[str, Any]) -> Iterator[str]:
    yield "# did doctor --full"
    yield f"**{_escaped(report['verdict'])}**, after {report['seconds']:.0f} s. `parts.log` has the parts' output."
    yield _table(["machine", ""], report["machine"].items())
    rows = []
    for part in report["parts"]:
        first, *more = [(one["status"], one["text"]) for one in part["findings"]] or [(part["status"], "")]
        rows += [(part["name"], f"{part['seconds']:.0f}", *first), *(("", "", *one) for one in more)]
    yield "## Parts\n\n" + _table(["part", "s", "result", "finding"], rows)
    timed = {part["name"]: one["metrics"] for part in report["parts"] for one in part["findings"] if one["metrics"]}
    if timed:
        yield "## Speed" + "\n\nOn a CPU each row has a toy size, and shows only that it runs." * (not report["on_gpu"])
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
