"""Every layout trains, validates, samples and resumes as one process does."""

import functools
import os
import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

import did_megatron
from did_megatron.core.model import TransformerBlock
from helpers import GPT2, QWEN, assert_near, compile_once, curve, metrics, prepared_pairs, saved, slow, train

# A large epsilon, or Adam would blow rounding errors in tiny gradients up to whole steps. The width of the MLP
# divides by no number of ranks but 2, and micro-batches are so small that each step has several, of different sizes.
BASE = {
    "model.layers": 4,
    "model.mlp_width": 46,
    "optimizer.eps": 1e-4,
    "train.steps": 4,
    "train.micro_batch_tokens": 24,
    "train.ema_decay": 0.3,
    "eval.every": 2,
    "checkpoint.every": 2,
}
MODELS = {"variable": {"data.mode": "variable", "model.style": "llama"}, "fixed": {"data.mode": "fixed"}}
MODELS |= {"masked": {"objective.name": "masked"}, "ilm": {"objective.name": "ilm", "model.style": "llama"}}
MODELS |= {"qwen": QWEN, "gpt2": GPT2 | {"objective.name": "causal"}}
MODELS["variable"] |= {"objective.length_fraction": 0.5}
MODELS |= {"told-fixed": {"data.mode": "fixed", "objective.length_fraction": 0.5}}
MODELS |= {"muon": QWEN | {"optimizer.name": "muon"}}
MODELS |= {"blocks": QWEN | {"objective.block": 4, "objective.lean": 0.3, "objective.block_draws": 2}}
MODELS |= {"masked-blocks": GPT2 | {"objective.name": "masked", "objective.block": 5, "data.mode": "fixed"}}
BASELINES = ("masked", "ilm")


def layout(ranks, **keys):
    return ranks, {f"parallel.{key}": value for key, value in keys.items()}


LAYOUTS = {
    "dp2": layout(2),
    "dp3": layout(3),
    "tp2": layout(2, tp=2),
    "tp2-sequence": layout(2, tp=2, sequence=True),
    "pp2": layout(2, pp=2),
    "pp2-interleaved": layout(2, pp=2, interleave=2),
    "tp2-pp2": layout(4, tp=2, pp=2),
    "zero2": layout(2, zero=2),
    "zero3": layout(3, zero=3),
}
MIXED = {
    "dp2-pp2": layout(4, pp=2),
    "pp4": layout(4, pp=4),
    "tp2-sequence-pp2-interleaved": layout(4, tp=2, sequence=True, pp=2, interleave=2),
    "dp2-tp2-zero2": layout(4, tp=2, zero=2),
    "dp2-tp2-sequence-zero3": layout(4, tp=2, sequence=True, zero=3),
    "pp2-offload": layout(2, pp=2, offload=True),
    "zero2-offload": layout(2, zero=2, offload=True),
    "zero3-offload": layout(2, zero=3, offload=True),
    "dp2-tp2-pp2": layout(8, tp=2, pp=2),
}
ALL = LAYOUTS | MIXED


@pytest.fixture(scope="module")
def run_on(data, tmp_path_factory):
    """A finished run's folder, made once for each layout and settings."""

    @functools.cache
    def run(name, mode, *changes):
        ranks, keys = ALL.get(name, (1, {}))
        folder = tmp_path_factory.mktemp("run")
        train(folder, data, BASE | MODELS[mode] | {"data.valid": data} | keys | dict(changes), ranks)
        return folder

    return run


def assert_same_run(actual, expected, tolerance, tensor_tolerance):
    assert curve(actual) == pytest.approx(curve(expected), rel=tolerance)
    (key,) = {"valid_bound", "valid_loss"} & set(metrics(expected)[-1])
    assert metrics(actual)[-1][key] == pytest.approx(metrics(expected)[-1][key], rel=tolerance)
    for kind in ("weights", "ema"):
        assert_near(saved(actual, kind), saved(expected, kind), tensor_tolerance)
    # The first moment shows a wrong gradient even where it barely moves the weights.
    assert_near(saved(actual, "exp_avg"), saved(expected, "exp_avg"), tensor_tolerance)


def samples(run_dir):
    return [
        line.partition(" sample ")[2] for line in (run_dir / "train.log").read_text().splitlines() if " sample " in line
    ]


QUICK = [
    ("dp2", "fixed"),
    ("tp2-sequence", "variable"),
    ("pp2-interleaved", "qwen"),
    ("zero3", "variable"),
    ("pp2", "told-fixed"),
    ("zero2-offload", "muon"),
    ("tp2-sequence", "blocks"),
]
CASES = [(name, mode) for name in ALL for mode in MODELS if mode != "fixed" or name in LAYOUTS]


@pytest.mark.parametrize(("name", "mode"), [case if case in QUICK else slow(*case) for case in CASES])
def test_a_layout_equals_one_process(name, mode, run_on):
    actual = run_on(name, mode)
    expected = run_on("one", mode)
    assert_same_run(actual, expected, 1e-5, 1e-5)
    assert samples(actual) == samples(expected) != []


