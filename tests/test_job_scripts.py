"""A job's script and the commands around it, against stand-ins for Slurm's programs that fail when told to."""

import json
import os
import shlex
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from did_megatron.console import IN_JOB, status_for
from did_megatron.errors import DamagedError, InputError, OutageError
from did_megatron.launchers.slurm.jobs import queued_jobs
from helpers import overrides, train

STAND_INS = {
    "sbatch": 'env | grep ^SBATCH_ >> "$BIN/sbatch.variables"; echo Submitted batch job 7',
    "srun": 'exit "${STATUS:-0}"',
    "squeue": 'cat "$BIN/queue" 2>/dev/null; true',
    "scancel": ': > "$BIN/queue"',
    "scontrol": '[ "$(wc -l < "$BIN/scontrol.calls")" -gt "${FAILURES:-0}" ]',
    "sleep": "",
}


@pytest.fixture
def slurm(did, data, tmp_path, monkeypatch):
    (programs := tmp_path / "bin").mkdir()
    for name, body in STAND_INS.items():
        (programs / name).write_text(f'#!/bin/bash\necho "$*" >> "$BIN/{name}.calls"\n{body}\n')
        (programs / name).chmod(0o755)
    monkeypatch.setenv("BIN", str(programs))
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)

    def submit(*words, status=0):
        keys = overrides({"run.dir": "run", "data.train": data})
        return did("submit", "tiny", *keys, "--cluster", "cpu", *words, status=status)

    def calls(name):
        path = programs / f"{name}.calls"
        lines = path.read_text().splitlines() if path.exists() else []
        path.unlink(missing_ok=True)
        return lines

    def run(script, **variables):
        environment = os.environ | {"SLURM_JOB_ID": "7"} | {name: str(value) for name, value in variables.items()}
        return subprocess.run(["bash"], input=script, text=True, capture_output=True, env=environment).stdout

    return SimpleNamespace(submit=submit, calls=calls, run=run, programs=programs)


@pytest.mark.parametrize(("status", "failures", "tries"), [(0, 0, 0), (2, 0, 0), (75, 0, 1), (1, 3, 4), (140, 99, 10)])
def test_what_is_requeued_and_how_hard_it_tries(status, failures, tries, slurm):
    slurm.submit()
    log = slurm.run(slurm.submit("--dry-run").out, STATUS=status, FAILURES=failures)
    assert slurm.calls("scontrol") == ["requeue 7"] * tries
    assert ("did not requeue" in log, "would fail in the same way" in log) == (failures == 99, status == 2)


def test_an_array_requeues_only_the_task_that_failed(slurm, tmp_path):
    slurm.submit("--sweep", "run.seed=1,2")
    script = slurm.submit("--sweep", "run.seed=1,2", "--dry-run").out
    slurm.run(script, STATUS=1, SLURM_JOB_ID=9, SLURM_ARRAY_JOB_ID=7, SLURM_ARRAY_TASK_ID=1)
    assert slurm.calls("scontrol") == ["requeue 7_1"]
    assert [path.parts[-3] for path in tmp_path.rglob("attempts.log")] == ["run.seed=2"]


def test_an_outage_has_a_different_status_only_in_a_job(monkeypatch):
    errors = [InputError(), DamagedError(), OutageError(), OSError()]
    assert list(map(status_for, errors)) == [2, 2, 2, 2]
    monkeypatch.setenv(IN_JOB, "1")
    assert list(map(status_for, errors)) == [2, 2, 75, 75]


def test_every_rank_of_a_job_exits_with_the_outage_of_one(data, tmp_path):
    (tmp_path / "metrics.jsonl").mkdir()
    train(tmp_path, data, ranks=2, status=75, environment={IN_JOB: "1"})


def test_the_dry_run_shows_all_that_will_run(slurm, data, tmp_path):
    words = ["optimizer.lr=0.125", f"--eval=--data {data}"]
    shown = slurm.submit(*words, "--dry-run").out
    assert not (tmp_path / "run").exists()
    assert f"-m did_megatron.train {tmp_path}/run/slurm/recipe.yaml" in shown
    assert "# optimizer.lr=0.125\n" in shown
    slurm.submit(*words)
    scripts = [path.read_text() for path in (tmp_path / "run/slurm").glob("[!.]*.sh")]
    assert len(scripts) == 3
    for script in scripts:
        assert script in shown or "\n".join(f"# {line}".rstrip() for line in script.splitlines()) in shown
    for script in scripts:
        assert [shlex.split(line).count("--output") for line in script.splitlines() if line.startswith("srun")] in (
            [],
            [1],
        )


