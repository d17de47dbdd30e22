"""`did study ladder`: its branches against runs from scratch, its resumes and its report."""

import json
import shutil
import subprocess
from functools import partial

import pytest

from did_megatron.launchers.cli import main
from did_megatron.scaling_laws.ladder import Ladder, LadderPlan, Planned
from did_megatron.scaling_laws.report import print_report, write_report
from helpers import contents, forked, metrics, wait_until
from test_scaling_law import points, truth

STUDY = """\
extends: ladder
study: {sizes: [16x1], budgets: 2, check: 32x1, check_factor: 4}
data.seq_len: 16
train: {steps: 8, batch_size: 4}
optimizer.warmup_steps: 2
eval.sequences: 8
log: {every: 1, mlflow: false}
runs:
  did:
"""


@pytest.fixture
def command(data, tmp_path):
    (tmp_path / "mine.yaml").write_text(STUDY)
    keys = [f"data.train={data}", f"data.valid={data}", f"run.dir={tmp_path / 'ladder'}"]
    return ["study", str(tmp_path / "mine.yaml"), *keys]


def results(folder):
    return [[line.get(key) for key in ("step", "loss", "lr", "valid_bound")] for line in metrics(folder)]


def _in_this_process(command):
    """A study starts a new Python for each size, which would take most of this test's time."""
    from did_megatron.launchers.studies import pool, rung

    def run_stages(work, *_):
        return rung.main(pool.Path(work.stages[0][1][1]), trust=False)

    pool._run_stages = run_stages
    return main(command)


def test_a_branch_is_the_run_of_its_length_and_a_ladder_resumes(command, tmp_path, did):
    folder = tmp_path / "ladder"
    result = forked(_in_this_process, [*command, f"checkpoint.mirror={tmp_path / 'far'}"])
    assert result.statuses == [0], result.stderr
    assert "did: no fit, since five coefficients need at least 8 runs, and there are 2" in result.stdout
    assert "the run takes" in result.stderr
    arm = Ladder.read(folder).arms["did"]
    assert [(point.run, point.tokens) for point in arm.points] == [
        ("did-16x1-seed0-steps4", 256),
        ("did-16x1-seed0", 512),
    ]
    assert arm.checks[0].parameters == 12 * 32**2
    assert arm.checks[0].flops == pytest.approx(4 * arm.points[1].flops, rel=0.15)

    branch = folder / "did-16x1-seed0-steps4"
    words = [str(branch / "resolved-recipe.yaml"), "run.branch_from=null", "checkpoint.mirror=null"]
    assert forked(main, ["train", *words, f"run.dir={tmp_path / 'scratch'}"]).statuses == [0]
    expected = results(branch)
    assert expected == results(tmp_path / "scratch")
    assert [lr for _, _, lr, _ in expected] == [0.006, 0.012, 0.012, 0]

    # A kill before the last validation leaves it to do, and a purge leaves the mirror.
    lines = metrics(folder / "did-16x1-seed0")
    lines[-1] = {key: value for key, value in lines[-1].items() if not key.startswith("valid_")}
    (folder / "did-16x1-seed0/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    shutil.rmtree(branch)
    check = contents(folder / "did-check-32x1-seed0")
    result = forked(_in_this_process, [*command, f"checkpoint.mirror={tmp_path / 'far'}"])
    assert result.statuses == [0], result.stderr
    assert Ladder.read(folder).arms["did"].points == arm.points
    assert contents(folder / "did-check-32x1-seed0") == check
    assert "was trained with other settings: optimizer.lr" in did(*command, "optimizer.lr=1", status=2).err


@pytest.mark.slow
def test_on_two_ranks(command, tmp_path):
    for name, keys in (("one", []), ("two", ["parallel.processes=2"])):
        result = forked(main, [*command, "study.check=null", f"run.dir={tmp_path / name}", *keys])
        assert result.statuses == [0], result.stderr
    one, two = ([point.bound for point in Ladder.read(tmp_path / name).arms["did"].points] for name in ("one", "two"))
    assert one == pytest.approx(two, rel=1e-3)


def _has_ended(folder):
    return not subprocess.check_output(["squeue", "--noheader", f"--name=did-{folder.name}"])


@pytest.mark.slurm
def test_as_a_slurm_array(command, tmp_path, did):
    did(*command, "--cluster", "cpu", "cluster.nodes=1", "cluster.cpus=1")
    wait_until(partial(_has_ended, tmp_path / "ladder"), 400, 1)
    arm = Ladder.read(tmp_path / "ladder").arms["did"]
    assert (len(arm.points), len(arm.checks)) == (2, 1)
    assert "no fit" in did(*command, "--cluster", "cpu", "cluster.nodes=1", "cluster.cpus=1").out


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("data.valid=null", "set data.valid"),
        ("optimizer.schedule=cosine", "set optimizer.schedule=wsd"),
        ("study.sizes=24x2", "study.sizes has 24x2: a width must be a multiple of 16"),
        ("study.sizes=big", "study.sizes"),
        ("parallel.pp=3 parallel.processes=3", "study.sizes has 16x1: parallel.pp=3"),
        ("study.budgets=4", "too few for its warm-up of 2"),
        ("study.samples=4", "study.samples is not for a ladder"),
        ("study.sizes=null", "study.budgets needs study.sizes"),
    ],
)
def test_refusals(keys, message, command, did, tmp_path):
    assert message in did(*command, *keys.split(), status=2).err
    assert not (tmp_path / "ladder").exists()


def test_the_report_leaves_the_check_out_of_the_fit(finished_run, tmp_path, capsys):
    runs = []
    for number, point in enumerate([*points(), *points([(3e9, 1e11)], lambda n, d: 1.25 * truth(n, d))]):
        (folder := tmp_path / f"run{number}").mkdir()
        shutil.copy(finished_run / "resolved-recipe.yaml", folder)
        line = {"step": 5, "clean_tokens": point.tokens, "valid_bound": point.bound}
        (folder / "metrics.jsonl").write_text(json.dumps(line))
        size = {"parameters": point.parameters, "flops": point.flops, "is_check": number == 25}
        runs.append(Planned(arm="<b>", name=folder.name, steps=5, **size))
    runs.append(runs[0].model_copy(update={"name": "missing"}))
    print_report(write_report(tmp_path, LadderPlan(runs=runs, budgets=(1e21,))), tmp_path)
    output = capsys.readouterr()
    for phrase in ("0.34 (0.34 to 0.34)", f"{truth(3e9, 1e11):.3f} (", "-20.0%", "1e+21"):
        assert phrase in output.out
    assert "no finite validation from missing" in output.err
    page = (tmp_path / "ladder.html").read_text()
    assert (page.count("<svg"), "<b>" in page, "-20.0%" in page) == (1, False, True)
