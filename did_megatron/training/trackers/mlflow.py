"""Copies a run's record to MLflow from a thread, so that a slow or broken store never holds up training."""

import math
import shlex
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from did_megatron.recipes.schema import Recipe
from did_megatron.training.callbacks import Callback, Metrics, RunInfo, Status
from did_megatron.training.run_folder import RECIPE_FILE
from did_megatron.training.trackers.jsonl import finite
from did_megatron.training.trackers.mlflow_store import Store, metric_key, reason_for, try_each, without_login

SEND_EVERY_SECONDS = 2.0
RETRY_SECONDS = 30.0
CLOSE_SECONDS = 30.0
LOOK_SECONDS = 60.0  # for new evaluations
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LINES_AT_ONCE = 50
_VALUES_PER_REQUEST = 1000  # MLflow's limit


def _now() -> int:
    return int(time.time() * 1000)


class Mlflow(Callback):
    """The MLflow tracker. It retries what cannot be sent, and a resume sends what its run never did."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def on_start(self, run: RunInfo) -> None:
        recipe, say = self._recipe, run.say
        self._store, self._facts, self._say, self._steps = (
            Store(run.folder, recipe, run.run_id),
            run.facts,
            say,
            run.steps,
        )
        # Each with its time, since MLflow stores a value once only if it comes again with the same one.
        self._lines = deque((line, _now()) for line in run.history)
        self._texts = deque([(RECIPE_FILE, (run.folder / RECIPE_FILE).read_text(encoding="utf-8"))])
        self._client: Any = None
        self._mlflow_id, self._last_step = "", 0
        self._failing: set[str] = set()
        self._next_try = self._next_look = 0.0
        self._status, self._closing = "", threading.Event()

        if self._store.server:
            say(f"MLflow: {without_login(self._store.uri)}, experiment {recipe.log.mlflow_experiment}")
        else:
            say(f"MLflow page: pip install mlflow && mlflow ui --backend-store-uri {shlex.quote(self._store.uri)}")
        self._thread = threading.Thread(target=self._work, name="mlflow", daemon=True)
        self._thread.start()

    def on_log(self, step: int, metrics: Metrics) -> None:
        self._latest = {"step": step} | finite(metrics)
        if step % self._recipe.eval.every and step != self._steps:  # otherwise it waits, to go with its validation
            self._lines.append((self._latest, _now()))

    def on_eval(self, step: int, metrics: Metrics, samples: list[str]) -> None:
        self._lines.append((self._latest | finite(metrics), _now()))
        if samples:
            self._texts.append((f"samples/step-{step:08d}.txt", "\n\n-----\n\n".join(samples)))

    def on_end(self, status: Status) -> None:
        self._status = _STATUSES[status]
        self._closing.set()
        self._thread.join(CLOSE_SECONDS)
        if self._lines:
            self._say(f"warning: MLflow lacks {len(self._lines)} logged steps; run the same command again to send them")

    def _work(self) -> None:
        with self._store.lock():
            self._send_until_closed()
            self._tried(self._store.close, "keeps its database open")

    def _send_until_closed(self) -> None:
        """Sends metrics and then files, whose store may fail without holding up the metrics or the status."""
        last_round = False
        while not last_round:
            last_round = self._closing.is_set()
            if is_up := self._tried(self._send_lines, "failed; training goes on, and metrics.jsonl has every line"):
                if last_round:  # before the files, which may take all the time that is left
                    self._tried(lambda: self._client.set_terminated(self._mlflow_id, self._status), "has no status")
                self._send_files(last_round)
            else:
                self._client = None
            self._closing.wait(SEND_EVERY_SECONDS if is_up else RETRY_SECONDS)

    def _tried(self, send: Callable[[], None], warning: str) -> bool:
        try:
            send()
        except Exception as error:  # whatever a store can throw, training goes on
            if warning not in self._failing:
                self._say(f"warning: MLflow {warning}: {reason_for(error)}")
            self._failing.add(warning)
            return False
        self._failing.discard(warning)
        return True

    def _connect(self) -> None:
        from mlflow.entities import Param, RunTag

        client, run = self._store.open(create=True)
        # MLflow cannot delete a step and stores a repeated one twice, so steps that it has are not sent again.
        if run.info.run_id != self._mlflow_id:
            history = client.get_metric_history(run.info.run_id, "loss")
            self._mlflow_id, self._last_step = run.info.run_id, max((point.step for point in history), default=0)
        client.update_run(self._mlflow_id, "RUNNING")

        # MLflow refuses to change a parameter, so a value that changed at a resume becomes a tag.
        params, tags = [], [RunTag(key, value) for key, value in self._facts.items()]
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
        while self._lines:
            count = min(len(self._lines), _LINES_AT_ONCE)
            points = [
                Metric(metric_key(key), math.nan if value is None else value, when, line["step"])
                for line, when in map(self._lines.__getitem__, range(count))
                for key, value in line.items()
                if key != "step" and line["step"] > self._last_step
            ]
            for first in range(0, len(points), _VALUES_PER_REQUEST):
                self._client.log_batch(self._mlflow_id, metrics=points[first : first + _VALUES_PER_REQUEST])
            for _ in range(count):
                self._lines.popleft()

    def _send_files(self, last_round: bool) -> None:
        now = time.monotonic()
        if self._texts and (last_round or now >= self._next_try):
            is_sent = self._tried(self._send_texts, "takes no files; train.log has the samples")
            self._next_try = 0 if is_sent else now + RETRY_SECONDS
        if last_round or now >= self._next_look:
            self._next_look = now + LOOK_SECONDS
            reports = self._store.unsent_evaluations(self._client, self._mlflow_id)
            self._tried(lambda: try_each(reports), "lacks part of an evaluation, which is tried again")

    def _send_texts(self) -> None:
        while self._texts:
            name, text = self._texts[0]
            self._client.log_text(self._mlflow_id, text, name)
            self._texts.popleft()
