"""An evaluation's files: `NAME/step-NNNNNNNN.json`, and any plot and texts beside it."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from did_megatron.data_pipeline.files import replace_bytes

FOLDER = "evaluations"
RESULT_KEYS = ("nats_per_token", "stderr", "perplexity", "bits_per_byte", "samples", "data", "tasks")

Report = dict[str, Any]
Attachments = dict[str, bytes]  # by the ending of their file's name


def without_nans(report: Report) -> Report:
    """Replaces NaN and infinity, which JSON lacks, with None."""
    return json.loads(json.dumps(report), parse_constant=lambda _: None)


def json_lines(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(record, default=str) + "\n" for record in records)


def report_path(folder: Path, name: str, step: int) -> Path:
    return folder / name / f"step-{step:08d}.json"


def attachment_path(report: Path, ending: str) -> Path:
    return report.with_name(f"{report.stem}-{ending}")


def write_report(folder: Path, report: Report, attachments: Attachments) -> Path:
    """Writes a report and returns its path. The JSON comes last, so that its attachments are there when it is."""
    path = report_path(folder, report["name"], report["step"])
    path.parent.mkdir(parents=True, exist_ok=True)
    for ending, content in attachments.items():
        replace_bytes(attachment_path(path, ending), content)
    replace_bytes(path, (json.dumps(report, indent=1) + "\n").encode())
    return path


def read_report(path: Path) -> Report:
    """Reads a report, or returns an empty one if the file is missing or damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def metrics_in(report: Report, prefix: str = "") -> Iterator[tuple[str, float]]:
    """Yields each figure of a report, under a name such as `tasks/piqa/acc`."""
    for key in report if prefix else RESULT_KEYS:
        if isinstance(value := report.get(key), dict):
            yield from metrics_in(value, f"{prefix}{key}/")
        elif isinstance(value, int | float):
            yield prefix + key, value
