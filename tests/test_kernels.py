"""Each attention, norm and compiled path against the plain one, and how they are chosen."""

import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from did_megatron.core.batch import Packing, PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.model import CHUNK_LOGITS, Dropout
from did_megatron.core.samplers import Sampler, sample
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.errors import InputError
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.pointwise import without_dropout
from did_megatron.parallel.load_balancing import filler_for
from did_megatron.recipes import kernels as choosing
from did_megatron.recipes.kernels import choose_kernels, import_problem
from did_megatron.recipes.schema import KernelSettings
from fake_flash import give_flash_attention_a_cpu_kernel, plain_attention, stand_in_for_flash_attention_4
from helpers import (
    CPU,
    QWEN,
    assert_near,
    compile_once,
    curve,
    forked,
    loss_and_gradients,
    needs_gpu,
    objective_of,
    random_corrupted,
    random_network,
    rehearsed,
    saved,
    slow,
    small_recipe,
    train,
)

GPU = torch.device("cuda", 0)


def needs(package):
    return pytest.mark.skipif(bool(import_problem(package)), reason=f"needs {package}")


@pytest.mark.parametrize(
    ("kernel", "device", "dtype", "tolerance"),
    [
        ("sdpa", CPU, torch.float32, 1e-5),
        pytest.param("sdpa", GPU, torch.float32, 1e-4, marks=needs_gpu),
        pytest.param("torch-flash", GPU, torch.bfloat16, 0.02, marks=needs_gpu),
        *(
            pytest.param(name, GPU, torch.bfloat16, 0.02, marks=[needs_gpu, needs(name)])
            for name in ("flash-attn", "flash-attn-3", "flash-attn-4")
        ),
    ],
)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [[1, 300, 17, 2, 18, 290, 64, 1], [193, 500]], ids=["short", "long"])
def test_attention_and_its_gradient(lengths, causal, kernel, device, dtype, tolerance):
    packing = Packing.of(torch.tensor(lengths), device)
    torch.manual_seed(0)
    qkv = torch.randn(693, 2, 3, 16, device=device, dtype=dtype, requires_grad=True)
    upstream = torch.randn(693, 2, 16, device=device, dtype=dtype)

    def run(output):
        return {
            "output": output.double(),
            "gradient": torch.autograd.grad(output, qkv, upstream.to(output))[0].double(),
        }

    expected = run(plain_attention(*qkv.double().unbind(2), packing.cu_seqlens, causal))
    assert_near(run(Kernels(kernel).packed_attention(packing, 512, causal)(*qkv.unbind(2))), expected, tolerance)


def _attend_with_a_stand_in_for_version_3():
    _library, activated = give_flash_attention_a_cpu_kernel(), []
    torch.nn.attention.register_flash_attention_impl("FA3", register_fn=lambda: activated.append(1) or object())
    packing, qkv = Packing.of(torch.tensor([3, 5]), CPU), torch.randn(3, 8, 2, 8)
    for _ in range(2):
        assert (
            Kernels("flash-attn-3")
            .packed_attention(packing, 8, False)(*qkv)
            .equal(plain_attention(*qkv, packing.cu_seqlens))
        )
    assert activated == [1]


def test_flash_attention_3_is_put_behind_pytorchs_operator_once():
    result = forked(_attend_with_a_stand_in_for_version_3)
    assert result.statuses == [0], result.stderr


def _learn_with_a_stand_in_for_version_4():
    stand_in_for_flash_attention_4()
    recipe = small_recipe({})
    networks = (random_network(recipe, 70, Kernels(attention=name)) for name in ("flash-attn-4", "sdpa"))
    assert_near(*(loss_and_gradients(network, recipe, random_corrupted(recipe, 70))[1] for network in networks), 1e-4)


def test_flash_attention_4_has_a_backward_pass():
    result = forked(_learn_with_a_stand_in_for_version_4)
    assert result.statuses == [0], result.stderr


def _attend_causally_with_each():
    stand_in_for_flash_attention_4()
    _library, packing = give_flash_attention_a_cpu_kernel(), Packing.of(torch.tensor([3, 25, 1]), CPU)
    qkv, upstream = torch.randn(3, 29, 2, 8, requires_grad=True), torch.randn(29, 2, 8)
    for kernel in ("sdpa", "torch-flash", "flash-attn-4"):
        attend = torch.compile(
            Kernels(kernel).packed_attention(packing, 32, causal=True), backend="aot_eager", fullgraph=True
        )
        outputs = attend(*qkv), plain_attention(*qkv, packing.cu_seqlens, causal=True)
        torch.testing.assert_close(*([output, *torch.autograd.grad(output, qkv, upstream)] for output in outputs))


