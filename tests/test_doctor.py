"""`did doctor` must pass a sound machine, and fail a broken one."""

import sys

from did_megatron.parallel.layers import TensorParallel
from helpers import forked
from launchers.cli import main


def test_doctor_says_how_to_get_what_is_missing(did, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    report = did("doctor").out
    for phrase in ("GPU", "Apex", "Slurm", "install the CUDA toolkit", "pip install flash-attn", "N-ratio cpp"):
        assert phrase in report
    assert "correct on a worked example" in report


def _examine_with_partial_gradients():
    TensorParallel.agree_on_gradient = lambda _, gradient: gradient
    return main(["doctor", "--distributed", "run.device=cpu"])


def test_the_distributed_check_fails_just_the_layout_that_is_wrong():
    result = forked(_examine_with_partial_gradients, ranks=2)
    assert result.statuses == [1, 1], result.stderr
    *findings, verdict = result.stdout.splitlines()
    assert verdict.endswith("FAILED")
    assert len(findings) >= 13
    for finding in findings:
        assert finding.startswith("FAILED" if "sequence parallel" in finding else "ok"), finding
