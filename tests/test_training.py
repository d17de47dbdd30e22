"""Whole runs through Megatron's schedule and DeepSpeed."""

import math
import re
from collections import Counter

import numpy as np
import pytest
import torch

import did_megatron
import plain_torch
from did_megatron.core.model import Transformer
from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.stream import Stream
from did_megatron.initialization import initialize_weights
from did_megatron.launchers.demo_text import sentences
from did_megatron.ops.kernels import Kernels
from did_megatron.training.corruption import corrupt_for_training
from helpers import assert_near, curve, evaluate, metrics, objective_of, prepared, saved, slow, small_recipe, train


def plain_training(recipe, data):
    """Five steps of plain AdamW or Muon in float64, from the run's initial weights and on its batches."""
    network = Transformer(objective_of(recipe, 257).architecture, Kernels())
    initialize_weights(network, 0)
    weights = {
        name: weight[:257].detach().requires_grad_() for name, weight in plain_torch.float64_weights(network).items()
    }
    average = {name: weight.detach().clone() for name, weight in weights.items()}
    groups = [{"params": [weight], "weight_decay": 0.5 * (weight.dim() > 1)} for weight in weights.values()]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), eps=1e-4)
    momenta = {}
    stream = Stream(str(data), Cutting(recipe.data.mode, 24), derive_seed(0, "data.train"))
    rows = []
    for step, lr, decay in zip(range(1, 6), [1e-3] + [2e-3] * 4, [2 / 11, 3 / 12, 0.3, 0.3, 0.3], strict=True):
        rng = np.random.default_rng(derive_seed(0, "noise", step))
        corrupted = corrupt_for_training(objective_of(recipe), stream.take(7 * (step - 1), 7), rng)
        loss, bound = (
            nats / (corrupted.clean.roles == 0).sum()
            for nats in plain_torch.loss_and_bound(weights, recipe, 257, corrupted)
        )
        adam.zero_grad()
        loss.backward()
        rows.append([step, loss.item(), bound.item(), torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).item(), lr])
        for group in adam.param_groups:
            group["lr"] = lr
        if recipe.optimizer.name == "muon":  # which leaves AdamW no gradient for these
            matrices = {name: weight for name, weight in weights.items() if ".branch." in name and weight.dim() > 1}
            plain_torch.muon_step(matrices, momenta, recipe.model, lr, 0.5)
        adam.step()
        average = {name: decay * average[name] + (1 - decay) * weight.detach() for name, weight in weights.items()}
    return np.array(rows), weights, average


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({"data.mode": "variable"}, 1),
        ({"data.mode": "fixed", "objective.weighting": "simple", "train.micro_batch_tokens": 30}, 1),
        slow({"data.mode": "variable", "model.style": "llama", "train.micro_batch_tokens": 20}, 2),
        slow({"data.mode": "fixed", "train.activation_checkpointing": "true"}, 3),
        slow({"data.mode": "fixed", "optimizer.name": "muon"}, 1),
        ({"data.mode": "variable", "model.style": "llama", "optimizer.name": "muon"}, 2),
    ],
)
def test_training_equals_plain_torch(settings, ranks, data, tmp_path):
    # A large epsilon, or Adam would blow rounding errors in tiny gradients up to whole steps.
    settings |= {"train.steps": 5, "optimizer.eps": 1e-4, "optimizer.weight_decay": 0.5, "train.ema_decay": 0.3}
    train(tmp_path, data, settings, ranks)
    rows, weights, average = plain_training(small_recipe(settings), data)
    assert curve(tmp_path, ("step", "loss", "bound", "grad_norm", "lr")) == pytest.approx(rows, rel=1e-5)
    assert_near(saved(tmp_path, "weights"), weights, 1e-4)
    assert_near(saved(tmp_path, "ema"), average, 1e-4)


