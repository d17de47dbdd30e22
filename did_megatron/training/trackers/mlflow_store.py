"""A run's record in MLflow: opening it, one writer at a time, and sending it evaluations."""

import contextlib
import logging
import os
import re
import sqlite3
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import BaseFileLock, FileLock, Timeout

from did_megatron.data_pipeline.files import partial_name, replace_text
from did_megatron.errors import Say
from did_megatron.evaluation.reports import FOLDER, Report, metrics_in, read_report
from did_megatron.recipes.schema import Recipe
from did_megatron.training.run_folder import holds_run

_LOCAL_STORE, _ARTIFACTS = "mlflow.db", "mlflow-artifacts"
_COPY_FILE = ".mlflow-copy"  # the name of a copied run's own record on a server
_WAIT_SECONDS = 10
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Its defaults retry for minutes before they admit a failure.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


class Store:
    """The MLflow server or local database that holds a run's record."""

    def __init__(self, run_dir: Path, recipe: Recipe, run_id: str) -> None:
        self.run_dir, self._run_id, self._experiment = run_dir.resolve(), run_id, recipe.log.mlflow_experiment
        self.server = recipe.log.mlflow_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.uri = self.server or _sqlite_uri(self.run_dir / _LOCAL_STORE)
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)

    def lock(self, timeout: float = -1) -> BaseFileLock:
        """The lock that a writer holds, since SQLite on a shared file system is safe only with one."""
        return FileLock(self.run_dir / ".mlflow.lock", timeout, fallback_to_soft=False)

    def open(self, create: bool) -> tuple[Any, Any]:
        """Returns a client and MLflow's run."""
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        absent = LookupError(f"{without_login(self.uri)} has no record of this run")
        if not self.server and not (store := self.run_dir / _LOCAL_STORE).exists():
            if not create:
                raise absent
            _create_store(store)
        if not self.server:
            self._move_artifacts_here()
        client, name = MlflowClient(self.uri), self._record_name()
        experiment = client.get_experiment_by_name(self._experiment)
        found = experiment and client.search_runs([experiment.experiment_id], f"tags.did_run_id = '{name}'")
        if found and not self._is_the_originals(found[0]):
            if found[0].data.tags.get("did_run_dir") != str(self.run_dir):
                client.set_tag(found[0].info.run_id, "did_run_dir", str(self.run_dir))
                client.update_run(found[0].info.run_id, name=self.run_dir.name)
            return client, found[0]
        if not create:
            raise absent
        if found:
            replace_text(self.run_dir / _COPY_FILE, name := f"{self._run_id}-{os.urandom(4).hex()}")
        artifacts = None if self.server else (self.run_dir / _ARTIFACTS).as_uri()
        experiment_id = (
            experiment.experiment_id if experiment else client.create_experiment(self._experiment, artifacts)
        )
        tags = {"did_run_id": name, "did_run_dir": str(self.run_dir)}
        return client, client.create_run(experiment_id, None, tags, self.run_dir.name)

    def close(self) -> None:
        if not self.server:
            _forget(self.uri)

    def _record_name(self) -> str:
        own = self.run_dir / _COPY_FILE
        return (
            name
            if self.server and own.exists() and (name := own.read_text()).startswith(self._run_id)
            else self._run_id
        )

    def _is_the_originals(self, run: Any) -> bool:
        """Whether this folder is a copy of one that is still there. A local store was copied with it."""
        tags = run.data.tags
        owner = tags.get("did_run_dir") or tags.get("now.run.dir") or run.data.params.get("run.dir") or self.run_dir
        folder = Path(owner).expanduser()
        return bool(self.server) and holds_run(folder, self._run_id) and not folder.samefile(self.run_dir)

    def _move_artifacts_here(self) -> None:
        """Points a local store's absolute paths at this folder, for which MLflow has no call."""
        root = (self.run_dir / _ARTIFACTS).as_uri()
        with contextlib.closing(sqlite3.connect(self.run_dir / _LOCAL_STORE)) as database, database:
            for table, column, path in (
                ("experiments", "artifact_location", "?"),
                ("runs", "artifact_uri", "? || '/' || run_uuid || '/artifacts'"),
            ):
                database.execute(f"UPDATE {table} SET {column} = {path} WHERE {column} LIKE '%/{_ARTIFACTS}%'", [root])
        # A process that has already met the original would go on writing there.
        getattr(sys.modules.get("mlflow.tracking._tracking_service.utils"), "_artifact_repos_cache", {}).clear()

    def unsent_evaluations(self, client: Any, mlflow_id: str) -> Iterator[Callable[[], None]]:
        """A call for each report in the run's folder that the record lacks, or whose files it lacks."""
        paths = sorted((self.run_dir / FOLDER).glob("*/step-*.json"))
        tags = client.get_run(mlflow_id).data.tags if paths else {}
        for path in paths:
            name = metric_key(f"eval/{path.parent.name}")
            state = tags.get(f"{name}/{path.stem}")
            if state != "sent" and (report := read_report(path)).get("run_id") == self._run_id:
                yield partial(_send_report, client, mlflow_id, name, path, {} if state else report)


