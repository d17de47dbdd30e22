import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest
import torch

from did_megatron.core.batch import FREE
from did_megatron.data_pipeline.sequences import Batch, Body
from did_megatron.optim.lr_schedule import learning_rate
from did_megatron.parallel.load_balancing import balance, count_groups, filler_for
from did_megatron.recipes.loading import load_recipe
from did_megatron.recipes.schema import OptimizerSettings
from did_megatron.recipes.yaml_files import shipped_names
from did_megatron.training.batch_planner import BatchPlanner
from did_megatron.training.corruption import corrupt_for_training, corrupt_share
from helpers import UNSET, assert_identical_runs, curve, objective_of, small_recipe, train


def test_every_sequence_is_assigned_once_and_within_budget():
    rng = np.random.default_rng(0)
    for _ in range(300):
        lengths = rng.integers(1, rng.integers(2, 200), rng.integers(1, 80))
        ranks = int(rng.integers(1, 9))
        budget = int(rng.integers(1, 600))
        assignments = balance(lengths, lengths + lengths**2 / 50, ranks, budget)
        batches = [members for micro_batches in assignments for members in micro_batches]
        assert len(assignments) == ranks
        assert len({len(micro_batches) for micro_batches in assignments}) == 1
        assert sorted(index for members in batches for index in members) == list(range(len(lengths)))
        assert all(lengths[members].sum() <= budget or len(members) == 1 for members in batches)


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_a_full_size_batch_is_balanced_with_little_filler(ranks):
    lengths = 1 + np.random.default_rng(0).binomial(1023, (np.arange(512) + 0.5) / 512)
    costs = lengths + lengths**2 / 4608
    assignments = balance(lengths, costs, ranks, 16_384)
    loads = [sum(costs[members].sum() for members in micro_batches) for micro_batches in assignments]
    sizes = [int(lengths[members].sum()) for micro_batches in assignments for members in micro_batches]
    assert max(loads) < 1.01 * min(loads)
    assert min(sizes) > 0.6 * 16_384
    assert all(filler_for(size, 1024) < 0.02 * size for size in sizes)
    assert len({size + filler_for(size, 1024) for size in sizes}) <= 4


