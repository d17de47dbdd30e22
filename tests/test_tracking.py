import itertools
import os
import shlex
import shutil
import signal
import socket
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from filelock import FileLock

from did_megatron.launchers.cli import main
from did_megatron.recipes.loading import load_recipe
from did_megatron.training.origins import resolve_recipe
from did_megatron.training.trackers import mlflow as mlflow_tracker
from did_megatron.training.trackers import mlflow_store
from helpers import as_version_1, contents, evaluate, forked, metrics, train

TRACKED = {"log.mlflow": "true"}


@pytest.fixture(scope="module")
def empty_store(tmp_path_factory):
    """A database to copy. MLflow takes over a second to make one."""
    mlflow_store._create_store(path := tmp_path_factory.mktemp("store") / "mlflow.db")
    return path


def only_run(uri):
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("did-megatron").experiment_id])
    return client, run


def assert_mirrors(client, run, run_dir):
    lines = metrics(run_dir)
    for key in set(lines[-1]) - {"step"}:
        stored = sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, key))
        expected = [(line["step"], line[key]) for line in lines if key in line]
        assert [step for step, _ in stored] == [step for step, _ in expected]
        if key in ("loss", "bound", "grad_norm", "lr", "flops"):
            assert stored == expected


def test_one_mlflow_run_holds_each_step_once_across_a_resume(data, tmp_path):
    run_dir = tmp_path / "a run's 100%25 folder?"
    settings = TRACKED | {"checkpoint.every": 2, "data.valid": data, "eval.every": 3}
    train(run_dir, data, settings | {"train.steps": 3})
    shutil.rmtree(run_dir / "checkpoints/step-00000003")
    hint = next(line for line in train(run_dir, data, settings).stderr.splitlines() if "mlflow ui" in line)

    client, run = only_run(shlex.split(hint)[-1])
    assert (run_dir / "mlflow.db").is_file()
    assert [line["step"] for line in metrics(run_dir)] == [1, 2, 3, 4, 5, 6]
    assert_mirrors(client, run, run_dir)
    assert set(run.data.metrics) >= {"clean_tokens_per_second", "kept_tokens_per_second", "mfu", "peak_memory_gib"}
    assert run.info.status == "FINISHED"
    assert (run.data.params["train.steps"], run.data.tags["now.train.steps"]) == ("3", "6")
    assert "N-ratio cpp" in run.data.tags["kernels"]
    assert run.data.tags["torch"].startswith("2.")
    samples = [item.path for item in client.list_artifacts(run.info.run_id, "samples")]
    assert samples == ["samples/step-00000003.txt", "samples/step-00000006.txt"]


def test_what_a_kill_left_of_a_store_is_removed(tmp_path, monkeypatch):
    (tmp_path / ".mlflow.db.1234.partial-journal").touch()
    monkeypatch.setattr("mlflow.MlflowClient", lambda uri: Path(uri.removeprefix("sqlite:///")).touch() or Mock())
    mlflow_store._create_store(tmp_path / "mlflow.db")
    assert [path.name for path in tmp_path.iterdir()] == ["mlflow.db"]


def _die_while_mlflow_makes_its_tables():
    from sqlalchemy import Engine, event

    @event.listens_for(Engine, "after_cursor_execute")
    def die(_connection, _cursor, statement, *_):
        if "ADD COLUMN" in statement:
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_kill_while_the_store_is_made_does_not_spoil_it(data, tmp_path):
    train(tmp_path, data, TRACKED, status=-signal.SIGKILL, prelude=_die_while_mlflow_makes_its_tables)
    assert "warning" not in train(tmp_path, data, TRACKED).stderr
    assert_mirrors(*only_run(f"sqlite:///{tmp_path}/mlflow.db"), tmp_path)
    assert not list(tmp_path.glob(".mlflow.db*"))


