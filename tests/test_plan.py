"""`did plan` against the paper, the built model and real runs."""

import gc
import json
import re
from functools import partial

import pytest
import torch

from did_megatron.core.model import Transformer
from did_megatron.estimates.scaling import exposed
from did_megatron.launchers.cli import main
from did_megatron.launchers.demo_text import sentences
from did_megatron.ops.kernels import Kernels
from did_megatron.recipes.loading import load_recipe
from did_megatron.recipes.yaml_files import shipped_names
from did_megatron.tensor_shards import shards_of
from did_megatron.training import loop
from helpers import forked, metrics, needs_gpu, objective_of, overrides, prepared, prepared_pairs, slow, train
from peak_memory import Growth


@pytest.fixture
def plan(did, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a run of the same recipe under "./runs" would bring its own shape
    return lambda *arguments: json.loads(did("plan", *arguments, "--json").out)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("1.1b", 324), ("1.1b-8e20", 259), ("1.1b-1.2e21", 389), ("1.1b-1.6e21", 519), ("smdm-1.1b", 259)],
)
def test_the_papers_budgets(name, billions, plan):
    assert plan(name)["tokens"] / 1e9 == pytest.approx(billions, abs=1)


def test_a_length_in_steps_tokens_or_flops_is_one_length(plan):
    figures = plan("1.1b", "train.steps=1000")
    assert figures["tokens"] == 1000 * 524_288
    assert plan("1.1b", f"train.tokens={figures['tokens']}") == figures
    assert plan("1.1b", f"train.flops={figures['paper_flops']}") == figures


@pytest.mark.parametrize(
    "name", [name for name in shipped_names() if not name.startswith(("1.1b-", "convert", "gsm8k", "radd-m", "radd-l"))]
)
def test_parameters_are_the_built_models(name, plan):
    recipe = load_recipe(name, ["data.train=unused"])
    with torch.device("meta"):
        network = Transformer(objective_of(recipe, recipe.data.assumed_vocab_size).architecture, Kernels())
    assert plan(name)["parameters"] == sum(shard.values.numel() for shard in shards_of(network))


@pytest.mark.parametrize(
    "settings",
    [
        {"data.mode": "fixed"},
        slow({"objective.schedule": "cosine"}),
        *(slow({"objective.name": name}) for name in ("masked", "ilm")),
    ],
)
def test_tokens_flops_and_checkpoint_size_are_a_real_runs(settings, plan, data, tmp_path):
    settings = settings | {"train.batch_size": 300, "model.width": 64}
    train(tmp_path, data, settings)
    figures = plan("tiny", *overrides(settings | {"data.train": data}))
    last = metrics(tmp_path)[-1]
    assert figures["tokens"] == pytest.approx(last["clean_tokens"], rel=0.01)
    assert figures["flops"] == pytest.approx(last["flops"], rel=0.03)
    written = sum(path.stat().st_size for path in tmp_path.glob("checkpoints/*/*.safetensors"))
    assert figures["checkpoint_gib"] * 2**30 == pytest.approx(written, rel=0.02)


def _held_bytes():
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf and tensor.grad is not None]
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(sizes.values())


def _record_the_peak(folder):
    """Of step 2."""
    take_step = loop.take_step

    def measured_step(run, plan):
        if plan.step == 1:
            return take_step(run, plan)
        held = _held_bytes()
        with Growth() as growth:
            result = take_step(run, plan)
        (folder / f"peak-{run.world.rank}").write_text(str(held + growth.peak))
        return result

    loop.take_step = measured_step


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        slow(1, {"train.precision": "bf16", "model.style": "llama"}),
        slow(1, {"data.mode": "fixed", "model.dropout": 0.1}),
        slow(2, {"train.precision": "bf16", "parallel.zero": 3, "train.activation_checkpointing": True}),
        (2, {"parallel.zero": 2}),
        slow(2, {"parallel.tp": 2, "parallel.sequence": True}),
        slow(2, {"parallel.pp": 2}),
    ],
)
def test_memory_is_within_15_percent_of_a_real_steps_tensors(ranks, settings, plan, data, tmp_path):
    settings = settings | {"model.layers": 6, "model.width": 96, "model.mlp_width": 384, "kernels.compile": False}
    settings |= {"train.steps": 2, "train.batch_size": 170, "train.micro_batch_tokens": 250, "eval.samples": 0}
    train(tmp_path, data, settings, ranks, prelude=partial(_record_the_peak, tmp_path))
    measured = max(int(path.read_text()) for path in tmp_path.glob("peak-*"))
    figures = plan("tiny", *overrides(settings | {"data.train": data}), "--gpus", ranks)
    assert figures["memory_gib"] * 2**30 == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize(("gpus", "gib"), [(8, 40), (8, 16), (4, 11), (14, 6), (1, 16)])
def test_the_suggested_layout_is_valid_and_fits(gpus, gib, plan):
    hardware = ("--gpus", gpus, "--gpu-memory", gib)
    figures = plan("1.1b", *hardware)
    taken = plan("1.1b", *hardware, *(f"{key}={value}" for key, value in figures["suggested"].items()))
    assert taken["memory_gib"] == figures["suggested_memory_gib"] < min(gib, figures["memory_gib"])
    assert taken["memory_gib"] < taken["reserved_gib"] == figures["suggested_reserved_gib"] <= 0.85 * gib
    assert taken["suggested"] == {}
    assert taken["gpu_hours"] == figures["suggested_gpu_hours"]