@pytest.mark.parametrize("name", [name for name in shipped_names() if name != "7b"])  # which takes 8 or more
def test_a_shipped_recipe_takes_as_many_passes_at_every_step(name):
    recipe = load_recipe(name, ["data.train=unused"])
    length = recipe.data.seq_len
    budget = recipe.train.micro_batch_tokens
    count = recipe.train.batch_size or max(1, recipe.train.batch_tokens // length)
    clean = Batch(np.ones(count * length, np.int64), np.arange(count + 1) * length, np.zeros(count, np.int64))
    for seed in range(8):
        rng = np.random.default_rng(seed)
        kept = corrupt_for_training(objective_of(recipe), clean, rng).noisy.lengths
        costs = objective_of(recipe, 257).architecture.layer_flops(kept)
        mean = count * length * objective_of(recipe).read_share(length)
        for ranks in (8, 16, 64):
            assert len(balance(kept, costs, ranks, budget)[0]) == np.ceil(mean / ranks / budget), ranks


@pytest.mark.parametrize("pinned", [0, 0.5])
@pytest.mark.parametrize(
    "objective",
    [
        *({"name": name} for name in ("did", "masked", "ilm", "causal")),
        {"length_fraction": 0.5},
        {"block": 5, "lean": 0.2, "block_draws": 2},
    ],
)
def test_in_a_groups_share_each_sequence_has_the_noise_that_it_has_in_the_whole(objective, pinned):
    keys = {f"objective.{leaf}": value for leaf, value in (objective | {"pinned_fraction": pinned}).items()}
    objective = objective_of(small_recipe(keys))
    for seed in range(20):
        rng = np.random.default_rng(seed)
        lengths = rng.integers(0, 24, rng.integers(1, 30))
        groups = int(rng.integers(2, 9))
        bodies = [Body(rng.integers(0, 256, n, np.uint16), int(rng.integers(n + 1)) * (seed % 2)) for n in lengths]
        whole = corrupt_for_training(objective, Batch.after(256, bodies), np.random.default_rng(seed))
        shares = [corrupt_share(objective, bodies, 256, np.random.default_rng(seed), n, groups) for n in range(groups)]
        assert sorted(index for share in shares for index in share.members) == list(range(len(bodies)))
        for members, corrupted, free_tokens in shares:
            np.testing.assert_equal(asdict(corrupted), asdict(whole.select(members)))
            assert free_tokens == (whole.clean.roles == FREE).sum()


def test_groups_have_nearly_equal_work_and_an_objective_with_its_own_noise_has_one():
    recipe = load_recipe("1.1b", ["data.train=unused"])
    objective = objective_of(recipe)
    bodies = [Body(np.ones(2047, np.uint16), 0)] * 2048
    groups = count_groups(recipe, objective, 2**22, 512)
    assert groups == 8
    shares = (corrupt_share(objective, bodies, 0, np.random.default_rng(0), group, groups) for group in range(groups))
    loads = [objective.architecture.layer_flops(share.corrupted.noisy.lengths).sum() for share in shares]
    assert max(loads) < 1.005 * min(loads)

    class Own(type(objective)):
        def corrupt(self, clean, t, rng):
            return super().corrupt(clean, rng.permutation(t), rng)

    assert count_groups(recipe, Own.of(recipe, 257, 256), 2**22, 512) == 1


def test_a_ramped_batch_grows_and_the_run_keeps_its_tokens_and_resumes(data, tmp_path):
    settings = {"data.mode": "fixed", "train.batch_size": 32, "train.batch_ramp": 4, "checkpoint.every": 2}
    settings |= {"train.steps": UNSET, "train.tokens": 24 * 122, "optimizer.warmup_steps": 0}
    settings |= {"optimizer.schedule": "wsd", "optimizer.decay_fraction": 1, "optimizer.final_lr_ratio": 0}
    train(tmp_path / "run", data, settings)
    sequences, rates = (curve(tmp_path / "run", ("clean_tokens", "lr")) / [24, small_recipe({}).optimizer.lr]).T
    assert np.diff(sequences, prepend=0).tolist() == [4, 11, 18, 25, 32, 32]
    assert rates == pytest.approx([*(1 - sequences[:-1] / 128), 0])
    shutil.copytree(tmp_path / "run", tmp_path / "resumed", ignore=shutil.ignore_patterns("step-*[46]"))
    assert "resuming from step 2" in train(tmp_path / "resumed", data, settings).stderr
    assert_identical_runs(tmp_path / "resumed", tmp_path / "run")


def _report_thread_counts():
    torch.set_num_threads(2)
    plan = BatchPlanner.plan

    def reporting(*arguments):
        with ThreadPoolExecutor(1) as later:  # as autograd's thread for a GPU starts during the first step
            counts = torch.get_num_threads(), later.submit(torch.get_num_threads).result()
        os.write(2, f"threads: {counts}\n".encode())
        return plan(*arguments)

    BatchPlanner.plan = reporting


def test_the_planner_limits_its_own_thread_and_no_later_one(data, tmp_path):
    assert train(tmp_path, data, {"train.steps": 2}, prelude=_report_thread_counts).stderr.count("threads: (1, 2)") == 2


def test_filler_is_never_empty_or_longer_than_attention_allows():
    assert all(1 <= filler_for(tokens, 24) <= 24 for tokens in range(0, 50_000, 7))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [1, 2, 2, 2, 2, 2]),
        ("cosine", [1, 2, 1.25 + 0.75 / 2**0.5, 1.25, 1.25 - 0.75 / 2**0.5, 0.5]),
        ("wsd", [1, 2, 2, 1.5, 1, 0.5]),
    ],
)
def test_learning_rates(schedule, expected):
    settings = OptimizerSettings(lr=2, schedule=schedule, warmup_steps=2, final_lr_ratio=0.25, decay_fraction=0.5)
    assert [learning_rate(settings, step, 6) for step in range(1, 7)] == pytest.approx(expected)
    assert [learning_rate(settings, steps, steps) for steps in (1, 2)] == [1, 2]
