"""Copies a run's record to MLflow from a thread, so that a slow or broken store never holds up training."""

import math
import shlex
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from did_megatron.recipes.schema import Recipe
from did_megatron.training.mlflow_store import Store, reason_for, without_login
from did_megatron.training.run_folder import RECIPE_FILE

SEND_EVERY_SECONDS = 2.0
RETRY_SECONDS = 30.0
CLOSE_SECONDS = 30.0
_LINES_PER_REQUEST = 50  # MLflow takes 1,000 values at once


class MlflowMirror:
    """What cannot be sent is kept and tried again. What a run never sent, its resume sends from `history`."""

    def __init__(
        self,
        run_dir: Path,
        recipe: Recipe,
        run_id: str,
        facts: dict[str, str],
        history: list[dict[str, Any]],
        say: Callable[[str], None],
    ) -> None:
        self._store, self._recipe, self._facts, self._say = Store(run_dir, recipe, run_id), recipe, facts, say
        self._lines = deque(history)
        self._texts = deque([(RECIPE_FILE, (run_dir / RECIPE_FILE).read_text(encoding="utf-8"))])
        self._client: Any = None
        self._mlflow_id, self._last_step = "", 0
        self._status, self._closing = "", threading.Event()

        if self._store.server:
            say(f"MLflow: {without_login(self._store.uri)}, experiment {recipe.log.mlflow_experiment}")
        else:
            say(f"MLflow page: pip install mlflow && mlflow ui --backend-store-uri {shlex.quote(self._store.uri)}")
        self._thread = threading.Thread(target=self._work, name="mlflow", daemon=True)
        self._thread.start()

    def log_metrics(self, metrics: dict[str, Any]) -> None:
        self._lines.append(metrics)

    def log_text(self, name: str, text: str) -> None:
        self._texts.append((name, text))

    def close(self, status: str) -> None:
        self._status = status
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)
        if self._lines:
            self._say(f"warning: MLflow lacks {len(self._lines)} logged steps; run the same command again to send them")

    def _work(self) -> None:
        with self._store.lock():
            self._send_until_closed()

    def _send_until_closed(self) -> None:
        failing, last_round = False, False
        while not last_round:
            last_round = self._closing.is_set()
            try:
                if self._client is None:
                    self._connect()
                self._send()
                self._store.send_evaluations(self._client, self._mlflow_id, last_round)
                if last_round:
                    self._client.set_terminated(self._mlflow_id, self._status)
                failing = False
            except Exception as error:  # whatever a store can throw, training goes on
                if not failing:
                    reason = reason_for(error)
                    self._say(f"warning: MLflow failed; training goes on, and metrics.jsonl has every line: {reason}")
                failing, self._client = True, None
            self._closing.wait(RETRY_SECONDS if failing else SEND_EVERY_SECONDS)

    def _connect(self) -> None:
        from mlflow.entities import Param, RunTag

        client, run = self._store.open(create=True)
        self._mlflow_id = run.info.run_id
        client.update_run(self._mlflow_id, "RUNNING")

        # MLflow refuses to change a parameter, so a value that changed at a resume becomes a tag.
        params, tags = [], [RunTag(key, value) for key, value in self._facts.items()]
        for key, value in self._recipe.flat().items():
            if key not in run.data.params:
                params.append(Param(key, str(value)))
            elif run.data.params[key] != str(value) or f"now.{key}" in run.data.tags:
                tags.append(RunTag(f"now.{key}", str(value)))
        client.log_batch(self._mlflow_id, params=params, tags=tags)
        # MLflow cannot delete a step and stores a repeated one twice, so steps that it has are not sent again.
        self._last_step = max((point.step for point in client.get_metric_history(self._mlflow_id, "loss")), default=0)
        self._client = client

    def _send(self) -> None:
        from mlflow.entities import Metric

        while self._lines:
            lines = [self._lines[index] for index in range(min(len(self._lines), _LINES_PER_REQUEST))]
            now = int(time.time() * 1000)
            points = [
                Metric(key, math.nan if value is None else value, now, line["step"])
                for line in lines
                for key, value in line.items()
                if key != "step" and line["step"] > self._last_step
            ]
            if points:
                self._client.log_batch(self._mlflow_id, metrics=points)
            for _ in lines:
                self._lines.popleft()
        while self._texts:
            name, text = self._texts[0]
            self._client.log_text(self._mlflow_id, text, name)
            self._texts.popleft()
