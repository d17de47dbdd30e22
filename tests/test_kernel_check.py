"""A run's check of its own fast path: it must stop a wrong one by name, and leave a sound one as it was."""

import re
import shutil
from functools import partial

import pytest
import torch

from did_megatron.ops import attention, segments
from did_megatron.ops.kernels import Kernels
from did_megatron.training import run
from fake_flash import give_flash_attention_a_cpu_kernel
from helpers import assert_identical_runs, compile_once, metrics, slow, train

STATE = {"model.dropout": 0.2, "train.steps": 4, "checkpoint.every": 2, "train.micro_batch_tokens": 40}


def _use_fast_kernels(compiled=False, fault=None):
    """The CPU stands in for the CUDA N-ratio and FlashAttention."""
    compile_once("aot_eager")
    run._library = give_flash_attention_a_cpu_kernel()
    run.choose_kernels = lambda *_: Kernels("torch-flash", "cuda", compile=compiled, products="fused")
    if fault:
        fault()


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {"train.precision": "bf16"}),
        slow(2, {"parallel.zero": 3, "data.mode": "fixed"}),
        slow(2, {"parallel.zero": 2, "parallel.offload": True, "objective.name": "masked"}),
        slow(2, {"parallel.zero": 3, "parallel.offload": True, "train.precision": "bf16"}),
        slow(2, {"parallel.offload": True, "objective.name": "ilm"}),
        slow(4, {"parallel.tp": 2, "parallel.sequence": True, "parallel.pp": 2}),
    ],
)
def test_the_check_changes_neither_a_new_run_nor_a_resumed_one(ranks, settings, data, tmp_path):
    def log_of(name, check):
        keys = STATE | settings | {"kernels.check": check}
        return train(tmp_path / name, data, keys, ranks, prelude=_use_fast_kernels).stderr

    assert "checked in" not in log_of("unchecked", False)
    assert "checked in" in log_of("checked", True)
    assert_identical_runs(tmp_path / "checked", tmp_path / "unchecked")
    shutil.rmtree(tmp_path / "checked/checkpoints/step-00000004")
    assert re.search(r"(?s)resuming from step 2.*checked in", log_of("checked", True))
    assert_identical_runs(tmp_path / "checked", tmp_path / "unchecked")


def test_a_plain_run_has_nothing_to_check(finished_run):
    assert "checked in" not in (finished_run / "train.log").read_text()


def _spoil_the_n_ratio():
    n_ratios = Kernels.n_ratios

    def spoiled(kernels, *batch):
        gap, token, ratio = n_ratios(kernels, *batch)
        return gap, token, ratio.round() if kernels.n_ratio == "cuda" else ratio

    Kernels.n_ratios = spoiled


def _spoil_attention(factor):
    """Only the keys' gradient, with the forward pass exact."""
    flash = attention._torch_flash

    def spoiled(offsets, length, causal, query, key, value):
        key.register_hook(lambda gradient: factor * gradient)
        return flash(offsets, length, causal, query, key, value)

    attention._torch_flash = spoiled


def _spoil_the_compiled_sums():
    total = segments.Segments.sum
    segments.Segments.sum = lambda self, values: total(self, values) * (0 if torch.compiler.is_compiling() else 1)


@pytest.mark.parametrize(
    ("fault", "compiled", "message"),
    [
        (_spoil_the_n_ratio, False, r"kernels.n_ratio=cuda gives wrong gradients.*Set kernels.n_ratio=cpp"),
        (partial(_spoil_attention, 0), False, r"kernels.attention=torch-flash gives wrong.*qkv.weight by"),
        slow(partial(_spoil_attention, torch.nan), False, r"kernels.attention=torch-flash gives wrong.*not finite"),
        slow(_spoil_the_compiled_sums, True, r"kernels.compile=true gives wrong.*time\.\S+ by 100%.*compile=false"),
    ],
    ids=["n-ratio", "attention", "not finite", "compiler"],
)
def test_a_wrong_kernel_stops_the_run_by_name(fault, compiled, message, data, tmp_path):
    result = train(tmp_path, data, STATE, status=2, prelude=partial(_use_fast_kernels, compiled, fault))
    assert re.search(message, result.stderr), result.stderr
    assert metrics(tmp_path) == []
