"""Writes metrics.jsonl, which has a line for each logged step."""

import json
import math
import os

from did_megatron.data_pipeline.files import naming, replace_text
from did_megatron.training.callbacks import Callback, Metrics, RunInfo
from did_megatron.training.run_folder import METRICS_FILE


def finite(metrics: Metrics) -> Metrics:
    return {key: value if math.isfinite(value) else None for key, value in metrics.items()}  # JSON has no NaN


class JsonLines(Callback):
    def on_start(self, run: RunInfo) -> None:
        self._file = run.folder / METRICS_FILE
        replace_text(self._file, "".join(json.dumps(line) + "\n" for line in run.history))

    def on_log(self, step: int, metrics: Metrics) -> None:
        self._write(json.dumps({"step": step} | finite(metrics)))

    def on_eval(self, step: int, metrics: Metrics, samples: list[str]) -> None:
        """Appends the metrics to their step's line, which was written early so that it precedes the checkpoint."""
        if metrics:
            self._write(", " + json.dumps(finite(metrics)).removeprefix("{"), overwrite=len("}\n"))

    def _write(self, line: str, overwrite: int = 0) -> None:
        with naming(self._file), self._file.open("r+b") as file:
            file.seek(-overwrite, os.SEEK_END)
            file.write(f"{line}\n".encode())
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must not reach the disk ahead of its steps' lines