@pytest.mark.slow
def test_validation_does_not_depend_on_ranks_or_disturb_training(finished_run, data, tmp_path):
    train(tmp_path, data, {"data.valid": data, "eval.every": 2, "train.micro_batch_tokens": 30}, ranks=2)
    assert curve(tmp_path) == pytest.approx(curve(finished_run), rel=1e-5)
    assert [line["step"] for line in metrics(tmp_path) if "valid_bound" in line] == [2, 4, 6]
    assert metrics(tmp_path)[-1]["valid_bound"] == pytest.approx(metrics(finished_run)[-1]["valid_bound"], rel=1e-5)


@pytest.mark.parametrize("precision", ["fp32", slow("bf16")])
def test_a_rank_may_have_no_sequence(precision, data, tmp_path):
    settings = {"train.batch_size": 1, "train.steps": 3, "train.precision": precision}
    train(tmp_path / "one", data, settings)
    train(tmp_path / "two", data, settings, ranks=2)
    assert curve(tmp_path / "two") == pytest.approx(curve(tmp_path / "one"), rel=1e-5 if precision == "fp32" else 0.02)


def test_a_run_may_be_given_in_flops_and_its_batch_in_tokens(data, tmp_path):
    # 2 layers of 4 x 32^2 + 2 x 32 x 128 + 6 x 32 x 8 weights: 82,944 FLOPs a token, so 4.5 steps of 200 tokens.
    train(tmp_path, data, {"train.batch_tokens": 200, "train.flops": 82_944 * 900}, ranks=2)
    tokens = np.diff([0, *(line["clean_tokens"] for line in metrics(tmp_path))])
    assert len(tokens) == 5
    assert abs(tokens - 200).max() <= 12  # half of the longest sequence
    assert all(0 <= line["imbalance"] < 0.3 for line in metrics(tmp_path))


@pytest.mark.slow
def test_tiny_learns_a_small_language_with_its_prompts_and_blanks(tmp_path):
    language = {"a": 2, "cat": 5, "cart": 3, "dog": 6, "dogsbody": 4}
    shards = prepared(tmp_path / "shards", [text for text, count in language.items() for _ in range(count)])
    settings = {"train.steps": 1200, "train.batch_size": 64, "optimizer.warmup_steps": 20, "log.every": 600}
    train(tmp_path / "run", shards, settings | {"optimizer.lr": 0.005, "optimizer.schedule": "cosine"})
    report = evaluate(tmp_path / "run", "--data", shards, "--draws", 1000).report
    entropy = -sum(count * math.log(count / 20) for count in language.values())
    assert 1 < report["nats_per_token"] * report["tokens"] / entropy < 1.25

    model = did_megatron.load(tmp_path / "run")
    for template in ("___", "dog___", "___a___"):
        wanted = {text: count for text, count in language.items() if re.fullmatch(template.replace("___", ".*"), text)}
        seen = Counter(sample.text for sample in model.infill(template, 1000, steps=32, seed=0))
        # Blanks are not equally likely to fall on every text, so only the plain samples have the language's shares.
        assert sum(seen[text] for text in wanted) > 0.85 * 1000
        if template == "___":
            assert sum(max(0, count / 20 - seen[text] / 1000) for text, count in wanted.items()) < 0.15


def test_tiny_learns_more_than_letter_frequencies(tmp_path):
    texts = {"train": sentences()[100:], "valid": sentences()[:100]}
    for name, part in texts.items():
        prepared(tmp_path / name, part)
    settings = {"data.mode": "fixed", "train.steps": 500, "train.batch_size": 48, "optimizer.warmup_steps": 20}
    settings |= {"data.valid": tmp_path / "valid", "eval.sequences": 4000, "objective.pinned_fraction": 0}
    train(tmp_path / "run", tmp_path / "train", settings | {"log.every": 100})

    seen, held_out = (Counter("".join(part).encode()) for part in texts.values())
    unigram = -sum(n * math.log((seen[byte] + 1) / seen.total()) for byte, n in held_out.items()) / held_out.total()
    last = metrics(tmp_path / "run")[-1]
    assert 1.5 < last["valid_bound"] < unigram - 3 * last["valid_stderr"]
