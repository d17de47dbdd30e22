"""`did doctor` must pass a sound machine, and fail a broken one."""

import fcntl
import importlib.metadata
import json
import os
import subprocess
import sys

import pytest

from did_megatron.launchers.cli import main
from did_megatron.launchers.doctor import recipe
from did_megatron.launchers.doctor.distributed import _LAYOUTS, locks
from did_megatron.parallel.tensor_parallel import TensorParallel
from did_megatron.parallel.world import as_rank, joined_world
from did_megatron.versions import commit
from helpers import forked, slow


def test_doctor_says_how_to_get_what_is_missing(did, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    report = did("doctor").out
    for phrase in ("GPU", "Apex", "Slurm", "install the CUDA toolkit", "pip install flash-attn", "N-ratio cpp"):
        assert phrase in report
    assert "correct on a worked example" in report


def _examine_with_partial_gradients(tries_all):
    if not tries_all:
        recipe._SMALL_RUN += " model.layers=1 train.micro_batch_tokens=1000"
        _LAYOUTS[:] = [{"tp": 2}, {"tp": 2, "sequence": True}]
    TensorParallel.agree_on_gradient = lambda _, gradient, is_partial: gradient
    return main(["doctor", "--distributed", "run.device=cpu"])


@pytest.mark.parametrize(("tries_all", "count"), [(False, 9), slow(True, 16)])
def test_the_distributed_check_fails_just_the_layout_that_is_wrong(tries_all, count):
    result = forked(_examine_with_partial_gradients, tries_all, ranks=2)
    assert result.statuses == [1, 1], result.stderr
    *findings, verdict = result.stdout.splitlines()
    assert verdict.endswith("FAILED")
    assert len(findings) >= count
    for finding in findings:
        assert finding.startswith("FAILED" if "sequence parallel" in finding else "ok"), finding


def _try_locks(folder, is_local):
    if is_local:  # as on two nodes of a Lustre with localflock: each lock succeeds
        fcntl.flock = lambda *_: None

    def work(ranks):
        with joined_world(ranks, "cpu", 60) as world:
            (found,) = locks(recipe.doctor_recipe([f"run.dir={folder}/not/yet"], 2), world)
        os.write(1, f"{found['text']}\n".encode())
        return int(found["status"] != "ok")

    return as_rank(work)


@pytest.mark.parametrize(("is_local", "text"), [(False, "keeps out the others"), (True, "not localflock")])
def test_locks_that_exclude_nothing_are_found(is_local, text, tmp_path):
    result = forked(_try_locks, tmp_path, is_local, ranks=2)
    assert result.statuses == [int(is_local)] * 2
    assert result.stdout.count(text) == 2
    assert not list(tmp_path.iterdir())


def test_the_version_and_the_commit(did, capsys, tmp_path):
    with pytest.raises(SystemExit, match="0"):
        did("--version")
    assert capsys.readouterr().out.split()[:2] == ["did-megatron", importlib.metadata.version("did-megatron")]

    def git(*words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words]
        return subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout.strip()

    (installed := tmp_path / "site-packages").mkdir()
    (record := installed / "did_megatron-1.dist-info/direct_url.json").parent.mkdir()
    record.write_text("{}")
    for words in (["init"], ["add", "."], ["commit", "-m", "first"], ["tag", "-am", "one", "v1"]):
        git(*words)
    assert commit.__wrapped__(tmp_path) == git("rev-parse", "HEAD")
    assert commit.__wrapped__(installed) is None  # the repository around an environment is the user's
    record.write_text('{"vcs_info": {"commit_id": "abc"}}')
    assert commit.__wrapped__(installed) == "abc"
    assert commit.__wrapped__(tmp_path) == git("rev-parse", "HEAD") + "-dirty"


def test_a_run_records_it(finished_run):
    assert json.loads((finished_run / "facts.json").read_text())["commit"] == commit()
    assert (f"commit {commit()}" in (finished_run / "train.log").read_text()) == (commit() is not None)
