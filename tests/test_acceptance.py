"""`did doctor --full`: a failure hides nothing else, and a broken kernel is named. `make rehearse` runs all of it."""

import json
import re
import signal
import sys
import tomllib

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

from did_megatron.diagnostics import kernels as diagnostics
from did_megatron.launchers.doctor import acceptance, parts
from did_megatron.ops import head, linear, sdpa
from did_megatron.ops import kernels as fast_kernels
from did_megatron.ops.gradient_sums import GradientSum, sum_of
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.segments import Segments
from did_megatron.parallel import buckets
from did_megatron.parallel.world import World
from helpers import ROOT, forked, needs_gpu, slow
from simulated_gpu.device import GPU
from simulated_gpu.machine import Machine


@pytest.fixture
def doctor(did, monkeypatch, tmp_path):
    """Runs the acceptance test on the named parts of toy_parts.py."""

    def run(checks, benchmarks, status):
        for stage, names in (("checks", checks), ("benchmarks", benchmarks)):
            toys = [acceptance.ReportPart(name, f"toy_parts:{name}", [str(tmp_path / "out")]) for name in names]
            monkeypatch.setattr(acceptance, stage, lambda *_, toys=toys: toys)
        printed = did("doctor", "--full", "--out", tmp_path / "out", "run.device=cpu", status=status).out
        return printed, json.loads((tmp_path / "out/report.json").read_text())

    return run


def test_each_way_to_fail_is_reported_and_the_rest_still_run(doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(acceptance, "CPU_SECONDS_A_PART", 2)
    failing = ["crash", "hang", "raise_an_error", "exit_early", "find_nothing"]
    printed, report = doctor(failing, ["skip", "read_the_report"], status=1)
    assert {part["name"]: (part["status"], part["findings"][-1]["text"]) for part in report["parts"]} == {
        "crash": ("FAILED", "its process was killed by signal 11"),
        "hang": ("FAILED", "not done within its 2 s"),
        "raise_an_error": ("FAILED", "RuntimeError: no kernel image"),
        "exit_early": ("FAILED", "it ended with status 1"),
        "find_nothing": ("FAILED", "it found nothing"),
        "skip": ("skipped", "it needs a bigger GPU"),
        "read_the_report": ("ok", "False: FAILED, not run"),
    }
    assert not report["passed"]
    assert printed.splitlines()[-1].startswith(f"FAILED: {'; '.join(failing)}, after")
    assert r"| ok | so far \| so \<good> |" in (tmp_path / "out/report.md").read_text()
    assert re.search(r"(?s)its last words.*toy_parts.py\", line \d+ in hang", (tmp_path / "out/parts.log").read_text())


def test_a_skipped_part_is_no_failure(doctor):
    assert doctor(["skip"], ["read_the_report"], status=0)[1]["verdict"] == "passed, with 1 of the parts skipped"


def test_a_part_that_time_does_not_reach_is_no_pass(doctor, monkeypatch):
    monkeypatch.setitem(acceptance.TOTAL_SECONDS, "cpu", 0)
    printed, report = doctor(["skip"], ["hang"], status=1)
    assert report["verdict"] == "not run: skip; hang"
    assert "not run  hang: the nine minutes are used up" in printed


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


@pytest.fixture
def short_sequences(monkeypatch):
    monkeypatch.setattr(diagnostics, "_LENGTHS", torch.tensor([1, 40, 17, 2, 70]))


@pytest.mark.parametrize(
    ("broken", "device"),
    [
        ("the sparse head", "cpu"),
        pytest.param(None, "cuda", marks=needs_gpu),
        *(slow(name, "cpu") for name in (None, "the C++ N-ratio", "attention sdpa in float32", "the layers' products")),
        *(slow(name, "cpu") for name in ("adaLN's sums", "torch's norms", "torch's fused AdamW")),
    ],
)
def test_a_broken_kernel_is_named_and_no_other(broken, device, monkeypatch, short_sequences):
    _break(broken, monkeypatch.setattr)
    overrides = [f"run.device={device}"]
    findings = [*parts.n_ratio(overrides), *parts.attention(overrides, "sdpa"), *parts.other_kernels(overrides)]
    failed = [finding["text"].partition(":")[0] for finding in findings if finding["status"] == "FAILED"]
    assert failed == ([broken] if broken else [])
    assert len(findings) >= 7


def test_attention_is_tried_with_grouped_heads(monkeypatch, short_sequences):
    attend = sdpa.widened_sdpa

    def interleaving(query, key, value, *pattern):
        """Right unless heads share a key."""
        shared = (x.repeat(1, query.shape[1] // x.shape[1], 1, 1) for x in (key, value))
        return attend(query, *shared, *pattern)

    monkeypatch.setattr(sdpa, "widened_sdpa", interleaving)
    assert diagnostics.attention_error(Kernels(), torch.device("cpu"), torch.float32) > 0.5


def _look_for_slow_paths(is_faulty):
    if is_faulty:
        buckets._ALIGNMENT = 1
        as_cudnn = torch.profiler.record_function("aten::_scaled_dot_product_cudnn")
        torch.nn.functional.scaled_dot_product_attention = as_cudnn(torch.nn.functional.scaled_dot_product_attention)
    print(*(finding["status"] for finding in parts.slow_paths(["run.device=cpu"])), flush=True)


@pytest.mark.parametrize(
    ("is_faulty", "statuses"),
    [slow(False, "skipped ok ok ok"), (True, "skipped FAILED FAILED ok")],
    ids=["sound", "faulty"],
)
def test_cudnn_and_unaligned_weights_are_noticed(is_faulty, statuses):
    result = forked(_look_for_slow_paths, is_faulty)
    assert result.stdout.strip() == statuses, result.stderr


def _reserve_on_a_simulated_gpu(expandable):
    machine = Machine()
    machine.allocator_settings = f"expandable_segments:{expandable}"
    print(parts._reserved_over_live(GPU), flush=True)


def test_an_allocator_that_fragments_is_noticed():
    expanding, fixed = (float(forked(_reserve_on_a_simulated_gpu, expandable).stdout) for expandable in (True, False))
    assert expanding < parts.MOST_RESERVED < fixed


@pytest.mark.parametrize(
    ("gpus", "status", "expected"), [(1, 142, "skipped"), (2, 142, "FAILED"), (1, 1, "FAILED"), (1, 139, "FAILED")]
)
def test_two_ranks_on_one_gpu_are_excused_only_by_nccl(gpus, status, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(parts, "run_local_ranks", lambda *_: status)
    assert [finding["status"] for finding in parts.two_ranks(["run.device=cuda"])] == [expected]


def _be_refused():
    def refuse(*_):
        raise torch.distributed.DistBackendError("Duplicate GPU detected")

    World.largest = refuse
    list(parts.rank(["run.device=cpu"], shares_a_gpu=True))


def test_a_rank_that_nccl_refuses_ends_as_one_that_hangs():
    result = forked(_be_refused)
    assert result.statuses == [-signal.SIGALRM]
    assert "Duplicate GPU detected" in result.stderr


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
        ends = {limit.operator: Version(limit.version) for limit in declared.specifier}
        pin = Version(pins[declared.name])
        assert pin in declared.specifier
        if declared.name == "megatron-core":
            assert (pin.major, pin.minor + 1) == ends["<"].release
        elif declared.name not in ("numpy", "triton"):  # the first goes with Python's version, the second with torch's
            assert pin == ends[">="], declared.name
