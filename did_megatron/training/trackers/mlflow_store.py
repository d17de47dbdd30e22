"""Finds or creates a run's record in MLflow, and sends it the run's evaluations."""

import logging
import os
import re
import secrets
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock, Timeout

from did_megatron.data_pipeline.files import partial_name, replace_text
from did_megatron.errors import Say, first_line
from did_megatron.evaluation.reports import FOLDER, metrics_in, read_report
from did_megatron.recipes.schema import Recipe
from did_megatron.training.run_folder import holds_run

_DATABASE = "mlflow.db"
_COPY_FILE = ".mlflow-copy"  # holds the name of a copied run's separate record on a server
_WAIT_SECONDS = 10
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",  # by default, MLflow retries for minutes
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
_engines: set[Any] = set()  # SQLAlchemy's, for the local databases that are open


class Store:
    """The MLflow server or local database that holds a run's record."""

    def __init__(self, run_dir: Path, recipe: Recipe, run_id: str) -> None:
        self._run_dir = run_dir.resolve()
        self._run_id = run_id
        self._experiment = recipe.log.mlflow_experiment
        self._database = self._run_dir / _DATABASE
        self._artifacts = self._run_dir / "mlflow-artifacts"
        self.server = recipe.log.mlflow_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.uri = self.server or _sqlite_uri(self._database)
        # Every writer holds this lock, since SQLite on a shared file system is safe only with one writer.
        self.lock = FileLock(self._run_dir / ".mlflow.lock", fallback_to_soft=False)
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)

    def open(self, create: bool) -> tuple[Any, Any]:
        """Returns a client and MLflow's run."""
        from mlflow import MlflowClient
        from sqlalchemy import Engine, event

        if not event.contains(Engine, "engine_connect", _remember_engine):
            event.listen(Engine, "engine_connect", _remember_engine)
        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        if not self.server and not self._database.exists():
            if not create:
                raise LookupError(f"{self._database} does not exist")
            _create_store(self._database)
        client = MlflowClient(self.uri)
        experiment_id = self._experiment_id(client)
        name = self._run_id
        copy_file = self._run_dir / _COPY_FILE
        if self.server and copy_file.exists() and copy_file.read_text().startswith(self._run_id):
            name = copy_file.read_text()
        found = client.search_runs([experiment_id], f"tags.did_run_id = '{name}'")
        tags = {"did_run_dir": str(self._run_dir), "mlflow.runName": self._run_dir.name}
        if found and not (self.server and self._is_copy_of(found[0])):
            if found[0].data.tags.get("did_run_dir") != str(self._run_dir):  # the folder was moved
                for key, value in tags.items():
                    client.set_tag(found[0].info.run_id, key, value)
            return client, found[0]
        if not create:
            raise LookupError(f"{self.uri} has no record of this run")
        if found:
            name = f"{self._run_id}-{secrets.token_hex(4)}"
            replace_text(copy_file, name)
        return client, client.create_run(experiment_id, tags=tags | {"did_run_id": name})

    def _is_copy_of(self, run: Any) -> bool:
        """Whether the record belongs to another folder that still holds this run."""
        tags = run.data.tags
        owner = tags.get("did_run_dir") or tags.get("now.run.dir") or run.data.params.get("run.dir") or self._run_dir
        folder = Path(owner).expanduser()
        return holds_run(folder, self._run_id) and not folder.samefile(self._run_dir)

    def _experiment_id(self, client: Any) -> str:
        location = None if self.server else self._artifacts.as_uri()
        if not (old := client.get_experiment_by_name(self._experiment)):
            return client.create_experiment(self._experiment, location)
        if self.server or old.artifact_location == location:
            return old.experiment_id
        # The folder was moved or copied. MLflow cannot change the absolute path of an experiment's files, so the
        # runs are copied to a new experiment. That gets its name last, so an interrupted copy is simply made again.
        token = secrets.token_hex(4)
        new_id = client.create_experiment(f"unfinished copy {token}", location)
        for run in client.search_runs([old.experiment_id]):
            _copy_run(client, run, new_id, self._artifacts / run.info.run_id / "artifacts")
        client.rename_experiment(old.experiment_id, f"{self._experiment} before move {token}")
        client.rename_experiment(new_id, self._experiment)
        client.delete_experiment(old.experiment_id)  # this only hides it
        return new_id

    def send_evaluations(self, client: Any, mlflow_id: str) -> None:
        """Sends the reports that the record lacks. A tag for each report says how much of it was sent."""
        from mlflow.entities import Metric, RunTag

        tags = client.get_run(mlflow_id).data.tags
        unsent = []
        for path in sorted((self._run_dir / FOLDER).glob("*/step-*.json")):
            name = metric_key(f"eval/{path.parent.name}")
            tag = f"{name}/{path.stem}"
            if tags.get(tag) == "sent" or (report := read_report(path)).get("run_id") != self._run_id:
                continue
            unsent.append((path, name, tag))
            if tag not in tags:
                when = int(path.stat().st_mtime * 1000)
                values = {metric_key(f"{name}/{key}"): value for key, value in metrics_in(report)}
                points = [Metric(key, value, when, report["step"]) for key, value in values.items()]
                client.log_batch(mlflow_id, metrics=points, tags=[RunTag(tag, "figures sent")])
        for path, name, tag in unsent:  # files go last, since a store may accept metrics and refuse files
            for file in path.parent.glob(f"{path.stem}[.-]*"):
                client.log_artifact(mlflow_id, str(file), name)
            client.set_tag(mlflow_id, tag, "sent")