def test_a_failed_evaluation_is_tried_again_a_few_times(slurm, data, tmp_path):
    slurm.submit(f"--eval=--data {data}", "cluster.retries=2")
    for status, restarts, requeues in [(0, 0, 0), (1, 0, 1), (2, 1, 1), (1, 2, 0)]:
        slurm.run((tmp_path / "run/slurm/evaluate.sh").read_text(), STATUS=status, SLURM_RESTART_COUNT=restarts)
        assert len(slurm.calls("scontrol")) == requeues


@pytest.mark.parametrize(
    ("options", "message"),
    [("--samples 2 --judge nowhere", "the judge nowhere did not open"), ("--tasks paper-gsm8k", "did not load")],
)
def test_an_evaluation_that_cannot_be_fetched_is_not_queued(options, message, slurm, tmp_path, monkeypatch):
    assert message in slurm.submit(f"--eval={options}", status=2).err
    assert slurm.calls("sbatch") == []


def test_the_judges_weights_are_fetched_too_except_in_a_dry_run(slurm, tmp_path):
    (tmp_path / "judge").mkdir()
    (tmp_path / "judge/config.json").write_text('{"model_type": "gpt2"}')
    slurm.submit("--eval=--samples 2 --judge judge", "--dry-run")
    assert "the judge judge did not open" in slurm.submit("--eval=--samples 2 --judge judge", status=2).err


def test_the_profile_beats_the_shell_and_the_script_says_all(slurm, monkeypatch):
    shell = {"PARTITION": "debug", "ACCOUNT": "lab", "TIMELIMIT": "1", "EXPORT": "NONE", "MEM_PER_CPU": "1G"}
    for name, value in shell.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)
    keys = ["cluster.partition=gpu", "cluster.sbatch.mem=0"]
    result = slurm.submit(*keys, "--dry-run")
    options = {line.removeprefix("#SBATCH --") for line in result.out.splitlines() if line.startswith("#SBATCH")}
    assert options >= {"partition=gpu", "account=lab", "time=60", "mem=0"}
    assert "mem-per-cpu=1G" not in options
    assert "SBATCH_EXPORT, SBATCH_MEM_PER_CPU, SBATCH_PARTITION, SBATCH_TIMELIMIT will be ignored" in result.err
    slurm.submit(*keys)
    assert (slurm.programs / "sbatch.variables").read_text() == ""


def test_a_sweep_asks_slurm_once(slurm, did):
    sweep = ["--sweep", "run.seed=1,2,3"]
    slurm.submit(*sweep)
    slurm.submit(*sweep)
    assert len(slurm.calls("squeue")) == 1
    (slurm.programs / "queue").write_text("7_0|PENDING|0:00|(Priority)\n7_2|PENDING|0:00|(Priority)\n")
    assert did("status", "run").out.count("waiting") == did("cancel", "run").out.count("cancelled job") == 2
    assert len(slurm.calls("squeue")) == 2
    assert [sorted(call.split()) for call in slurm.calls("scancel")] == [["7_0", "7_2"]]


@pytest.mark.parametrize("released", [False, True])
def test_a_copy_has_no_job_and_a_moved_folder_keeps_its_one(released, slurm, did, tmp_path):
    slurm.submit()
    if released:
        record = json.loads((path := tmp_path / "run/slurm/job.json").read_text())
        path.write_text(json.dumps({key: record[key] for key in ("id", "name", "log", "steps")}))
    for name in ("train.log", "slurm/7.log"):
        (tmp_path / "run" / name).write_text(name)
    (slurm.programs / "queue").write_text("7|PENDING|0:00|(Priority)\n")
    shutil.copytree("run", "copy")
    assert "no job in the queue" in did("cancel", "copy").out
    assert (
        f"runs=(\n  {tmp_path}/copy\n)" in did("submit", "copy/slurm/recipe.yaml", "--cluster", "cpu", "--dry-run").out
    )
    sweep = did("submit", "copy/slurm/recipe.yaml", "--cluster", "cpu", "--sweep", "run.seed=1,2", "--dry-run").out
    assert f"{tmp_path}/copy/run.seed=1\n" in sweep
    assert f"{tmp_path}/run/" not in sweep
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert queued_jobs([moved])[moved][1].state == "PENDING"
    assert did("logs", moved).out == "slurm/7.log"


def test_submit_says_what_the_resume_will_change(slurm, finished_run):
    log = slurm.submit(f"run.dir={finished_run}", "train.steps=9", "optimizer.lr=1", "--dry-run").err
    assert "train.steps was 6 and is now 9" in log
    assert "the learning rate jumps from 2.00e-03 to 1.00e+00" in log
