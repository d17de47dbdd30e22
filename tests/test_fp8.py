"""`kernels.fp8`: emulated on a CPU, in each kind of layout, and checked before a run. test_fake_gpu.py compiles it."""

import importlib.util
import re
import sys

import pytest
import torch

import did_megatron
from did_megatron.errors import InputError
from did_megatron.recipes.kernels import choose_kernels
from did_megatron.recipes.schema import KernelSettings
from helpers import CPU, assert_near, compile_once, curve, metrics, needs_gpu, saved, slow, small_recipe, train
from test_layouts import ALL

needs_torchao = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs torchao")
BF16 = {"train.precision": "bf16", "model.layers": 4, "model.heads": 4, "model.width": 64, "data.mode": "fixed"}
BF16 |= {"train.steps": 3, "train.micro_batch_tokens": 40, "optimizer.eps": 1e-4, "eval.samples": 0}
FP8 = BF16 | {"kernels.fp8": True}


def _rounded(x, dtype):
    scale = torch.finfo(dtype).max / x.abs().max()
    return (x * scale).to(dtype).float() / scale


@needs_torchao
def test_all_three_products_round_their_operands_with_one_scale_each():
    from did_megatron.ops.fp8 import fp8_linear

    generator = torch.Generator().manual_seed(0)
    x, weight, bias, upstream = (
        torch.randn(shape, generator=generator) for shape in ((48, 32), (16, 32), (16,), (48, 16))
    )
    inputs = [tensor.clone().requires_grad_() for tensor in (x, weight, bias)]
    output = fp8_linear(*inputs, "emulated")
    x8, weight8 = _rounded(x, torch.float8_e4m3fn), _rounded(weight, torch.float8_e4m3fn)
    upstream8 = _rounded(upstream, torch.float8_e5m2)
    torch.testing.assert_close(
        [output, *torch.autograd.grad(output, inputs, upstream)],
        [x8 @ weight8.T + bias, upstream8 @ weight8, upstream8.T @ x8, upstream.sum(0)],
    )


@pytest.fixture(scope="module")
def in_bf16(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bf16")
    train(folder, data, BF16)
    return folder


def _compile_without_code():
    compile_once("aot_eager_decomp_partition")


@needs_torchao
@pytest.mark.parametrize(
    ("name", "compiled"),
    [
        ("dp2", False),
        ("tp2-sequence", True),
        ("zero3", True),
        *(slow(name, False) for name in ("tp2", "pp2-interleaved", "zero2-offload", "zero3", "dp2-tp2-pp2")),
    ],
)
def test_a_layout_stays_near_bf16(name, compiled, in_bf16, data, tmp_path):
    ranks, keys = ALL[name]
    log = train(tmp_path, data, FP8 | keys | {"kernels.compile": compiled}, ranks, prelude=_compile_without_code).stderr
    assert re.search(r"(?s)FP8 emulated.*checked in .*limit 3e-01", log)
    assert curve(tmp_path) == pytest.approx(curve(in_bf16), rel=0.05)
    moments, expected = saved(tmp_path, "exp_avg"), saved(in_bf16, "exp_avg")
    assert_near(moments, expected, 0.25)
    with pytest.raises(AssertionError, match="is off by"):  # or it was not FP8 at all
        assert_near(moments, expected, 0.05)


@needs_torchao
def test_a_run_may_turn_it_on_and_off_and_its_checkpoints_need_no_torchao(data, tmp_path, monkeypatch):
    train(tmp_path, data, BF16 | {"train.steps": 1})
    assert "kernels.fp8 was false and is now true" in train(tmp_path, data, FP8 | {"train.steps": 2}).stderr
    monkeypatch.setitem(sys.modules, "did_megatron.ops.fp8", None)
    assert len(did_megatron.load(tmp_path, device="cpu").generate(2, steps=2)) == 2
    assert "FP8 off" in train(tmp_path, data, BF16).stderr


def _double_fp8s_results():
    from did_megatron.ops import fp8

    linear = fp8.fp8_linear
    fp8.fp8_linear = lambda *arguments: 2 * linear(*arguments)


@needs_torchao
def test_a_wrong_scale_stops_the_run_by_name(data, tmp_path):
    log = train(tmp_path, data, FP8, status=2, prelude=_double_fp8s_results).stderr
    assert re.search(r"kernels.fp8=true gives wrong gradients.*than 30%.*Set kernels.fp8=false", log)
    assert metrics(tmp_path) == []


@needs_gpu
@needs_torchao
def test_on_a_gpu_it_follows_bf16(in_bf16, data, tmp_path):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs an Ada or Hopper GPU")
    assert "FP8 on" in train(tmp_path, data, FP8 | {"run.device": "cuda"}).stderr
    assert curve(tmp_path) == pytest.approx(curve(in_bf16), rel=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.precision": "fp32"}, "needs train.precision=bf16"),
        ({"model.mlp_width": 2730}, "multiples of 16: model.mlp_width is 2730"),
        ({"model.mlp_width": 48, "parallel.tp": 2}, "multiples of 16: model.mlp_width over parallel.tp=2 is 24"),
        ({"model.width": 40}, "multiples of 16: model.width is 40"),
    ],
)
def test_a_recipe_that_cannot_take_it_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=f"kernels.fp8=true .*{message}"):
        small_recipe(FP8 | settings)


def test_so_is_a_machine(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    with pytest.raises(InputError, match="needs an Ada or Hopper GPU"):
        choose_kernels(KernelSettings(fp8=True), torch.device("cuda", 0), "bf16", 64)
    monkeypatch.setitem(sys.modules, "did_megatron.ops.fp8", None)
    with pytest.raises(InputError, match=r"torchao is not installed. To get it: pip install '.\[fp8\]'"):
        choose_kernels(KernelSettings(fp8=True), CPU, "bf16", 64)
