"""Jobs on a real Slurm of two nodes: `make test-slurm`."""

import json
import os
import shlex
import shutil
import subprocess

import psutil
import pytest
import yaml

from did_megatron.launchers.slurm.jobs import Job, queued_jobs
from helpers import (
    assert_identical_runs,
    contents,
    curve,
    evaluate,
    metrics,
    overrides,
    saved_steps,
    train,
    wait_until,
    write_corpus,
)

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif("DID_TEST_SLURM" not in os.environ, reason="submits only to the Slurm of tests/with-slurm"),
]
AWKWARD = "a b'c\"d $(touch pwned) `touch pwned`;#*é"
# Each logged step waits for the disk, so this holds a run back until the test deletes the file.
BRAKE = """
import os, time
flush = os.fsync
os.fsync = lambda descriptor: (time.sleep(0.5 * os.path.exists(os.environ["BRAKE"])), flush(descriptor))[1]
"""
FIRST_EVALUATION_FAILS = """
import os, sys
if "eval" in sys.orig_argv and "step-00000003" in str(sys.orig_argv) and "SLURM_RESTART_COUNT" not in os.environ:
    os._exit(1)
"""
# Longer than the KillWait of tests/with-slurm.
SLOW_SAVE = """
import pathlib, time
rename = pathlib.Path.rename
pathlib.Path.rename = lambda path, new: (time.sleep(20 * ("step-" in path.name)), rename(path, new))[1]
"""


