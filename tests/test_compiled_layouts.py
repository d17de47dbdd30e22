"""Compiled graphs on real gloo ranks, against the same layout uncompiled."""

import re
from functools import partial

import pytest
import torch

from did_megatron.launchers.cli import main
from did_megatron.ops.kernels import Kernels
from did_megatron.parallel import tensor_parallel
from did_megatron.training import run
from fake_flash import give_flash_attention_a_cpu_kernel
from helpers import assert_near, compile_once, curve, forked, metrics, saved, slow, train
from test_layer_figures import figures
from test_layouts import ALL, BASE, MODELS

pytestmark = pytest.mark.rehearsal


CASES = [
    ("dp2", "fixed", {"train.precision": "bf16"}),
    ("tp2", "masked", {"data.mode": "fixed"}),
    ("tp2-sequence", "variable", {"model.short_conv": True}),
    ("pp2", "ilm", {"train.precision": "bf16"}),
    ("pp2-interleaved", "variable", {"train.activation_checkpointing": True}),
    ("zero2-offload", "masked", {"train.precision": "bf16"}),
    ("zero3", "variable", {"train.precision": "bf16"}),
    ("tp2", "blocks", {}),
]
# Inductor's decompositions and its choice of what to save, without the minute that its C++ takes to build.
WITHOUT_CODE = "aot_eager_decomp_partition"


def _compile_around_flash_attention(backend):
    """In blocks it takes SDPA, since FlexAttention has no backward pass on a CPU."""
    compile_once(backend)
    run._library = give_flash_attention_a_cpu_kernel()
    run.choose_kernels = lambda *given: Kernels("sdpa" if given[-1] else "torch-flash", compile=True, products="fused")


@pytest.mark.parametrize(
    ("name", "model", "changes", "backend"),
    [
        *((*case, "inductor" if case[0] == "tp2-sequence" else WITHOUT_CODE) for case in CASES),
        *(slow(*case, "inductor") for case in CASES if case[0] != "tp2-sequence"),
    ],
)
def test_a_compiled_layout_has_the_gradients_of_the_eager_one(name, model, changes, backend, data, tmp_path):
    # Some packs are empty. The first step opens adaLN's gates, and the second has gradients behind them.
    settings = BASE | MODELS[model] | ALL[name][1] | changes | {"train.steps": 2, "eval.samples": 0}
    settings |= {"log.layers_every": 1}  # its hooks must cause no second compilation
    compiled = tmp_path / "compiled"
    eager = tmp_path / "eager"
    train(eager, data, settings, 2)
    log = train(compiled, data, settings, 2, prelude=partial(_compile_around_flash_attention, backend)).stderr
    tolerance = 0.08 if "train.precision" in changes else 1e-4
    assert curve(compiled) == pytest.approx(curve(eager), rel=tolerance)
    assert_near(saved(compiled, "exp_avg"), saved(eager, "exp_avg"), tolerance)
    assert figures(metrics(compiled)[-1]) == pytest.approx(figures(metrics(eager)[-1]), rel=tolerance)
    assert "torch.compile on" in log


def _train_on_megatrons_collectives(arguments):
    from megatron.core.tensor_parallel import mappings

    mappings.torch = type("Torch", (), vars(torch) | {"cuda": type("Cuda", (), {"current_device": lambda: "cpu"})})
    compile_once("aot_eager")
    tensor_parallel.TensorParallel.enter = lambda tp, x: mappings.gather_from_sequence_parallel_region(
        x, group=tp.group
    )
    tensor_parallel.TensorParallel.leave = lambda tp, x: mappings.reduce_scatter_to_sequence_parallel_region(
        x, tp.group
    )
    return main(arguments)


@pytest.mark.skipif(not torch.__version__.startswith("2.11."), reason="the fault is torch 2.11's")
@pytest.mark.parametrize(
    ("products", "message"),
    [("torch", r"kernels.compile=true gives wrong gradients.* by 100%"), ("auto", "a matrix got no gradient")],
)
def test_small_variable_stops_at_its_check_when_the_compiler_zeroes_gradients(products, message, data, tmp_path):
    keys = f"run.dir={tmp_path} data.train={data} run.device=cpu log.mlflow=false train.steps=1 train.batch_size=8"
    keys += f" model.width=96 parallel.tp=2 parallel.sequence=true kernels.compile=true kernels.products={products}"
    result = forked(_train_on_megatrons_collectives, ["train", "small-variable", *keys.split()], ranks=2)
    assert result.statuses == [2, 2], result.stderr
    assert re.search(f"error: {message}", result.stderr)
