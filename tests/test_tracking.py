import itertools
import os
import shlex
import shutil
import signal
import socket
import threading

import pytest
import yaml
from filelock import FileLock

from did_megatron.recipes.loading import load_recipe
from did_megatron.training import mlflow_store
from helpers import evaluate, metrics, train

TRACKED = {"log.mlflow": "true"}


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


def _die_while_mlflow_makes_its_tables():
    from sqlalchemy import Engine, event

    @event.listens_for(Engine, "after_cursor_execute")
    def die(_connection, _cursor, statement, *_):
        if "ADD COLUMN" in statement:
            os.kill(os.getpid(), signal.SIGKILL)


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


def test_a_broken_tracker_only_warns_and_a_later_one_catches_up(broken_server, data, tmp_path):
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


def test_evaluations_reach_mlflow_once_even_while_the_run_holds_the_store(data, tmp_path):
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


def wait_less():
    mlflow_store._WAIT_SECONDS = 0
