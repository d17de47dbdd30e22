"""`did doctor --full`: a failure hides nothing else, and a broken kernel is named. `make rehearse` runs all of it."""

import json
import re
import sys
import time
import tomllib

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

from did_megatron.diagnostics import kernels as diagnostics
from did_megatron.launchers.doctor.acceptance import kernels, parts, ranks, running, slow_paths
from did_megatron.launchers.doctor.acceptance.findings import Assignment
from did_megatron.launchers.doctor.acceptance.parts import Check
from did_megatron.ops import head, linear, sdpa
from did_megatron.ops import kernels as fast_kernels
from did_megatron.ops.gradient_sums import GradientSum, sum_of
from did_megatron.ops.segments import Segments
from did_megatron.parallel import buckets
from helpers import ROOT, forked, needs_gpu, slow
from simulated_gpu.device import GPU
from simulated_gpu.machine import Machine


@pytest.fixture
def doctor(did, monkeypatch, tmp_path):
    """On the named parts of toy_parts.py."""

    def run(checks, benchmarks, status):
        for stage, names in (("checks", checks), ("benchmarks", benchmarks)):
            monkeypatch.setattr(parts, stage, lambda _, names=names: [Check(n, f"toy_parts:{n}", 5) for n in names])
        printed = did("doctor", "--full", "--out", tmp_path / "out", "run.device=cpu", status=status).out
        return printed, json.loads((tmp_path / "out/report.json").read_text())

    return run


