"""What a part is told, and how it answers: a line of JSON for each finding, so that a crash loses none."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from did_megatron.errors import first_line


class Finding(BaseModel):
    """The result of one check in a part."""

    status: Literal["ok", "FAILED", "skipped"]
    text: str
    metrics: dict[str, Any] | None = None  # of a benchmark


class Assignment(BaseModel):
    """What one part of the acceptance test is to run, and where it records its findings."""

    function: str  # MODULE:NAME, which is called with this
    arguments: list[str]
    overrides: list[str]  # the user's, with the device that they lead to
    on_gpu: bool
    work: Path  # an empty folder. Only its *.log are kept
    out: Path

    @property
    def findings(self) -> list[Finding]:
        path = self.work / "findings.jsonl"
        whole_lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return list(map(Finding.model_validate_json, whole_lines))

    def report(self, passed: bool, text: str, metrics: dict[str, Any] | None = None) -> None:
        self._append(Finding(status="ok" if passed else "FAILED", text=text, metrics=metrics))

    def skip(self, text: str) -> None:
        self._append(Finding(status="skipped", text=text))

    def compare(self, what: str, limit: float, error_of: Callable[[], float]) -> None:
        """Reports whether a kernel's error is within `limit`. One that raises is named too, and the next is tried."""
        try:
            error = error_of()
        except Exception as problem:
            self.report_crash(problem, f"{what}: ")
        else:
            self.report(error <= limit, f"{what}: {error:.0e} from plain torch (limit {limit:.0e})")

    def report_crash(self, problem: Exception, prefix: str = "") -> None:
        traceback.print_exception(problem)
        self.report(False, f"{prefix}{type(problem).__name__}: {first_line(problem)}")

    def _append(self, finding: Finding) -> None:
        with (self.work / "findings.jsonl").open("a", encoding="utf-8") as file:
            print(finding.model_dump_json(), file=file)