def send_evaluations_now(run_dir: Path, recipe: Recipe, run_id: str, say: Say) -> None:
    """Sends a run's new evaluations from a process that is not training it. A failure is only a warning."""
    if not recipe.log.mlflow:
        return
    store = Store(run_dir, recipe, run_id)
    try:
        with store.lock.acquire(_WAIT_SECONDS):
            client, run = store.open(create=False)
            store.send_evaluations(client, run.info.run_id)
    except Timeout:
        say("the run is still training, and will send these results to MLflow itself")
    except Exception as error:
        say(f"warning: MLflow failed, and the run's next evaluation or resume will try again: {reason_for(error)}")


def close_databases() -> None:
    """Frees the local databases' files and caches. MLflow would keep them for the life of the process."""
    while _engines:
        engine = _engines.pop()
        engine.dispose()
        engine.clear_compiled_cache()


def _remember_engine(connection: Any) -> None:
    if _DATABASE in str(connection.engine.url):
        _engines.add(connection.engine)


def reason_for(error: Exception) -> str:
    return without_login(first_line(error))[:300]


def without_login(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)


def metric_key(name: str) -> str:
    return re.sub(r"[^\w/-]", "_", name)


def _sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def _copy_run(client: Any, run: Any, experiment_id: str, files: Path) -> None:
    from mlflow.entities import Param

    copy_id = client.create_run(experiment_id, run.info.start_time, run.data.tags).info.run_id
    client.log_batch(copy_id, params=[Param(*item) for item in run.data.params.items()])
    for key in run.data.metrics:
        client.log_batch(copy_id, metrics=client.get_metric_history(run.info.run_id, key))
    if files.is_dir():
        client.log_artifacts(copy_id, str(files))
    client.set_terminated(copy_id, run.info.status, run.info.end_time)


def _create_store(path: Path) -> None:
    """Creates a database under a temporary name, since MLflow cannot open one that it was killed in making."""
    from mlflow import MlflowClient

    unfinished = partial_name(path, secrets.token_hex(4))
    try:
        MlflowClient(_sqlite_uri(unfinished)).search_experiments()
        unfinished.rename(path)
    finally:
        for leftover in path.parent.glob(f".{path.name}.*"):  # of this attempt or a killed one, with their journals
            leftover.unlink()
