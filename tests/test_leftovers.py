"""A command that fails leaves no `.partial` file or folder."""

import os
import signal
import time
from pathlib import Path

import pytest

from did_megatron.checkpoints import saver
from did_megatron.errors import InputError
from did_megatron.launchers import preparing
from did_megatron.launchers.cli import main
from did_megatron.training import loop
from did_megatron.training.trackers import mlflow_store
from helpers import forked, overrides, saved_steps, slow, write_jsonl
from test_job_scripts import slurm  # noqa: F401


def partials(folder):
    return [path.name for path in folder.rglob("*.partial*")]


def _fail_during_a_save(folder, data, how):
    take_step, write_shards = loop.take_step, saver.write_shards

    def slow_write(path, shards):
        if how == "in the save":
            raise MemoryError
        if how == "another rank dies" and os.environ["RANK"] == "1":
            time.sleep(600)
        time.sleep(0.1)
        return write_shards(path, shards)

    def failing_step(run, plan):
        if plan.step == 3 and how == "in a step":
            raise KeyError("planted")
        if plan.step == 3 and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)
        return take_step(run, plan)

    loop.take_step, saver.write_shards = failing_step, slow_write
    return main(["train", "tiny", *overrides({"run.dir": folder, "data.train": data, "checkpoint.every": 2})])


@pytest.mark.parametrize(
    ("how", "ranks", "steps"),
    [("in a step", 1, [2]), slow("in the save", 1, []), slow("another rank dies", 2, [])],
)
def test_a_save_under_way_is_finished_or_removed(how, ranks, steps, data, tmp_path):
    result = forked(_fail_during_a_save, tmp_path, data, how, ranks=ranks)
    assert all(result.statuses), result.stderr
    assert (partials(tmp_path), saved_steps(tmp_path)) == ([], steps)


def test_the_launcher_tidies_up_after_ranks_that_were_killed(did, data, tmp_path, monkeypatch):
    def killed_in_a_save(*_):
        (tmp_path / "checkpoints/.step-00000002.0a.partial").mkdir(parents=True)
        return 137

    monkeypatch.setattr("did_megatron.launchers.local.run_local_ranks", killed_in_a_save)
    did("train", "tiny", f"run.dir={tmp_path}", f"data.train={data}", "parallel.processes=2", status=137)
    assert partials(tmp_path) == []


def test_a_store_that_mlflow_could_not_make(tmp_path, monkeypatch):
    def full_disk(uri):
        Path(uri.removeprefix("sqlite:///")).touch()
        raise OSError("database or disk is full")

    monkeypatch.setattr("mlflow.MlflowClient", full_disk)
    with pytest.raises(OSError, match="is full"):
        mlflow_store._create_store(tmp_path / "mlflow.db")
    assert partials(tmp_path) == []


def test_jobs_that_slurm_refuses(slurm, did, data, tmp_path):  # noqa: F811
    (slurm.programs / "sbatch").write_text("#!/bin/bash\necho no such partition >&2; exit 1")
    texts = write_jsonl(tmp_path / "texts.jsonl", ["Rye"])
    for command in (
        ("prepare", texts, "--out", "out"),
        ("submit", "tiny", f"data.train={data}"),
        ("study", "laptop", f"data.train={data}"),
    ):
        assert "Slurm refused" in did(*command, "--cluster", "cpu", status=2).err
        assert partials(tmp_path) == []
    assert not (tmp_path / "out.slurm").exists()


def test_a_task_of_did_prepare_with_bad_input(slurm, did, tmp_path):  # noqa: F811
    (tmp_path / "texts.jsonl").write_text('{"text": "Rye"}\n{"text": \n')
    did("prepare", "texts.jsonl", "--out", "out", "--cluster", "cpu")
    for _ in range(2):  # the second starts after the first has tidied up
        with pytest.raises(InputError, match="line 2"):
            preparing._run_task(tmp_path / "out.slurm", 0, 1, 1)
        assert partials(tmp_path) == []
