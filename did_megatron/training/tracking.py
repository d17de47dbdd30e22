"""Where a run's news goes: the terminal, train.log, metrics.jsonl and MLflow."""

import contextlib
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data_pipeline.files import replace_text
from did_megatron.console import printable
from did_megatron.recipes.schema import Recipe
from did_megatron.training.mlflow_mirror import MlflowMirror
from did_megatron.training.run_folder import LOG_FILE, METRICS_FILE, read_metrics

Metrics = dict[str, Any]


class Tracker:
    """Keeps quiet, as all ranks but the first do."""

    status = "FINISHED"  # what MLflow is told at the close

    def say(self, message: str) -> None: ...

    def start_steps(self) -> None: ...

    def advance(self) -> None: ...

    def log_metrics(self, metrics: Metrics) -> None: ...

    def log_samples(self, step: int, texts: list[str]) -> None: ...

    def close(self) -> None: ...


class RunTracker(Tracker):
    def __init__(
        self, run_dir: Path, recipe: Recipe, run_id: str, step: int, steps: int, facts: dict[str, str], quiet: bool
    ) -> None:
        self._log_file, self._metrics_file = run_dir / LOG_FILE, run_dir / METRICS_FILE
        self._first_step, self._steps, self._quiet = step, steps, quiet
        self._bar = tqdm(disable=True)
        history = [metrics for metrics in read_metrics(run_dir) if metrics["step"] <= step]
        replace_text(self._metrics_file, "".join(json.dumps(metrics) + "\n" for metrics in history))
        self._mlflow = MlflowMirror(run_dir, recipe, run_id, facts, history, self.say) if recipe.log.mlflow else None

    def say(self, message: str) -> None:
        if not self._quiet or message.startswith("warning"):
            tqdm.write(printable(message), file=sys.stderr)
        with contextlib.suppress(OSError):  # on a full disk, the save or the metrics will say so on all ranks
            self._append_to_log(message)

    def start_steps(self) -> None:
        self._bar = tqdm(initial=self._first_step, total=self._steps, unit="step", dynamic_ncols=True, disable=None)

    def advance(self) -> None:
        self._bar.update()

    def log_metrics(self, metrics: Metrics) -> None:
        record = {key: value if math.isfinite(value) else None for key, value in metrics.items()}  # JSON has no NaN
        with self._metrics_file.open("a", encoding="utf-8") as file:
            print(json.dumps(record), file=file, flush=True)
            os.fsync(file.fileno())  # a checkpoint must not reach the disk ahead of its steps' lines
        if self._mlflow:
            self._mlflow.log_metrics(record)

        line = (
            "step {step}/{0}  loss {loss:.4f}  grad norm {grad_norm:.3f}  lr {lr:.2e}  "
            "{clean_tokens_per_second:,.0f} clean tokens/s  MFU {mfu:.0%}  {peak_memory_gib:.1f} GiB"
        ).format(self._steps, **metrics)
        if self._bar.disable:
            self.say(line)
        else:
            self._append_to_log(line)
            self._bar.set_postfix_str("loss {loss:.3f}, {clean_tokens_per_second:,.0f} tokens/s".format(**metrics))
        for figure in ("bound", "loss"):
            if (value := metrics.get(f"valid_{figure}")) is not None:
                error = metrics["valid_stderr"]
                self.say(f"step {metrics['step']}: validation {figure} {value:.4f} ± {error:.4f} nats a token")

    def log_samples(self, step: int, texts: list[str]) -> None:
        for text in texts:
            self.say(f"step {step}: sample {text[:300]!r}{'...' if len(text) > 300 else ''}")
        if self._mlflow and texts:
            self._mlflow.log_text(f"samples/step-{step:08d}.txt", "\n\n-----\n\n".join(texts))

    def close(self) -> None:
        self._bar.close()
        if self._mlflow:
            self._mlflow.close(self.status)

    def _append_to_log(self, message: str) -> None:
        with self._log_file.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(time.strftime("%Y-%m-%d %H:%M:%S"), printable(message), file=file)