@pytest.fixture
def braked(tmp_path, monkeypatch):
    """Overrides for a job that goes slowly for as long as the file `brake` exists."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(BRAKE)
    return [f"cluster.env.PYTHONPATH={tmp_path}", f"cluster.env.BRAKE={tmp_path / 'brake'}"]


@pytest.fixture
def submit(did, data, braked):
    def run(folder, settings, *flags, recipe="tiny", status=0):
        keys = overrides({"run.dir": folder, "data.train": data, "cluster.cpus": 1} | settings)
        return did("submit", recipe, *keys, *braked, "--cluster", "cpu", *flags, status=status)

    return run


def wait_for_the_end(folder):
    wait_until(lambda: not queued_jobs([folder]), 400, 0.5)
    log = Job.of(folder).log
    return log.read_text() if log.exists() else ""  # a job may be cancelled before it starts


def wait_for_log(folder, text):
    log = Job.of(folder).log
    wait_until(lambda: log.exists() and text in log.read_text(), 300, 0.2)


def test_a_job_that_is_requeued_and_hits_its_time_limit_ends_as_an_unbroken_run(submit, did, data, tmp_path):
    settings = {"train.steps": 160, "model.dropout": 0.1, "log.mlflow": True}
    folder = tmp_path / AWKWARD
    recipe = tmp_path / "mine.yaml"
    (tmp_path / "brake").touch()
    recipe.write_text("extends: tiny\n")
    limits = {"cluster.nodes": 2, "cluster.time": 10, "cluster.save_seconds": 15}
    submit(folder, settings | limits, recipe=recipe)
    recipe.write_text("extends: tiny\noptimizer:\n  lr: 1\n")

    def scontrol(command, *changes):
        job = Job.of(folder).id
        subprocess.run(["scontrol", command, f"JobId={job}" if changes else job, *changes], check=True)

    wait_for_log(folder, "step 3/160")
    scontrol("requeue")
    wait_for_log(folder, "stopped by SIGTERM at step")
    wait_for_log(folder, "resuming from step")
    scontrol("update", "TimeLimit=1")  # only now, as a slow machine could use up a minute in starting
    wait_for_log(folder, "stopped by SIGUSR2 at step")
    wait_for_log(folder, "status 140")
    scontrol("update", "TimeLimit=10")
    (tmp_path / "brake").unlink()
    log = did("logs", "--follow", folder).out

    assert log.count("resuming from step") == 2
    assert "ranks: 2 x CPU" in log
    assert "has finished" in did("status", folder).out
    train(tmp_path / "unbroken", data, settings | {"log.mlflow": False}, ranks=2)
    assert_identical_runs(folder, tmp_path / "unbroken")
    assert not list(tmp_path.rglob("pwned"))


def test_a_dead_rank_is_requeued_and_a_cancelled_job_is_not(submit, did, tmp_path):
    folder = tmp_path / "run"
    settings = {"train.steps": 5000, "checkpoint.every": 2, "cluster.nodes": 2}
    (tmp_path / "brake").touch()
    submit(folder, settings)
    assert "is still" in submit(folder, settings, status=2).err

    def ranks():
        recipe = str(folder / "slurm/recipe.yaml")
        return [process for process in psutil.process_iter(["cmdline"]) if recipe in (process.info["cmdline"] or [])]

    wait_for_log(folder, "step 2: saved")
    assert "RUNNING" in did("status", folder).out
    ranks()[-1].kill()
    wait_for_log(folder, "resuming from step")
    (tmp_path / "brake").unlink()
    wait_until(lambda: ": saved" in Job.of(folder).log.read_text().partition("resuming from step")[2])
    assert "cancelled job" in did("cancel", folder).out
    assert wait_for_the_end(folder).count("requeueing") == 1
    assert saved_steps(folder)[-1] == metrics(folder)[-1]["step"]
    assert "has ended before the run did" in did("status", folder).out
    assert not ranks()


def test_a_cancelled_run_has_longer_to_save_than_slurm_would_give_it(submit, did, tmp_path, monkeypatch):
    """Under a shell whose variables would refuse the job, break its srun and hide it."""
    shell = {"SBATCH_PARTITION": "other", "SBATCH_EXPORT": "NONE", "SQUEUE_STATES": "CD", "SCANCEL_STATE": "PENDING"}
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    folder = tmp_path / "run"
    keys = {"train.steps": 10**6, "checkpoint.every": 10**6, "cluster.partition": "did-test"}
    (tmp_path / "sitecustomize.py").write_text(SLOW_SAVE)
    submit(folder, keys | {"cluster.sbatch.export": "NONE"})
    wait_for_log(folder, "step 2/")
    assert "is still RUNNING" in submit(folder, keys, status=2).err
    assert "cancelled job" in did("cancel", folder).out
    assert "requeueing" not in wait_for_the_end(folder)
    assert saved_steps(folder) == [metrics(folder)[-1]["step"]]


def test_an_input_error_is_not_requeued(submit, tmp_path):
    submit(tmp_path / "run", {"kernels.attention": "flash-attn", "cluster.nodes": 2})
    log = wait_for_the_end(tmp_path / "run")
    assert (log.count("would fail in the same way"), log.count("requeueing")) == (1, 0)


def test_a_job_that_always_crashes_is_given_up(submit, did, tmp_path):
    submit(tmp_path / "run", {"cluster.python": "false", "cluster.retries": 1})
    log = wait_for_the_end(tmp_path / "run")
    assert log.count("requeueing") == log.count("nothing new was saved after 1 requeues") == 1
    assert "2 attempts ended early" in did("status", tmp_path / "run").out


@pytest.mark.slow
def test_a_sweep_is_one_array(submit, did, finished_run, tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    folder = tmp_path / "a sweep"
    submit(folder, {}, "--sweep", "run.seed=0,1")
    runs = [folder / f"run.seed={seed}" for seed in (0, 1)]
    assert len({Job.of(run).id.partition("_")[0] for run in runs}) == 1
    for seed, run in enumerate(runs):
        assert f"trained 6 steps in {run}" in wait_for_the_end(run)
        assert "CPU (threads: 1)" in (run / "train.log").read_text()
        assert yaml.safe_load((run / "resolved-recipe.yaml").read_text())["run"]["seed"] == seed
    assert curve(runs[0]) == pytest.approx(curve(finished_run), rel=1e-5)
    assert did("status", folder).out.count("has finished") == 2
    assert submit(folder, {}, "--sweep", "run.seed=0,1").err.count("already complete") == 2


def test_a_job_that_slurm_refuses(submit, tmp_path):
    assert submit(tmp_path / "run", {"cluster.partition": "other"}, status=2).err.count("invalid partition") == 1


def test_a_prepare_array_that_is_killed_and_cancelled_gives_the_bytes_of_a_local_one(did, braked, tmp_path):
    write_corpus(tmp_path / "corpus", files=1, documents=240)  # one file, in five parts
    command = ["prepare", "corpus", "--shard-tokens", 128, "--valid-fraction", 0.2]
    out = tmp_path / AWKWARD
    did(*command, "--out", "local")
    array = [*command, "--out", out, "--cluster", "cpu", "cluster.nodes=3", "cluster.cpus=1", *braked]
    jobs = tmp_path / f"{AWKWARD}.slurm"
    work = tmp_path / f".{AWKWARD}.partial"
    (tmp_path / "brake").touch()
    did(*array)
    for again in (array, [*command, "--out", out]):
        assert "is still" in did(*again, status=2).err

    wait_until(lambda: (work / "data/shard-00001-00001.tar").exists(), 400)
    tasks = psutil.process_iter(["cmdline"])
    next(task for task in tasks if (task.info["cmdline"] or [])[-4:-2] == [str(jobs), "1"]).kill()
    wait_for_log(jobs / "task-1", "shards; requeueing")
    assert "saved 0 shards" not in Job.of(jobs / "task-1").log.read_text()
    assert did("cancel", jobs).out.count("cancelled job") >= 1  # another task may have finished
    for task in jobs.glob("task-*"):
        wait_for_the_end(task)
    assert not out.exists()

    first = (work / "data/shard-00001-00000.tar").stat().st_mtime_ns
    (tmp_path / "brake").unlink()
    did(*array, "cluster.nodes=2")
    assert "".join(wait_for_the_end(jobs / f"task-{index}") for index in (0, 1)).count(f"{out}: documents") == 1
    assert contents(out) == contents(tmp_path / "local")
    assert (out / "shard-00001-00000.tar").stat().st_mtime_ns == first
    assert not work.exists()
    assert not list(tmp_path.rglob("pwned"))


@pytest.mark.slow
def test_the_doctor_is_submitted(did, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    did("doctor", "--distributed", "--cluster", "cpu", "cluster.nodes=2", "cluster.cpus=1")
    report = did("logs", "--follow", "runs/doctor").out
    for phrase in (
        "2 x CPU",
        "all-reduce over gloo",
        "keeps out the others",
        "dp 1 x tp 2 x pp 1",
        "ZeRO-3",
        "all checks passed",
    ):
        assert phrase in report


def test_each_kept_checkpoint_is_evaluated_once(submit, data, tmp_path):
    folder = tmp_path / AWKWARD
    shards = shutil.copytree(data, tmp_path / f"data {AWKWARD}")
    settings = {"train.steps": 5, "checkpoint.every": 1, "checkpoint.keep": 2, "checkpoint.keep_every": 3}
    (tmp_path / "sitecustomize.py").write_text(FIRST_EVALUATION_FAILS)
    submit(folder, settings, f"--eval=--draws 2 --data {shlex.quote(shards.name)}")
    assert wait_for_the_end(folder).count("queued its evaluation") == 2
    again = subprocess.run(["bash", folder / "slurm/queue-evaluations.sh"], capture_output=True, check=True)
    assert again.stdout == b""
    wait_until(lambda: len(list(folder.glob("evaluations/*/*.json"))) == 2, 400, 0.5)
    third, last = (json.loads(path.read_text()) for path in sorted(folder.glob("evaluations/*/*.json")))
    assert (third["step"], last["step"]) == (3, 5)
    assert sum(path.read_text().count("status 1; requeueing") for path in folder.glob("slurm/eval-*.log")) == 1
    expected = evaluate(folder, "--data", data, "--draws", 2).report
    assert last["nats_per_token"] == pytest.approx(expected["nats_per_token"], rel=1e-5)
    assert not (tmp_path / "pwned").exists()


@pytest.mark.slow
def test_a_study_runs_as_an_array_and_draws_its_page(did, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text("runs:\n  did:\n  ilm: {objective.name: ilm}\n")
    folder = tmp_path / AWKWARD
    keys = {"study.samples": 2, "study.judge": "none", "cluster.cpus": 1, "data.valid": data}
    command = ["study", "mine.yaml", *overrides({"run.dir": folder, "data.train": data} | keys), "--cluster", "cpu"]
    page = folder / "comparison.html"
    for steps in ("3", "3,4"):  # the second time, only an evaluation is missing
        assert did(*command, f"study.sample_steps={steps}").out.count("submitted job") == 2
        wait_until(lambda n=steps[-1]: page.exists() and page.read_text().count(f" {n} steps</p>") == 2, 400, 0.5)
        for run in folder.glob("*-seed0"):
            wait_for_the_end(run)
    assert "real text" in did(*command, "study.sample_steps=3,4").out
    assert not list(tmp_path.rglob("pwned"))