def test_each_kernel_is_told_to_be_causal_in_both_passes():
    result = forked(_attend_causally_with_each)
    assert result.statuses == [0], result.stderr


def test_flash_attention_3_is_refused_on_an_a100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    with pytest.raises(InputError, match="flash-attn-3 needs a Hopper GPU"):
        choose_kernels(KernelSettings(attention="flash-attn-3"), GPU, "bf16", 64)


def test_cpu_attention_costs_the_sum_of_squared_lengths(monkeypatch):
    lengths, cells, sdpa = torch.tensor([2000, *range(1, 400, 3)]), [], F.scaled_dot_product_attention

    def counting(query, key, *others, **options):
        cells.append(len(query) * query.shape[2] * key.shape[2])
        return sdpa(query, key, *others, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counting)
    Kernels("sdpa").packed_attention(Packing.of(lengths, CPU), 2000, False)(*torch.zeros(3, int(lengths.sum()), 1, 2))
    assert 1 <= sum(cells) / lengths.square().sum() < 1.25


def _compiled_model_matches_eager_without_breaks_or_recompiles(settings, recompute, attention, backend):
    from torch._dynamo.utils import counters

    compile_once(backend)
    stand_in_for_flash_attention_4()
    _library = give_flash_attention_a_cpu_kernel()
    CHUNK_LOGITS["cpu"] = 25 * 128
    recipe = small_recipe(settings)
    plain = random_network(recipe, 70)
    fast = random_network(recipe, 70, Kernels(attention, compile=True, products="fused"), recompute)
    for count in (9, 14, 5):
        corrupted = random_corrupted(recipe, 70, count, seed=count)
        assert_near(*(loss_and_gradients(network, recipe, corrupted)[1] for network in (fast, plain)), 1e-4)
    loss_and_gradients(fast, recipe, corrupted.select([]), filler_for(0, 24))  # what an idle rank gets
    CHUNK_LOGITS["cpu"] = 128 * (objective_of(recipe, 70).micro_batch(fast, corrupted, 1, CPU).head_rows - 1)
    assert_near(*(loss_and_gradients(network, recipe, corrupted)[1] for network in (fast, plain)), 1e-4)
    assert counters["stats"]["unique_graphs"] == 3, counters["stats"]  # the layer, the last norm and the head

    torch._dynamo.config.error_on_recompile = False
    fast = random_network(recipe, 70, Kernels(attention, compile_inference=True))
    given, limits = PinnedSequences.after_prompts(Sequences.of([[69]] * 3)), np.full(3, recipe.data.seq_len)
    first, second = (
        sample(network.eval(), Sampler(objective_of(recipe, 70)), given, limits, SamplerSettings(8), range(3))
        for network in (fast, plain)
    )
    assert first == second
    # Two more for sampling, and another two if a step reran a single sequence.
    assert counters["stats"]["unique_graphs"] in (5, 6, 7), counters["stats"]


@pytest.mark.parametrize(
    ("settings", "recompute", "attention"),
    [
        ({"data.mode": "fixed"}, False, "torch-flash"),
        rehearsed({"model.style": "llama"}, True, "flash-attn-4"),
        ({}, False, "sdpa"),
        rehearsed(QWEN, False, "flash-attn-4"),
        slow(QWEN, False, "torch-flash"),
    ],
    ids=["gpt", "llama", "sdpa", "grouped", "grouped-torch"],
)
@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_the_compiled_path_is_one_graph_for_all_layers_and_sizes(settings, recompute, attention, backend):
    result = forked(_compiled_model_matches_eager_without_breaks_or_recompiles, settings, recompute, attention, backend)
    assert result.statuses == [0], result.stderr


def _switch_compiled_dropout():
    compile_once("aot_eager")
    dropout, ones = Dropout(0.25), torch.ones(10_000)
    dropout.kernels = Kernels()
    compiled = torch.compile(dropout.forward)
    for _ in range(2):
        assert compiled(ones).unique().tolist() == pytest.approx([0, 4 / 3])
        assert compiled(ones).mean().item() == pytest.approx(1, abs=0.05)
        with without_dropout(dropout):
            assert compiled(ones).equal(ones)


@pytest.mark.parametrize("p", [0.02, 0.2])
def test_a_cpus_dropout_drops_its_share_independently_and_keeps_the_mean(p):
    torch.manual_seed(0)
    x = torch.ones(100_001, 5, requires_grad=True)
    dropped = Dropout(p)(x)
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - p)], rel=1e-4)
    assert (dropped == 0).float().mean(0).tolist() == pytest.approx([p] * 5, rel=0.08)
    assert (dropped.T.corrcoef() - torch.eye(5)).abs().max() < 0.015
    assert torch.autograd.grad(dropped.sum(), x)[0].equal(dropped)