@pytest.mark.parametrize("name", [name if name == "pp2-offload" else slow(name) for name in ALL])
def test_stages_may_have_unequally_many_parameter_groups(name, run_on):
    """With a base width, the heads have a rate of their own."""
    changes = ("optimizer.name", "muon"), ("model.base_width", 16), ("parallel.timeout", 120)
    assert_same_run(run_on(name, "qwen", *changes), run_on("one", "qwen", *changes), 1e-5, 1e-4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("dp2", {}),
        slow("dp2", {"parallel.reduce_precision": "bf16"}),
        slow("tp2-sequence-pp2-interleaved", {}),
        slow("zero2", {}),
        slow("zero3", {}),
        slow("zero2-offload", {}),
    ],
)
def test_bf16_follows_fp32(name, changes, run_on):
    actual = run_on(name, "fixed", ("train.precision", "bf16"), *changes.items())
    assert_same_run(actual, run_on("one", "fixed"), 0.05, 0.08)
    master = saved(actual, "weights")["token_head.weight"]
    assert (master != master.bfloat16()).float().mean() > 0.99


def test_tensor_parallel_ranks_draw_the_same_dropout_masks(run_on):
    dropout = ("model.dropout", 0.3)
    assert_same_run(run_on("tp2", "fixed", dropout), run_on("one", "fixed", dropout), 1e-5, 1e-5)


@pytest.mark.parametrize("name", ["pp2", slow("dp2-tp2-sequence-zero3")])
def test_recomputed_layers_still_get_their_context(name, run_on):
    actual = run_on(name, "variable", ("train.activation_checkpointing", True))
    assert_same_run(actual, run_on("one", "variable"), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("saved_on", "resumed_on", "mode"),
    [
        slow("one", "tp2-sequence-pp2-interleaved", "variable"),
        ("tp2-sequence", "pp2", "variable"),
        slow("tp2-pp2", "zero3", "variable"),
        slow("dp2-tp2-sequence-zero3", "dp3", "variable"),
        slow("dp3", "dp2-tp2-zero2", "variable"),
        slow("pp2-interleaved", "zero3-offload", "variable"),
        slow("zero2-offload", "one", "variable"),
        slow("zero3", "dp2-pp2", "qwen"),
        slow("tp2-pp2", "one", "qwen"),
        ("zero2-offload", "one", "muon"),
        slow("zero2-offload", "tp2-pp2", "muon"),
        slow("dp3", "zero3-offload", "muon"),
        slow("dp2-tp2-sequence-zero3", "one", "muon"),
        *(slow("tp2-sequence-pp2-interleaved", "one", mode) for mode in BASELINES),
        *(slow("zero3", "tp2-pp2", mode) for mode in BASELINES),
    ],
)
def test_a_checkpoint_resumes_on_another_layout(saved_on, resumed_on, mode, run_on, data, tmp_path):
    folder = shutil.copytree(run_on(saved_on, mode), tmp_path / "run")
    shutil.rmtree(folder / "checkpoints/step-00000004")
    ranks, keys = ALL.get(resumed_on, (1, {}))
    result = train(folder, data, BASE | MODELS[mode] | {"data.valid": data} | keys, ranks)
    assert "resuming from step 2" in result.stderr
    assert_same_run(folder, run_on("one", mode), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("name", "mode"), [("pp2", "variable"), slow("tp2-sequence-pp2-interleaved", "variable"), slow("zero3", "fixed")]
)
def test_fine_tuning_equals_one_process(name, mode, run_on, tmp_path):
    pairs = prepared_pairs(tmp_path / "pairs", [(f"{n} and {n * n}?", f" {n + n * n}" * (n % 3)) for n in range(9)])
    changes = ("data.train", pairs), ("data.valid", pairs), ("run.init_from", run_on("tp2-sequence", mode))
    assert_same_run(run_on(name, mode, *changes), run_on("one", mode, *changes), 1e-5, 1e-5)


@pytest.mark.parametrize("name", ["tp2-sequence", slow("tp2-pp2")])
def test_the_export_of_a_sharded_run_samples_as_the_run_does(name, run_on, did, tmp_path):
    run = run_on(name, "variable")
    did("export", run, "--out", tmp_path)
    tensors = {name: tensor.squeeze() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    assert_near(tensors, {name: tensor.squeeze() for name, tensor in saved(run, "ema").items()}, 0)
    exported, original = (did_megatron.load(path).infill("The ___ is ___", 8, seed=0) for path in (tmp_path, run))
    assert exported == original
    assert len({sample.text for sample in original}) > 1


def _report_gathered_weights(backend):
    """How many of the weights that a layer used are still in memory when the last layer has run."""
    if backend:
        compile_once(backend)
    linear = F.linear
    forward = TransformerBlock.forward
    used = []
    numbers = {}

    def watching(layer, *arguments, **options):
        number = numbers.setdefault(layer, len(numbers) + 1)
        if number == 1:
            used.clear()
        elif number == 4 and torch.is_grad_enabled():
            held = sum(not storage.expired() for storage in used)
            os.write(2, f"held: {held} of {len(used)}, patched: {F.linear is not linear}\n".encode())
        if number == 2:
            used.extend(StorageWeakRef(p.untyped_storage()) for p in layer.parameters() if p.numel() > 1000)
        return forward(layer, *arguments, **options)

    TransformerBlock.forward = watching


@pytest.mark.parametrize("backend", [None, slow("aot_eager")])
def test_zero3_frees_a_layers_weights_until_its_backward_pass_and_leaves_torch_unpatched(backend, data, tmp_path):
    settings = BASE | MODELS["fixed"] | {"parallel.zero": 3, "kernels.compile": bool(backend), "eval.samples": 0}
    settings |= {"train.steps": 2}
    log = train(tmp_path, data, settings, 2, prelude=functools.partial(_report_gathered_weights, backend)).stderr
    assert set(re.findall("held: .*", log)) == {"held: 0 of 4, patched: False"}
