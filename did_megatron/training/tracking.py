"""Where a run's news goes: the terminal, train.log, metrics.jsonl and MLflow."""

import contextlib
import json
import math
import os
import sys
import time
from typing import Any

from tqdm import tqdm

from did_megatron.console import printable, time_left
from did_megatron.data_pipeline.files import naming, replace_text
from did_megatron.training.inputs import Inputs
from did_megatron.training.mlflow_mirror import MlflowMirror
from did_megatron.training.run_folder import LOG_FILE, METRICS_FILE

Metrics = dict[str, Any]


class Tracker:
    """Keeps quiet, as all ranks but the first do."""

    status = "FINISHED"  # what MLflow is told at the close

    def say(self, message: str) -> None: ...

    def write_to_log(self, message: str) -> None: ...

    def start_steps(self) -> None: ...

    def advance(self) -> None: ...

    def log_metrics(self, metrics: Metrics, awaits_validation: bool) -> None: ...

    def log_validation(self, figures: Metrics) -> None: ...

    def log_samples(self, step: int, texts: list[str]) -> None: ...

    def close(self) -> None: ...


def _finite(metrics: Metrics) -> Metrics:
    return {key: value if math.isfinite(value) else None for key, value in metrics.items()}  # JSON has no NaN


class RunTracker(Tracker):
    def __init__(
        self, inputs: Inputs, run_id: str, step: int, past: list[Metrics], facts: dict[str, str], quiet: bool
    ) -> None:
        run_dir, recipe = inputs.folder, inputs.recipe
        self._log_file, self._metrics_file = run_dir / LOG_FILE, run_dir / METRICS_FILE
        self._first_step, self._steps, self._quiet = step, inputs.steps, quiet
        self._bar = tqdm(disable=True)
        self._latest: Metrics = {}
        replace_text(self._metrics_file, "".join(json.dumps(metrics) + "\n" for metrics in past))
        self._mlflow = MlflowMirror(run_dir, recipe, run_id, facts, past, self.say) if recipe.log.mlflow else None

    def say(self, message: str) -> None:
        if not self._quiet or message.startswith("warning"):
            tqdm.write(printable(message), file=sys.stderr)
        self.write_to_log(message)

    def write_to_log(self, message: str) -> None:
        # On a full disk, the save or the metrics will say so on all ranks.
        with (
            contextlib.suppress(OSError),
            self._log_file.open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            print(time.strftime("%Y-%m-%d %H:%M:%S"), printable(message), file=file)

    def start_steps(self) -> None:
        self._bar = tqdm(initial=self._first_step, total=self._steps, unit="step", dynamic_ncols=True, disable=None)

    def advance(self) -> None:
        self._bar.update()

    def log_metrics(self, metrics: Metrics, awaits_validation: bool) -> None:
        self._latest = _finite(metrics)
        self._write(json.dumps(self._latest))
        if self._mlflow and not awaits_validation:
            self._mlflow.log_metrics(self._latest)

        line = (
            "step {step}/{0}  loss {loss:.4f}  grad norm {grad_norm:.3f}  lr {lr:.2e}  "
            "{clean_tokens_per_second:,.0f} clean tokens/s  MFU {mfu:.0%}  {peak_memory_gib:.1f} GiB  {1}"
        ).format(self._steps, time_left(self._steps - metrics["step"], metrics["steps_per_second"]), **metrics)
        if self._bar.disable:
            self.say(line)
        else:
            self.write_to_log(line)
            self._bar.set_postfix_str("loss {loss:.3f}, {clean_tokens_per_second:,.0f} tokens/s".format(**metrics))

    def log_validation(self, figures: Metrics) -> None:
        """They join the line of their step, which had to be on disk before its checkpoint."""
        if figures:
            self._write(", " + json.dumps(_finite(figures)).removeprefix("{"), over=len("}\n"))
        if self._mlflow:
            self._mlflow.log_metrics(self._latest | _finite(figures))
        for key, value in figures.items():
            figure, slash, source = key.removeprefix("valid_").partition("/")
            if figure != "stderr":
                error, where = figures[f"valid_stderr{slash}{source}"], f" on {source}" * bool(source)
                self.say(
                    f"step {self._latest['step']}: validation {figure} {value:.4f} ± {error:.4f} nats a token{where}"
                )

    def log_samples(self, step: int, texts: list[str]) -> None:
        for text in texts:
            self.say(f"step {step}: sample {text[:300]!r}{'...' if len(text) > 300 else ''}")
        if self._mlflow and texts:
            self._mlflow.log_text(f"samples/step-{step:08d}.txt", "\n\n-----\n\n".join(texts))

    def close(self) -> None:
        self._bar.close()
        if self._mlflow:
            self._mlflow.close(self.status)

    def _write(self, line: str, over: int = 0) -> None:
        with naming(self._metrics_file), self._metrics_file.open("r+b") as file:
            file.seek(-over, os.SEEK_END)
            file.write(f"{line}\n".encode())
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must not reach the disk ahead of its steps' lines