def test_the_model_keeps_the_shipped_recipes_gpus_busy(plan):
    at_64 = plan("1.1b", "--gpus", 64)
    at_512 = plan("1.1b", "--gpus", 512, "train.batch_tokens=4194304")
    large = plan("7b", "--cluster", "eight-nodes")
    assert min(at_64["efficiency"], at_512["efficiency"] + 0.05, large["efficiency"]) >= 0.9
    assert (large["gpus"], large["suggested"], round(large["parameters"], -8)) == (64, {}, 7e9)
    assert at_64["warnings"] == at_512["warnings"] == []
    ideal = at_64["flops"] / (0.4 * 989e12) / 3600
    assert at_64["gpu_hours"] == pytest.approx(ideal / at_64["efficiency"])


def test_a_step_on_one_node_by_hand(plan):
    def step(*keys):
        return plan("1.1b", "--gpus", 8, "parallel.reduce_precision=fp32", *keys)["step_seconds"]

    trip = 1.1436e9 * 7 / 8 / 300e9  # with a byte for each weight
    for zero, gradients, weights in ((2, 2 * 8, 2), (3, 2 * 4, 2 * 4)):  # in two passes
        found = step(f"parallel.zero={zero}")
        assert (found["gradients"], found["weights"]) == pytest.approx((gradients * trip, weights * trip), rel=0.01)
    assert step("parallel.tp=2")["activations"] == pytest.approx(4 * 20 * 65_536 * 1792 * 2 / 300e9, rel=0.01)
    found = step("parallel.pp=4", "data.assumed_vocab_size=1")
    assert found["waiting"] / found["compute"] == pytest.approx(3 / 8, rel=0.01)  # eight packs
    assert exposed([1, 1, 1], [3, 0.5, 0.25]) == 1.75


def test_idle_gpus_are_warned_of(did):
    warnings = did("plan", "1.1b", "--gpus", 512).err
    assert "256 of them are idle" in warnings
    assert "mostly waiting for each other" in warnings
    assert "mostly waiting for the host" in did("plan", "1.1b", "--gpus", 8192, "train.batch_tokens=67108864").err


def test_a_flag_beats_the_profile(did):
    cluster = ("--cluster", "eight-nodes", "cluster.nodes=2", "cluster.gpu_memory=40")
    assert re.search(r"16 GPUs.*of 40\b", did("plan", "1.1b", *cluster).out, re.DOTALL)
    assert re.search(r"4 GPUs.*of 50\b", did("plan", "1.1b", *cluster, "--gpus", 4, "--gpu-memory", 50).out, re.DOTALL)


def test_with_no_data_the_vocabulary_is_the_sources(plan, causal_lm, words):
    start = "convert", f"run.init_from={causal_lm('llama').folder}", "data.seq_len=24"
    assert plan(*start)["parameters"] == plan(*start, f"data.train={words}")["parameters"]


def test_prompts_count_as_kept(plan, tmp_path):
    pairs = prepared_pairs(tmp_path / "pairs", [(f"What is {n} times two?", f" {2 * n}") for n in range(10, 50)])
    settings = {"data.seq_len": 32, "train.batch_size": 200, "train.steps": 2, "data.train": pairs}
    train(tmp_path / "run", pairs, settings)
    figures = plan("tiny", *overrides(settings))
    assert figures["kept_tokens"] / figures["tokens"] == pytest.approx(23.5 / 25, rel=0.01)
    assert figures["flops"] == pytest.approx(metrics(tmp_path / "run")[-1]["flops"], rel=0.03)


def test_the_report(did):
    report = did("plan", "1.1b", "--gpus", 64, "--gpu-memory", 0.5, "--mfu", 0.2).out
    for phrase in ("assuming a vocabulary of 32,000", "324.4B clean", "dp 64", "no layout fits", "20% of 989"):
        assert phrase in report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpus", 0], "--gpus 0: it must be above 0"),
        (["--mfu", 40], "--mfu 40: it must be above 0 and at most 1"),
        (["--tflops", "nan"], "--tflops nan"),
        (["--gpus", 3, "parallel.tp=2"], "needs a multiple of 2 ranks, and --gpus is 3"),
        (["--cluster", "cpu"], "has no GPUs"),
        (["cluster.nodes=2"], "goes with --cluster"),
        (["--between-nodes", 0], "--between-nodes 0"),
        (["parallel.tp=4"], "parallel.tp could be 1, 2"),
    ],
)
def test_refusals(arguments, message, did):
    assert message in did("plan", "1.1b", *arguments, status=2).err


@needs_gpu
def test_the_1b_model_trains_within_15_percent_of_its_planned_memory(plan, tmp_path):
    if torch.cuda.get_device_properties(0).total_memory < 70 * 2**30:
        pytest.skip("needs 70 GiB of GPU memory")
    prepared(tmp_path / "data", [" ".join(sentences())])
    arguments = ["1.1b", f"run.dir={tmp_path}", f"data.train={tmp_path / 'data'}", "train.steps=6", "log.every=1"]
    arguments += ["train.batch_tokens=131072", "log.mlflow=false", "eval.samples=0"]
    result = forked(main, ["train", *arguments])
    assert result.statuses == [0], result.stderr
    lines = metrics(tmp_path)
    assert lines[-1]["loss"] < lines[0]["loss"]
    assert plan(*arguments)["memory_gib"] == pytest.approx(lines[-1]["peak_memory_gib"], rel=0.15)
    assert plan(*arguments)["reserved_gib"] == pytest.approx(lines[-1]["reserved_memory_gib"], rel=0.15)