def _send_report(client: Any, mlflow_id: str, name: str, path: Path, report: Report) -> None:
    """Sends an evaluation's metrics and then its files, which a store may refuse. A tag says how far it got."""
    from mlflow.entities import Metric, RunTag

    if report:
        time = int(path.stat().st_mtime * 1000)
        points = [Metric(metric_key(f"{name}/{key}"), value, time, report["step"]) for key, value in metrics_in(report)]
        client.log_batch(mlflow_id, metrics=points, tags=[RunTag(f"{name}/{path.stem}", "figures sent")])
    for file in path.parent.glob(f"{path.stem}[.-]*"):
        client.log_artifact(mlflow_id, str(file), name)
    client.set_tag(mlflow_id, f"{name}/{path.stem}", "sent")


def try_each(calls: Iterable[Callable[[], None]]) -> None:
    """Makes every call, even after one has failed, and then raises the first error."""
    errors = []
    for call in calls:
        try:
            call()
        except Exception as error:  # whatever a store can throw
            errors.append(error)
    if errors:
        raise errors[0]


def send_evaluations_now(run_dir: Path, recipe: Recipe, run_id: str, say: Say) -> None:
    if not recipe.log.mlflow:
        return
    store = Store(run_dir, recipe, run_id)
    try:
        with store.lock(_WAIT_SECONDS):
            client, run = store.open(create=False)
            try_each(store.unsent_evaluations(client, run.info.run_id))
    except Timeout:
        say("the run is still training, and will send these results to MLflow itself")
    except Exception as error:  # whatever a store can throw, the results are in their file
        say(f"warning: MLflow failed, and the run's next evaluation or resume will try again: {reason_for(error)}")


def reason_for(error: Exception) -> str:
    return without_login(str(error).partition("\n")[0])[:300]


def without_login(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


def metric_key(name: str) -> str:
    return re.sub(r"[^\w/-]", "_", name)


def _sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def _create_store(path: Path) -> None:
    """Creates a database under another name at first, as MLflow never opens one that it was killed in making."""
    from mlflow import MlflowClient

    _remove_unfinished(path)
    unfinished = partial_name(path, os.urandom(4).hex())
    try:
        MlflowClient(_sqlite_uri(unfinished)).search_experiments()
        unfinished.rename(path)
    finally:
        _forget(_sqlite_uri(unfinished))
        _remove_unfinished(path)


def _remove_unfinished(store: Path) -> None:
    for leftover in store.parent.glob(f".{store.name}.*"):  # with SQLite's journals
        leftover.unlink()


def _forget(uri: str) -> None:
    """Closes a database. MLflow has no call for that, and would keep each one open for the life of the process."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
    from mlflow.tracking._tracking_service.registry import TrackingStoreRegistry

    if engine := SqlAlchemyStore._engine_map.pop(uri, None):
        engine.dispose()
        TrackingStoreRegistry._get_store_with_resolved_uri.cache_clear()