def test_each_way_to_fail_is_reported_and_the_rest_still_run(doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(running, "CPU_SECONDS_A_PART", 5)
    printed, report = doctor(["crash", "hang", "raise_an_error", "find_nothing"], ["skip", "read_the_report"], status=1)
    assert {part["name"]: (part["status"], part["findings"][-1]["text"]) for part in report["parts"]} == {
        "crash": ("FAILED", "its process was killed by signal 11"),
        "hang": ("FAILED", "not done within its 5 s"),
        "raise_an_error": ("FAILED", "RuntimeError: no kernel image"),
        "find_nothing": ("FAILED", "it found nothing"),
        "skip": ("skipped", "it needs a bigger GPU"),
        "read_the_report": ("ok", "unfinished: FAILED"),
    }
    assert not report["passed"]
    assert printed.splitlines()[-1].startswith("FAILED: crash; hang; raise_an_error; find_nothing, after")
    assert r"| ok | so far \| so \<good> |" in (tmp_path / "out/report.md").read_text()
    assert re.search(r"(?s)its last words.*toy_parts.py\", line \d+ in hang", (tmp_path / "out/parts.log").read_text())


def test_a_skipped_part_is_no_failure(doctor):
    assert doctor(["skip"], ["read_the_report"], status=0)[1]["verdict"] == "passed, with 1 of the parts skipped"


def test_a_part_that_time_does_not_reach_is_no_pass(doctor, monkeypatch):
    begin = running._Runner.__init__

    def with_little_time(runner, *arguments):
        begin(runner, *arguments)
        runner._deadline = time.monotonic()

    monkeypatch.setattr(running._Runner, "__init__", with_little_time)
    assert doctor(["skip"], ["hang"], status=1)[1]["verdict"] == "not run: skip; hang"


def _scaled(function, factor):
    return lambda *arguments, **options: function(*arguments, **options) * factor


def _break(kernel, patch):
    if kernel == "the C++ N-ratio":
        n_ratio = fast_kernels.n_ratio
        patch(fast_kernels, "n_ratio", lambda *arrays: (*n_ratio(*arrays)[:2], n_ratio(*arrays)[2].round()))
    elif kernel == "attention sdpa in float32":
        attend = sdpa.attend
        patch(
            sdpa,
            "attend",
            lambda groups, causal, query, key, value: attend(groups, causal, query, key.detach() + 0 * key, value),
        )
    elif kernel == "the layers' products":
        patch(linear, "sum_of", lambda weight: GradientSum(sum_of(weight).total))  # right for one pass
    elif kernel == "the sparse head":
        add_chunk = head._WeightGradient.add_chunk  # the next is right for one chunk
        patch(head._WeightGradient, "add_chunk", lambda self, *chunk, is_last: add_chunk(self, *chunk, True))
    elif kernel == "adaLN's sums":
        patch(Segments, "sum", _scaled(Segments.sum, torch.nan))
    elif kernel == "torch's norms":
        patch(torch.nn.functional, "rms_norm", lambda *_: sys.modules["no such kernel"])
    elif kernel == "torch's fused AdamW":
        patch(
            diagnostics,
            "build_optimizer",
            lambda recipe, weights: torch.optim.AdamW(weights, recipe.optimizer.lr, fused=True),
        )


@pytest.mark.parametrize(
    ("broken", "device"),
    [
        (None, "cpu"),
        pytest.param(None, "cuda", marks=needs_gpu),
        *((name, "cpu") for name in ("the C++ N-ratio", "attention sdpa in float32", "the sparse head")),
        *(
            slow(name, "cpu")
            for name in ("the layers' products", "adaLN's sums", "torch's norms", "torch's fused AdamW")
        ),
    ],
)
def test_a_broken_kernel_is_named_and_no_other(broken, device, monkeypatch, tmp_path):
    _break(broken, monkeypatch.setattr)
    keys = {"overrides": [f"run.device={device}"], "on_gpu": device == "cuda", "work": tmp_path, "out": tmp_path}
    assignment = Assignment(function="", arguments=["sdpa"], **keys)
    for check in (kernels.n_ratio, kernels.attention, kernels.others):
        check(assignment)
    failed = [finding.text.partition(":")[0] for finding in assignment.findings if finding.status == "FAILED"]
    assert failed == ([broken] if broken else [])
    assert len(assignment.findings) >= 7


def test_attention_is_tried_with_grouped_heads(monkeypatch):
    attend = sdpa.widened_sdpa

    def interleaving(query, key, value, *pattern):
        """Right unless heads share a key."""
        shared = (x.repeat(1, query.shape[1] // x.shape[1], 1, 1) for x in (key, value))
        return attend(query, *shared, *pattern)

    monkeypatch.setattr(sdpa, "widened_sdpa", interleaving)
    assert diagnostics.attention_error("sdpa", torch.device("cpu"), torch.float32) > 0.5


def _look_for_slow_paths(assignment, is_faulty):
    if is_faulty:
        buckets._ALIGNMENT, attend = 1, torch.nn.functional.scaled_dot_product_attention
        torch.nn.functional.scaled_dot_product_attention = torch.profiler.record_function(
            "aten::_scaled_dot_product_cudnn"
        )(attend)
    slow_paths.slow_paths(assignment)


@pytest.mark.parametrize(
    ("is_faulty", "statuses"),
    [(False, "skipped ok ok ok"), (True, "skipped FAILED FAILED ok")],
    ids=["sound", "faulty"],
)
def test_cudnn_and_unaligned_weights_are_noticed(is_faulty, statuses, tmp_path):
    keys = {"overrides": ["run.device=cpu"], "on_gpu": False, "work": tmp_path, "out": tmp_path}
    assignment = Assignment(function="", arguments=[], **keys)
    result = forked(_look_for_slow_paths, assignment, is_faulty)
    assert [finding.status for finding in assignment.findings] == statuses.split(), result.stderr


def _reserve_on_a_simulated_gpu(expandable):
    machine = Machine()
    machine.allocator_settings = f"expandable_segments:{expandable}"
    print(slow_paths._reserved_over_live(GPU), flush=True)


def test_an_allocator_that_fragments_is_noticed():
    expanding, fixed = (float(forked(_reserve_on_a_simulated_gpu, expandable).stdout) for expandable in (True, False))
    assert expanding < slow_paths.MOST_RESERVED < fixed


@pytest.mark.parametrize(
    ("status", "refuses", "expected"),
    [(1, True, "skipped"), (142, False, "skipped"), (1, False, "FAILED"), (139, False, "FAILED")],
)
def test_two_ranks_on_one_gpu_are_excused_only_by_nccl(status, refuses, expected, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(ranks, "run_local_ranks", lambda *_: status)
    if refuses:
        (tmp_path / ranks._REFUSED).touch()
    assignment = Assignment(function="", arguments=[], overrides=[], on_gpu=True, work=tmp_path, out=tmp_path)
    ranks.two_ranks(assignment)
    assert [finding.status for finding in assignment.findings] == [expected]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--full"], "--full and --out DIR go together"),
        (["--out", "new"], "--full and --out DIR go together"),
        (["--full", "--out", "new", "--distributed"], "neither --distributed nor --cluster"),
        (["--full", "--out", "new", "train.steps=3"], "takes kernels.* and run.device"),
        (["--full", "--out", "new", "kernels.atention=sdpa"], "the nearest is kernels.attention"),
        (["--full", "--out", "new", "run.device=cpu", "kernels.n_ratio=cuda"], "needs a GPU"),
        (["--full", "--out", "new", "kernels.fp8=true"], "tests FP8 wherever it can run"),
        (["--full", "--out", "."], "must be a new or empty folder"),
        (["--full", "--out", "mine"], "must be a new or empty folder"),
    ],
)
def test_refusals(arguments, message, did, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").touch()
    assert message in did("doctor", *arguments, status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_the_gpu_stack_holds_the_other_end_of_every_range():
    lines = (ROOT / "gpu-stack.txt").read_text().splitlines()
    pins = {
        pin.name: next(iter(pin.specifier)).version for pin in map(Requirement, filter(re.compile(r"\w").match, lines))
    }
    for declared in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]):
        ends, pin = (
            {limit.operator: Version(limit.version) for limit in declared.specifier},
            Version(pins[declared.name]),
        )
        assert pin in declared.specifier
        if declared.name == "megatron-core":
            assert (pin.major, pin.minor + 1) == ends["<"].release
        elif declared.name not in ("numpy", "triton"):  # the first goes with Python's version, the second with torch's
            assert pin == ends[">="], declared.name