@pytest.fixture
def broken_server():
    """Hangs up on every request."""
    with socket.create_server(("127.0.0.1", 0)) as server:

        def hang_up():
            try:
                while True:
                    server.accept()[0].close()
            except OSError:
                return

        threading.Thread(target=hang_up, daemon=True).start()
        yield f"127.0.0.1:{server.getsockname()[1]}"


def test_a_broken_tracker_only_warns_and_a_later_one_catches_up(broken_server, empty_store, data, tmp_path):
    shutil.copy(empty_store, tmp_path)
    environment = {"MLFLOW_TRACKING_URI": f"http://me:secret@{broken_server}"}
    result = train(tmp_path, data, TRACKED, environment=environment)
    assert result.stderr.count("warning: MLflow failed") == 1
    assert "secret" not in result.stderr
    assert len(metrics(tmp_path)) == 6

    train(tmp_path, data, TRACKED)
    assert_mirrors(*only_run(f"sqlite:///{tmp_path}/mlflow.db"), tmp_path)


def test_the_log_and_the_resolved_recipe(finished_run):
    log = (finished_run / "train.log").read_text()
    assert "attention sdpa, N-ratio cpp" in log
    assert f"step 6/6  loss {metrics(finished_run)[-1]['loss']:.4f}" in log
    assert "\r" not in log
    resolved = finished_run / "resolved-recipe.yaml"
    assert load_recipe(str(resolved)).model_dump(mode="json") == yaml.safe_load(resolved.read_text())


def test_speeds_are_consistent(finished_run):
    lines = metrics(finished_run)
    for before, line in itertools.pairwise(lines):
        tokens = line["clean_tokens"] - before["clean_tokens"]
        assert line["clean_tokens_per_second"] / line["steps_per_second"] == pytest.approx(tokens)
        assert line["kept_tokens_per_second"] < line["clean_tokens_per_second"]


def test_evaluations_reach_mlflow_once_even_while_the_run_holds_the_store(empty_store, data, tmp_path):
    shutil.copy(empty_store, tmp_path)
    train(tmp_path, data, TRACKED | {"checkpoint.every": 3})
    with FileLock(tmp_path / ".mlflow.lock"):
        first = evaluate(tmp_path / "checkpoints/step-00000003", "--data", data, prelude=wait_less)
    assert "will send these results" in first.stderr
    client, run = only_run(f"sqlite:///{tmp_path}/mlflow.db")
    name = f"eval/{first.report['name']}"
    assert client.get_metric_history(run.info.run_id, f"{name}/nats_per_token") == []

    train(tmp_path, data, TRACKED | {"train.steps": 7})
    assert len(client.get_metric_history(run.info.run_id, f"{name}/nats_per_token")) == 1
    last = evaluate(tmp_path, "--data", data)
    points = client.get_metric_history(run.info.run_id, f"{name}/nats_per_token")
    assert [(point.step, point.value) for point in points] == [
        (3, first.report["nats_per_token"]),
        (7, last.report["nats_per_token"]),
    ]
    assert len(client.list_artifacts(run.info.run_id, name)) == 2
    assert client.get_run(run.info.run_id).info.status == "FINISHED"


def test_a_run_can_be_copied_and_moved(empty_store, data, tmp_path):
    first, copy, moved = (tmp_path / name for name in ("first", "copy 100%", "moved"))
    first.mkdir()
    shutil.copy(empty_store, first)
    train(first, data, TRACKED | {"train.steps": 2})
    as_version_1(first)
    before = contents(shutil.copytree(first, copy))
    assert forked(main, ["train", str(copy / "resolved-recipe.yaml"), "train.steps=3"]).statuses == [0]
    assert contents(first) == before
    copy.rename(moved)
    evaluate(moved, "--data", data)
    assert forked(main, ["train", str(moved / "resolved-recipe.yaml"), "train.steps=4"]).statuses == [0]
    assert not copy.exists()

    client, run = only_run(f"sqlite:///{moved}/mlflow.db")
    assert_mirrors(client, run, moved)
    assert (run.info.run_name, len(metrics(moved))) == ("moved", 4)
    assert (run.data.params["train.steps"], run.data.tags["now.train.steps"]) == ("2", "4")
    assert run.info.artifact_uri.startswith(moved.as_uri())
    assert [one.name for one in client.search_experiments()] == ["did-megatron", "Default"]
    assert [len(client.get_metric_history(run.info.run_id, key)) for key in run.data.metrics if "nats" in key] == [1]
    assert len(client.list_artifacts(run.info.run_id, "samples")) == 3
    assert len(client.list_artifacts(run.info.run_id, "eval")) == 1


