"""Each layer's figures against plain torch and across layouts, and faults that are planted in one layer."""

import math
import re
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch

import plain_torch
from did_megatron.core.model import Attention, Transformer
from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.stream import Stream
from did_megatron.initialization import initialize_weights
from did_megatron.ops.kernels import Kernels
from did_megatron.optim import WEIGHTS
from did_megatron.parallel.layer_figures import _largest_logit, _sight_of
from did_megatron.training import loop
from did_megatron.training.corruption import corrupt_for_training
from did_megatron.training.layer_faults import LayerWatch
from helpers import (
    CPU,
    GPT2,
    QWEN,
    assert_identical_runs,
    metrics,
    objective_of,
    random_corrupted,
    random_network,
    slow,
    small_recipe,
    train,
)

# A large epsilon, or Adam would blow rounding errors in tiny gradients up to whole steps.
BASE = {"model.layers": 4, "optimizer.eps": 1e-4, "train.micro_batch_tokens": 24, "eval.samples": 0}
BASE |= {"train.steps": 2, "log.layers_every": 1, "optimizer.warmup_steps": 0, "optimizer.clip_norm": 0.1}


def figures(line):
    return {key: value for key, value in line.items() if "/" in key}


def part_of(name):
    if match := re.match(r"block\.layers\.(\d+)", name):
        return f"layer-{match[1]}"
    return "embedding" if name.startswith(("embedding", "pins", "time")) else "head"


def norms(figure, tensors):
    squares = defaultdict(float)
    for name, tensor in tensors.items():
        squares[f"{figure}/{part_of(name)}"] += float(tensor.detach().square().sum())
    return {key: math.sqrt(value) for key, value in squares.items()}


def keep(seen, name, values):
    seen[name].append(values.flatten())


def plain_figures(recipe, data):
    """Two steps of plain AdamW on the dense float64 model."""
    network = Transformer(objective_of(recipe).architecture, Kernels())
    initialize_weights(network, 0)
    weights = {name: one[:257].detach().requires_grad_() for name, one in plain_torch.float64_weights(network).items()}
    groups = [{"params": [weight], "weight_decay": 0.01 * (weight.dim() > 1)} for weight in weights.values()]
    adam = torch.optim.AdamW(groups, 2e-3, (0.9, 0.99), 1e-4)
    stream = Stream(str(data), Cutting(recipe.data.mode, 24), derive_seed(0, "data.train"))
    for step in (1, 2):
        rng = np.random.default_rng(derive_seed(0, "noise", step))
        corrupted = corrupt_for_training(objective_of(recipe), stream.take(7 * (step - 1), 7), rng)
        adam.zero_grad()
        (plain_torch.loss_and_bound(weights, recipe, 257, corrupted)[0] / (corrupted.clean.roles == 0).sum()).backward()
        found = norms("gradient_norm", {name: weight.grad for name, weight in weights.items()})
        before = {name: weight.detach().clone() for name, weight in weights.items()}
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.1)
        adam.step()
        found |= norms("weight_norm", weights) | norms(
            "update_norm", {name: weights[name] - before[name] for name in weights}
        )
        seen = defaultdict(list)
        for index, t in enumerate(corrupted.t.tolist()):
            tokens, roles = corrupted.noisy[index].tolist(), corrupted.noisy.roles_of(index).tolist()
            with torch.no_grad():
                plain_torch.last_hidden(weights, recipe, tokens, roles, t, partial(keep, seen))
        for name, values in seen.items():
            joined = torch.cat(values)
            found[name] = float(joined.max() if name.startswith("attention") else joined.square().mean().sqrt())
        yield found


@pytest.mark.parametrize("settings", [{"data.mode": "variable"}, slow({"data.mode": "fixed", "model.style": "llama"})])
def test_the_figures_are_plain_torchs(settings, data, tmp_path):
    train(tmp_path, data, BASE | settings)
    for line, expected in zip(metrics(tmp_path), plain_figures(small_recipe(BASE | settings), data), strict=True):
        assert len(expected) == 4 * 6 + 4
        assert figures(line) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("settings", [QWEN, GPT2 | {"objective.name": "causal"}, {"objective.block": 4}])
def test_the_largest_logit_is_among_those_that_attention_uses(settings):
    """With the identity as its values, attention returns its weights, and so shows which pairs it sees."""
    recipe = small_recipe(settings)
    network = random_network(recipe, 257)
    pack = objective_of(recipe).micro_batch(network, random_corrupted(recipe, 257, count=20), 3, CPU)
    size = len(pack.tokens)
    attend = next(iter(pack.attention.for_layers(network, pack.packing)))
    is_seen = attend(*[torch.zeros(size, 1, size)] * 2, torch.eye(size)[:, None])[:, 0] > 0
    generator = torch.Generator().manual_seed(0)
    for _ in range(10):
        query, key = torch.randn(size, 4, 8, generator=generator), torch.randn(size, 2, 8, generator=generator)
        logits = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) / 8**0.5
        largest = _largest_logit(query, key, _sight_of(pack, network.architecture.spec.causal))
        assert largest.item() == pytest.approx(logits[:, is_seen].max().item(), rel=1e-5)


MODELS = {"qwen": QWEN | {"optimizer.name": "muon", "model.base_width": 16}, "blocks": {"objective.block": 4}}
LAYOUTS = {
    "tp2-sequence": (2, {"parallel.tp": 2, "parallel.sequence": True}),
    "pp2-interleaved": (2, {"parallel.pp": 2, "parallel.interleave": 2}),
    "zero3": (2, {"parallel.zero": 3}),
    "dp3": (3, {}),
    "zero2": (2, {"parallel.zero": 2}),
    "tp2-pp2": (4, {"parallel.tp": 2, "parallel.pp": 2}),
    "pp2-offload": (2, {"parallel.pp": 2, "parallel.offload": True}),
    "tp2-zero3-offload": (4, {"parallel.tp": 2, "parallel.zero": 3, "parallel.offload": True}),
}