def test_one_graph_serves_with_dropout_and_without():
    result = forked(_switch_compiled_dropout)
    assert result.statuses == [0], result.stderr


@needs_gpu
@pytest.mark.parametrize(
    "settings",
    [{"data.mode": "fixed"}, {"model.style": "llama"}, {"objective.block": 4}],
    ids=["gpt", "llama", "blocks"],
)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("norm", ["torch", pytest.param("apex", marks=needs("apex"))])
def test_the_gpu_path_stays_near_the_cpu(settings, compiled, norm):
    torch.compiler.reset()
    recipe = small_recipe(settings | {"data.seq_len": 200})
    wanted = KernelSettings(compile=compiled, norm=norm)
    kernels = choose_kernels(wanted, GPU, "bf16", recipe.model.head_size, "objective.block" in settings)
    fast, plain = random_network(recipe, 7, kernels), random_network(recipe, 7).bfloat16().float()
    corrupted = random_corrupted(recipe, 7)
    gradients = loss_and_gradients(fast.to(GPU, torch.bfloat16), recipe, corrupted)[1]
    assert_near(gradients, loss_and_gradients(plain, recipe, corrupted)[1], 0.06)


@needs_gpu
@pytest.mark.parametrize("optimizer", ["torch", pytest.param("apex", marks=needs("apex"))])
def test_training_and_resuming_on_a_gpu_follow_the_cpu(optimizer, finished_run, data, tmp_path):
    settings = {"run.device": "cuda", "kernels.optimizer": optimizer, "data.valid": data}
    train(tmp_path, data, settings | {"train.steps": 3})
    train(tmp_path, data, settings)
    assert curve(tmp_path) == pytest.approx(curve(finished_run), rel=1e-3)
    assert_near(saved(tmp_path, "exp_avg_sq"), saved(finished_run, "exp_avg_sq"), 0.01)


@needs_gpu
def test_bf16_training_on_a_gpu_uses_the_fast_kernels(finished_run, data, tmp_path, did):
    result = train(tmp_path, data, {"run.device": "cuda", "train.precision": "bf16", "data.valid": data})
    assert "attention sdpa" not in result.stderr
    assert "N-ratio cuda" in result.stderr
    assert curve(tmp_path) == pytest.approx(curve(finished_run), rel=0.05)
    assert did("sample", tmp_path, "-n", 3, "--json", "--device", "cuda").out.count("\n") == 3


@pytest.fixture
def pretend_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(choosing, "find_nvcc", lambda: "nvcc")
    for module in ("flash_attn.flash_attn_interface", "flash_attn_interface", "amp_C"):
        monkeypatch.setitem(sys.modules, module, None)


def test_automatic_choices(pretend_gpu, monkeypatch):
    def choice(device, precision):
        return choose_kernels(KernelSettings(), device, precision, 64)

    for name, products in (("AMD EPYC 9654", "onednn"), ("Intel Xeon Platinum 8480", "fused")):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda name=name: {"cpu_name": name})
        assert choice(CPU, "bf16") == Kernels("sdpa", "cpp", "torch", "torch", compile=False, products=products)
    assert choice(GPU, "bf16") == Kernels("torch-flash", "cuda", "torch", "torch", compile=True, products="fused")
    monkeypatch.setitem(sys.modules, "flash_attn", types.ModuleType("flash_attn"))  # as version 4 alone leaves it
    assert choice(GPU, "bf16").attention == "torch-flash"
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", types.ModuleType("interface"))
    assert choice(GPU, "bf16").attention == "flash-attn"
    assert choice(GPU, "fp32").attention == "sdpa"


@pytest.mark.parametrize(
    ("wanted", "device", "precision", "message"),
    [
        ({"attention": "flash-attn"}, GPU, "bf16", "kernels.attention=flash-attn, but flash-attn is not installed"),
        ({"attention": "flash-attn-3"}, GPU, "bf16", "flash-attn-3 is not installed. To get it: build"),
        ({"attention": "flash-attn-4"}, CPU, "bf16", "kernels.attention=flash-attn-4 needs a GPU"),
        ({"attention": "torch-flash"}, GPU, "fp32", "needs train.precision=bf16"),
        ({"optimizer": "apex"}, GPU, "bf16", "kernels.optimizer=apex, but apex is not installed"),
        ({"norm": "apex"}, CPU, "fp32", "kernels.norm=apex needs a GPU"),
        ({"n_ratio": "cuda"}, CPU, "fp32", "kernels.n_ratio=cuda needs a GPU"),
    ],
)
def test_a_missing_kernel_that_was_asked_for_is_an_error(pretend_gpu, wanted, device, precision, message):
    with pytest.raises(InputError, match=message):
        choose_kernels(KernelSettings(**wanted), device, precision, 64)
