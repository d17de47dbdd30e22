"""Copies a run's record to MLflow from a thread, so that a slow or broken store never holds up training."""

import logging
import math
import os
import re
import shlex
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from data_pipeline.files import partial_name
from did_megatron.recipes.schema import Recipe
from did_megatron.training.run_folder import RECIPE_FILE

SEND_EVERY_SECONDS = 2.0
RETRY_SECONDS = 30.0
CLOSE_SECONDS = 30.0
_LOCAL_STORE = "mlflow.db"
_LINES_PER_REQUEST = 50  # MLflow takes 1,000 values at once
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Its defaults retry for minutes before they admit a failure.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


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
        self._run_dir, self._recipe, self._facts, self._say = run_dir.resolve(), recipe, facts, say
        self._own_id = run_id
        self._server = recipe.log.mlflow_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._uri = self._server or _sqlite_uri(self._run_dir / _LOCAL_STORE)
        self._lines = deque(history)
        self._texts = deque([(RECIPE_FILE, (run_dir / RECIPE_FILE).read_text(encoding="utf-8"))])
        self._client: Any = None
        self._mlflow_id, self._last_step = "", 0
        self._status, self._closing = "", threading.Event()
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)

        if self._server:
            say(f"MLflow: {_without_login(self._uri)}, experiment {recipe.log.mlflow_experiment}")
        else:
            say(f"MLflow page: pip install mlflow && mlflow ui --backend-store-uri {shlex.quote(self._uri)}")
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
        failing, last_round = False, False
        while not last_round:
            last_round = self._closing.is_set()
            try:
                if self._client is None:
                    self._connect()
                self._send()
                if last_round:
                    self._client.set_terminated(self._mlflow_id, self._status)
                failing = False
            except Exception as error:  # whatever a store can throw, training goes on
                if not failing:
                    reason = _without_login(str(error).partition("\n")[0])[:300]
                    self._say(f"warning: MLflow failed; training goes on, and metrics.jsonl has every line: {reason}")
                failing, self._client = True, None
            self._closing.wait(RETRY_SECONDS if failing else SEND_EVERY_SECONDS)

    def _connect(self) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        if not self._server and not (store := self._run_dir / _LOCAL_STORE).exists():
            _create_store(store)
        client = MlflowClient(self._uri)
        name = self._recipe.log.mlflow_experiment
        if experiment := client.get_experiment_by_name(name):
            experiment_id = experiment.experiment_id
        else:
            artifacts = None if self._server else (self._run_dir / "mlflow-artifacts").as_uri()
            experiment_id = client.create_experiment(name, artifacts)
        found = client.search_runs([experiment_id], f"tags.did_run_id = '{self._own_id}'")
        run = (
            found[0]
            if found
            else client.create_run(experiment_id, None, {"did_run_id": self._own_id}, self._run_dir.name)
        )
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


def _sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def _create_store(path: Path) -> None:
    """Under another name at first: MLflow never opens a store again if it was killed while making the tables."""
    from mlflow import MlflowClient

    for leftover in path.parent.glob(f".{path.name}.*"):
        leftover.unlink()
    partial = partial_name(path, os.urandom(4).hex())
    MlflowClient(_sqlite_uri(partial)).search_experiments()
    partial.rename(path)


def _without_login(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)