@pytest.fixture(scope="module")
def alone(data, tmp_path_factory):
    found = {}

    def lines_of(model):
        if model not in found:
            train(folder := tmp_path_factory.mktemp(model), data, BASE | MODELS[model])
            found[model] = metrics(folder)
        return found[model]

    return lines_of


@pytest.mark.parametrize(
    ("layout", "model"),
    [
        (layout, model) if model == "qwen" and number < 3 else slow(layout, model)
        for number, layout in enumerate(LAYOUTS)
        for model in MODELS
    ],
)
def test_every_layout_has_the_same_figures(layout, model, alone, data, tmp_path):
    ranks, keys = LAYOUTS[layout]
    train(tmp_path, data, BASE | MODELS[model] | keys, ranks)
    for line, expected in zip(metrics(tmp_path), alone(model), strict=True):
        assert figures(line) == pytest.approx(figures(expected), rel=2e-4)


def test_measuring_changes_no_run_and_forces_a_line(data, tmp_path):
    keys = {"model.dropout": 0.2, "log.every": 5, "eval.samples": 0}
    train(tmp_path / "with", data, keys | {"log.layers_every": 3})
    train(tmp_path / "without", data, keys | {"log.layers_every": "null"})
    lines = metrics(tmp_path / "with")
    assert [(line["step"], bool(figures(line))) for line in lines] == [(3, True), (5, False), (6, True)]
    (tmp_path / "with/metrics.jsonl").write_text((tmp_path / "with/metrics.jsonl").read_text().partition("\n")[2])
    assert_identical_runs(tmp_path / "with", tmp_path / "without")


class _BadBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        return gradient * math.nan


def _plant(fault):
    """In layer 2, from step 8 on."""
    take_step = loop.take_step
    forward = Attention.forward
    spoiled = set()

    def faulty_forward(attention, x, context):
        output = forward(attention, x, context)
        if attention not in spoiled:
            return output
        return output * math.inf if fault == "forward" else _BadBackward.apply(output)

    def step(run, plan):
        if plan.step == 8 and fault in ("forward", "backward"):
            for network in run.engine.networks:
                spoiled.update(block.attention.branch for name, block in network.block["layers"].items() if name == "2")
        elif plan.step == 8:
            for shard in run.engine.state.shards(WEIGHTS, with_replicas=True):
                if shard.name == "block.layers.2.attention.branch.qkv.weight":
                    shard.values.mul_(math.nan if fault == "weights" else 6)
            run.engine.state.refresh_live_weights()
        return take_step(run, plan)

    Attention.forward = faulty_forward
    loop.take_step = step


FAULTY = BASE | {"train.steps": 10, "log.layers_every": 2, "checkpoint.every": 1, "checkpoint.keep": 9}
FAULTY |= {"train.max_bad_steps": 2, "data.mode": "fixed"}


@pytest.mark.parametrize(
    ("fault", "layout", "finding"),
    [
        ("forward", "pp2-interleaved", "the size of its output"),
        ("backward", "zero3", "the norm of its gradient"),
        ("weights", None, "the norm of its weights"),
        slow("backward", None, "the norm of its gradient"),
        slow("backward", "tp2-pp2", "the norm of its gradient"),
        slow("backward", "zero2", "the norm of its gradient"),
        slow("forward", "tp2-sequence", "the size of its output"),
    ],
)
def test_the_last_words_and_the_status_name_the_layer_and_the_checkpoint(fault, layout, finding, data, tmp_path, did):
    ranks, keys = LAYOUTS.get(layout, (1, {}))
    log = train(tmp_path, data, FAULTY | keys | {"log.layers_every": 3}, ranks, 2, partial(_plant, fault)).stderr
    checkpoint = tmp_path / "checkpoints/step-00000006"
    named = f"layer 2 went wrong first, at step 8: {finding} was not finite; go back to {checkpoint}"
    assert named in log.partition("error: ")[2]
    assert named in did("status", tmp_path).out


def test_a_layer_whose_logits_jump_is_named_while_the_run_goes_on(data, tmp_path, did):
    keys = {"checkpoint.keep": 2, "checkpoint.mirror": tmp_path / "mirror"}
    tmp_path /= "run"
    log = train(tmp_path, data, FAULTY | keys, prelude=partial(_plant, "logits")).stderr
    assert log.count("warning: layer 2 went wrong first, at step 8: its largest attention logit rose to") == 1
    assert re.search(r"layers +layer 2 went wrong first, at step 8.*step-00000006", did("status", tmp_path).out)
    for place in (tmp_path, keys["checkpoint.mirror"]):
        assert sorted(int(folder.name[5:]) for folder in place.glob("checkpoints/step-*")) == [6, 9, 10]


def test_a_fault_ends_with_the_first_sound_reading_and_slow_growth_counts_only_when_huge():
    def watch(*logits):
        lines = (
            {"step": step, "weight_norm/layer-0": 1, "attention_logit/layer-0": logit}
            for step, logit in enumerate(logits, 1)
        )
        return LayerWatch(lines).fault

    assert watch(1, 30, 40, 50) is None
    assert watch(5, 5, 5, 99, 99)[2:] == (4, 3)
    assert watch(5, 5, 5, 99, 6) is None
    assert watch(5, 5, 5, *[99] * 30) is None  # the run has lived with it
    assert watch(5, 5, 5, *[None] * 30).step == 4
    assert watch(*(3**power for power in range(9))) is None
    assert watch(*(3**power for power in range(11))).step == 10
    assert watch(2e4, 2e4, 2e4) is None  # as some pretrained models have