def test_a_recipe_that_was_edited_in_its_folder_means_what_it_says(run_copy, finished_run, tmp_path):
    recipe = run_copy / "resolved-recipe.yaml"
    assert resolve_recipe(str(recipe)).run.dir == str(run_copy)
    assert resolve_recipe(str(recipe), [f"run.dir={finished_run}"]).run.dir == str(finished_run)
    recipe.write_text(recipe.read_text().replace(f"dir: {finished_run}", "dir: new"))
    assert resolve_recipe(str(recipe)).run.dir == "new"


def shared_store(empty_store, folder):
    """As a server's would be: outside the run's folder, with its files in `folder`."""
    from mlflow import MlflowClient

    shutil.copy(empty_store, f"{folder}.db")
    client = MlflowClient(uri := f"sqlite:///{folder}.db")
    return client, client.create_experiment("did-megatron", folder.as_uri()), TRACKED | {"log.mlflow_uri": uri}


def test_in_a_shared_store_a_copy_has_its_own_record_and_a_moved_run_keeps_its_one(empty_store, data, tmp_path):
    client, experiment, keys = shared_store(empty_store, tmp_path / "store")
    train(tmp_path / "a", data, keys | {"train.steps": 2})
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    train(tmp_path / "b", data, keys | {"train.steps": 3, "optimizer.lr": 0.1})
    for old, new, steps in (("a", "c", 4), ("b", "d", 5)):
        train((tmp_path / old).rename(tmp_path / new), data, keys | {"train.steps": steps})
    runs = client.search_runs([experiment])
    assert sorted(run.info.run_name for run in runs) == ["c", "d"]
    for run in runs:
        assert_mirrors(client, run, tmp_path / run.info.run_name)


def _retry_at_once_and_count_downloads():
    from mlflow import MlflowClient

    history = MlflowClient.get_metric_history
    log_metrics = mlflow_tracker.Mlflow.on_log

    def counted(*arguments):
        os.write(2, b"history\n")
        return history(*arguments)

    def slowly(*arguments):
        log_metrics(*arguments)
        time.sleep(0.1)

    MlflowClient.get_metric_history = counted
    mlflow_tracker.Mlflow.on_log = slowly
    mlflow_tracker.RETRY_SECONDS = mlflow_tracker.SEND_EVERY_SECONDS = 0.02


def test_a_store_that_takes_no_files_holds_back_nothing_else(empty_store, data, tmp_path):
    client, experiment, keys = shared_store(empty_store, files := tmp_path / "store")
    files.write_text("in the way")
    train(folder := tmp_path / "run", data, keys | {"train.steps": 1})
    names = [f"eval/{evaluate(folder, '--data', data, '--draws', draws).report['name']}" for draws in (2, 3)]
    log = train(folder, data, keys, prelude=_retry_at_once_and_count_downloads).stderr
    assert log.count("history\n") == log.count("MLflow takes no files") == log.count("lacks part of an evaluation") == 1
    (run,) = client.search_runs([experiment])
    assert run.info.status == "FINISHED"
    assert_mirrors(client, run, folder)
    assert {run.data.tags[f"{name}/step-00000001"] for name in names} == {"figures sent"}

    files.unlink()
    train(folder, data, keys)
    for name in names:
        assert len(client.list_artifacts(run.info.run_id, name)) == 1
        assert len(client.get_metric_history(run.info.run_id, f"{name}/nats_per_token")) == 1


def wait_less():
    mlflow_store._WAIT_SECONDS = 0
