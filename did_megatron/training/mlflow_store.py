"""A run's record in MLflow: opening it, one writer at a time, and sending it evaluations."""

import logging
import os
import re
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import BaseFileLock, FileLock, Timeout

from data_pipeline.errors import Say
from data_pipeline.files import partial_name
from did_megatron.evaluation.reports import FOLDER, figures_in, read_report
from did_megatron.recipes.schema import Recipe

_LOCAL_STORE = "mlflow.db"
_WAIT_SECONDS, _LOOK_SECONDS = 10, 60
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Its defaults retry for minutes before they admit a failure.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


class Store:
    def __init__(self, run_dir: Path, recipe: Recipe, run_id: str) -> None:
        self.run_dir, self._run_id, self._experiment = run_dir.resolve(), run_id, recipe.log.mlflow_experiment
        self.server = recipe.log.mlflow_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.uri = self.server or _sqlite_uri(self.run_dir / _LOCAL_STORE)
        self._next_look = 0.0
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)

    def lock(self, timeout: float = -1) -> BaseFileLock:
        """On a shared file system, SQLite is safe only with one writer."""
        return FileLock(self.run_dir / ".mlflow.lock", timeout, fallback_to_soft=False)

    def open(self, create: bool) -> tuple[Any, Any]:
        """A client, and MLflow's run."""
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        absent = LookupError(f"{without_login(self.uri)} has no record of this run")
        if not self.server and not (store := self.run_dir / _LOCAL_STORE).exists():
            if not create:
                raise absent
            _create_store(store)
        client = MlflowClient(self.uri)
        experiment = client.get_experiment_by_name(self._experiment)
        if experiment and (
            found := client.search_runs([experiment.experiment_id], f"tags.did_run_id = '{self._run_id}'")
        ):
            return client, found[0]
        if not create:
            raise absent
        artifacts = None if self.server else (self.run_dir / "mlflow-artifacts").as_uri()
        experiment_id = (
            experiment.experiment_id if experiment else client.create_experiment(self._experiment, artifacts)
        )
        return client, client.create_run(experiment_id, None, {"did_run_id": self._run_id}, self.run_dir.name)

    def send_evaluations(self, client: Any, mlflow_id: str, last: bool = True) -> None:
        """Those in the run's folder that the record lacks. A tag marks each that it has."""
        from mlflow.entities import Metric, RunTag

        if time.monotonic() < self._next_look and not last:
            return
        self._next_look = time.monotonic() + _LOOK_SECONDS
        paths = sorted((self.run_dir / FOLDER).glob("*/step-*.json"))
        tags = client.get_run(mlflow_id).data.tags if paths else {}
        for path in paths:
            name = _key(f"eval/{path.parent.name}")
            if f"{name}/{path.stem}" in tags or (report := read_report(path)).get("run_id") != self._run_id:
                continue
            now = int(time.time() * 1000)
            points = [Metric(_key(f"{name}/{key}"), value, now, report["step"]) for key, value in figures_in(report)]
            client.log_batch(mlflow_id, metrics=points, tags=[RunTag(f"{name}/{path.stem}", "sent")])
            for file in path.parent.glob(f"{path.stem}[.-]*"):
                client.log_artifact(mlflow_id, str(file), name)


def send_evaluations_now(run_dir: Path, recipe: Recipe, run_id: str, say: Say) -> None:
    if not recipe.log.mlflow:
        return
    store = Store(run_dir, recipe, run_id)
    try:
        with store.lock(_WAIT_SECONDS):
            client, run = store.open(create=False)
            store.send_evaluations(client, run.info.run_id)
    except Timeout:
        say("the run is still training, and will send these results to MLflow itself")
    except Exception as error:  # whatever a store can throw, the results are in their file
        say(f"warning: MLflow failed, and the run's next evaluation or resume will try again: {reason_for(error)}")


def reason_for(error: Exception) -> str:
    return without_login(str(error).partition("\n")[0])[:300]


def without_login(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


def _key(name: str) -> str:
    return re.sub(r"[^\w/-]", "_", name)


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
