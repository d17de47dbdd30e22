"""An evaluation's files: `NAME/step-NNNNNNNN.json`, and any plot and texts beside it."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from did_megatron.data_pipeline.files import replace_bytes

FOLDER = "evaluations"
RESULT_KEYS = ("nats_per_token", "stderr", "perplexity", "bits_per_byte", "samples", "data", "tasks")

Report = dict[str, Any]


def name_for(subject: str, settings: dict[str, Any]) -> str:
    """An evaluation's name, which is the same at every step for the same settings, so that results form one curve."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', subject).strip('-')[:40] or 'data'}-{digest[:6]}"


def without_nans(value: Any) -> Any:
    """Replaces NaN and infinity, which JSON lacks, with None throughout nested dicts."""
    if isinstance(value, dict):
        return {key: without_nans(inner) for key, inner in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def report_path(folder: Path, name: str, step: int) -> Path:
    return folder / name / f"step-{step:08d}.json"


def attachment_path(report: Path, ending: str) -> Path:
    return report.with_name(f"{report.stem}-{ending}")


def named_apart(folder: Path, report: Report) -> Report:
    """The report, under a name of its model's own if another model's report is at its place in the folder."""
    path = report_path(folder, report["name"], report["step"])
    if not path.exists() or _owner(read_report(path)) == _owner(report):
        return report
    return report | {"name": f"{report['name']}-{hashlib.sha256(os.fsencode(_owner(report))).hexdigest()[:6]}"}


def _owner(report: Report) -> str:
    return str(report.get("run_id") or report.get("model"))


def write_report(folder: Path, report: Report, attachments: dict[str, bytes]) -> Path:
    """Writes a report and returns its path. The JSON comes last, so that its attachments are there when it is."""
    path = report_path(folder, report["name"], report["step"])
    path.parent.mkdir(parents=True, exist_ok=True)
    for ending, content in attachments.items():
        replace_bytes(attachment_path(path, ending), content)
    replace_bytes(path, (json.dumps(report, indent=1) + "\n").encode())
    return path


def read_report(path: Path) -> Report:
    """Reads a report, or returns an empty one if the file is damaged."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        return {}


def metrics_in(report: Report) -> Iterator[tuple[str, float]]:
    def walk(name: str, value: Any) -> Iterator[tuple[str, float]]:
        if isinstance(value, dict):
            for key, inner in value.items():
                yield from walk(f"{name}/{key}", inner)
        elif isinstance(value, int | float):
            yield name, value

    for key in RESULT_KEYS:
        yield from walk(key, report.get(key))
