"""What `did submit` checks and writes, with no Slurm. test_slurm.py has the real jobs."""

import json
import shutil
import subprocess

import pytest

from did_megatron.launchers.slurm.cluster import take_cluster
from did_megatron.recipes.yaml_files import shipped_names
from did_megatron.training.run_folder import sole_writer
from helpers import as_version_1, metrics, overrides


@pytest.fixture
def dry_run(did, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = did("submit", "tiny", f"data.train={data}", *arguments, "--dry-run", status=status)
        return result.err if status else result.out

    return run


def test_a_profile_becomes_the_script_and_nothing_is_written(dry_run, tmp_path):
    (tmp_path / "ours.yaml").write_text(
        "partition: gpu\naccount: 0123\nqos: long\nnodes: 4\ngpus: 4\ntime: 1-12:00:00\n"
        "setup:\n  - module load cuda\nenv:\n  NCCL_DEBUG: WARN\nsbatch:\n  constraint: a|b\n  exclusive: true\n"
    )
    lines = dry_run("--cluster", "ours.yaml", "cluster.nodes=2").splitlines()
    options = {line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH")}
    assert options >= {"partition=gpu", "account=0123", "qos=long", "nodes=2", "gres=gpu:4", "time=2160", "requeue"}
    assert options >= {"constraint='a|b'", "exclusive", "cpus-per-task=32", "signal=USR2@300"}
    assert lines.index("module load cuda") < lines.index("export NCCL_DEBUG=WARN")
    assert [path.name for path in tmp_path.iterdir()] == ["ours.yaml"]


@pytest.mark.parametrize("name", shipped_names("clusters"))
def test_each_shipped_profile_gives_a_valid_script(name, dry_run):
    subprocess.run(["bash", "-n"], input=dry_run("--cluster", name, "--sweep", "run.seed=1,2"), text=True, check=True)


def test_values_stay_text_when_the_script_runs(dry_run, tmp_path):
    value = "a b'c\"d $(touch pwned) `touch pwned`; *"
    script = dry_run(f"run.dir={value}", f"cluster.env.NOTE={value}\n{value}")
    result = subprocess.run(
        ["bash"], input='srun() { printf "%s\\n" "$NOTE" "$@"; }\n' + script, text=True, capture_output=True, check=True
    )
    assert result.stdout.splitlines()[:2] == [value, value]
    assert result.stdout.splitlines()[-1] == str(tmp_path / value / "slurm")
    assert not list(tmp_path.iterdir())


def test_a_sweep_has_a_folder_for_each_combination(dry_run, tmp_path):
    script = dry_run("--sweep", "optimizer.lr=1e-3, 3e-3", "--sweep", "data.mode=fixed,variable")
    assert "#SBATCH --array=0-3" in script
    assert f"{tmp_path}/runs/tiny/optimizer.lr=3e-3,data.mode=fixed\n" in script


@pytest.mark.parametrize(("text", "minutes"), [("90", 90), ("24:00:00", 1440), ("2-00:30:01", 2911)])
def test_times(text, minutes):
    assert take_cluster("one-node", [f"cluster.time={text}"])[0].minutes == minutes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cluster.node=2"], "the nearest is cluster.nodes"),
        (["cluster.nodes=0"], "cluster.nodes=0"),
        (["cluster.time=24:00"], "write minutes, HH:MM:SS"),
        (["cluster.time=5"], "cluster.save_seconds=300 leaves no time"),
        (["cluster.partition=a\nrm x"], "cannot hold a backslash or a line break"),
        (["cluster.env.A B=1"], "not the name of a variable"),
        (["cluster.sbatch.output=x"], "is set by `did submit`"),
        (["--cluster", "nowhere"], "no cluster profile 'nowhere'"),
        (["cluster.gpus=3", "parallel.tp=2"], "cluster.nodes x cluster.gpus is 3"),
        (["parallel.processes=2"], "but cluster.gpus=8"),
        (["data.train=nowhere"], "nowhere does not exist"),
        (["run.init_from=nowhere"], "run.init_from"),
        (["run.dir=100%j"], "avoid %"),
        (["--sweep", "model.heads=2,3"], "does not split into 3"),
        (["--sweep", "run.dir=a,b"], "cannot be swept"),
        (["--sweep", "run.seed=1,1"], "would share the folder"),
        ([f"--sweep={key}={','.join('123456789' * 5)}" for key in ("run.seed", "log.every")], "the limit is 1,000"),
    ],
)
def test_refusals(arguments, message, dry_run):
    assert message in dry_run(*arguments, status=2)


def test_a_resume_is_checked_before_it_queues(dry_run, finished_run):
    same = [*overrides({"run.dir": finished_run}), "--cluster", "cpu"]
    assert dry_run(*same) == ""  # it is complete
    assert "srun" in dry_run(*same, "train.steps=7")
    assert "model.width was 32" in dry_run(*same, "model.width=16", status=2)


@pytest.mark.parametrize("released", [False, True])
def test_status_gives_the_state_and_the_time_left(released, did, run_copy):
    if released:
        as_version_1(run_copy)
    shutil.rmtree(run_copy / "checkpoints/step-00000006")
    (run_copy / "metrics.jsonl").write_text(json.dumps(metrics(run_copy)[4] | {"steps_per_second": 1 / 50_000}))
    for text in ("state       stopped", "5 of 6 (83%)", "1 day, 3:46:40 left"):  # step 5 will be run again
        assert text in did("status", run_copy).out
    with sole_writer(run_copy):
        for text in ("state       training", " 13:53:20 left"):
            assert text in did("status", run_copy).out


def test_a_run_that_was_not_submitted_can_be_watched(did, finished_run, tmp_path):
    status = did("status", finished_run).out
    assert "none was submitted" in status
    assert "checkpoint  step 6" in status
    assert "state       finished" in status
    assert "6 of 6 (100%)" in status
    assert did("logs", finished_run).out == (finished_run / "train.log").read_text()
    assert "no job in the queue" in did("cancel", finished_run).out
    assert "is not the folder of a run" in did("status", tmp_path, status=2).err
