"""Sends a run's metrics and samples to MLflow from a thread, so that a slow or broken store never delays training."""

import math
import shlex
import threading
import time
from collections.abc import Callable
from typing import Any

from did_megatron.recipes.schema import Recipe
from did_megatron.training.callbacks import Callback, Metrics, RunInfo, Status
from did_megatron.training.run_folder import RECIPE_FILE
from did_megatron.training.trackers.jsonl import finite
from did_megatron.training.trackers.mlflow_store import Store, close_databases, metric_key, reason_for, without_login

SEND_EVERY_SECONDS = 2.0
RETRY_SECONDS = 30.0  # also the time between sends of samples and evaluations
CLOSE_SECONDS = 30.0
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class Mlflow(Callback):
    """The MLflow tracker. It retries what it could not send, and a resume sends what is still missing."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._client: Any = None
        self._mlflow_id = ""
        self._last_stored_step = 0
        self._failing: set[str] = set()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="mlflow", daemon=True)

    def on_start(self, run: RunInfo) -> None:
        self._run = run
        self._store = Store(run.folder, self._recipe, run.run_id)
        # Each line keeps its time, since MLflow ignores a value that is sent again only if the time is the same.
        self._lines = [(line, time.time()) for line in run.history]
        self._latest: Metrics = {}
        self._texts = [(RECIPE_FILE, (run.folder / RECIPE_FILE).read_text(encoding="utf-8"))]
        if self._store.server:
            run.say(f"MLflow: {without_login(self._store.uri)}, experiment {self._recipe.log.mlflow_experiment}")
        else:
            run.say(f"MLflow page: pip install mlflow && mlflow ui --backend-store-uri {shlex.quote(self._store.uri)}")
        self._thread.start()

    def on_log(self, step: int, metrics: Metrics) -> None:
        self._latest = {"step": step} | finite(metrics)
        if step % self._recipe.eval.every and step != self._run.steps:  # otherwise on_eval sends the whole line
            self._lines.append((self._latest, time.time()))

    def on_eval(self, step: int, metrics: Metrics, samples: list[str]) -> None:
        self._lines.append((self._latest | {"step": step} | finite(metrics), time.time()))
        if samples:
            self._texts.append((f"samples/step-{step:08d}.txt", "\n\n-----\n\n".join(samples)))

    def on_end(self, status: Status) -> None:
        self._status = _STATUSES[status]
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)
        if count := len(self._lines):
            self._run.say(f"warning: MLflow lacks {count} logged steps; run the same command again to send them")

    def _work(self) -> None:
        is_last = False
        next_files = 0.0
        with self._store.lock:
            while not is_last:
                is_last = self._closing.is_set()
                if not self._try(self._send_lines, "failed; training goes on, and metrics.jsonl has every line"):
                    self._client = None
                    self._closing.wait(RETRY_SECONDS)
                    continue
                if is_last:  # before the files, which may take all the time that is left
                    self._try(lambda: self._client.set_terminated(self._mlflow_id, self._status), "has no status")
                if is_last or time.monotonic() >= next_files:
                    next_files = time.monotonic() + RETRY_SECONDS
                    self._try(self._send_texts, "takes no files; train.log has the samples")
                    self._try(self._send_evaluations, "lacks part of an evaluation, which is tried again")
                self._closing.wait(SEND_EVERY_SECONDS)
            close_databases()

    def _try(self, send: Callable[[], None], warning: str) -> bool:
        """Returns whether `send` succeeded. Of several failures in a row, only the first gives a warning."""
        try:
            send()
        except Exception as error:
            if warning not in self._failing:
                self._run.say(f"warning: MLflow {warning}: {reason_for(error)}")
            self._failing.add(warning)
            return False
        self._failing.discard(warning)
        return True

    def _connect(self) -> None:
        from mlflow.entities import Param, RunTag

        client, run = self._store.open(create=True)
        # MLflow cannot delete a step and stores a repeated one twice, so the steps that it has are not sent again.
        if run.info.run_id != self._mlflow_id:
            history = client.get_metric_history(run.info.run_id, "loss")
            self._last_stored_step = max((point.step for point in history), default=0)
            self._mlflow_id = run.info.run_id
        client.update_run(self._mlflow_id, "RUNNING")

        # MLflow refuses to change a parameter, so a value that changed at a resume becomes a tag.
        params = []
        tags = [RunTag(key, value) for key, value in self._run.facts.items()]
        for key, value in self._recipe.flat().items():
            if key not in run.data.params:
                params.append(Param(key, str(value)))
            elif run.data.params[key] != str(value) or f"now.{key}" in run.data.tags:
                tags.append(RunTag(f"now.{key}", str(value)))
        client.log_batch(self._mlflow_id, params=params, tags=tags)
        self._client = client

    def _send_lines(self) -> None:
        from mlflow.entities import Metric

        if self._client is None:
            self._connect()
        while lines := self._lines[:50]:
            points = [
                Metric(metric_key(key), math.nan if value is None else value, int(1000 * when), line["step"])
                for line, when in lines
                for key, value in line.items()
                if key != "step" and line["step"] > self._last_stored_step
            ]
            self._client.log_batch(self._mlflow_id, metrics=points)
            del self._lines[: len(lines)]

    def _send_texts(self) -> None:
        while self._texts:
            name, text = self._texts[0]
            self._client.log_text(self._mlflow_id, text, name)
            del self._texts[0]

    def _send_evaluations(self) -> None:
        self._store.send_evaluations(self._client, self._mlflow_id)
