"""The fit of a scaling law, on points from a known one, and the plans that use it."""

import itertools
import json
import re

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from did_megatron.errors import InputError
from did_megatron.recipes.loading import load_recipe
from did_megatron.scaling_laws.ladder import Ladder, LadderArm
from did_megatron.scaling_laws.law import Point, Undetermined, fit_law
from did_megatron.scaling_laws.shapes import resized
from helpers import prepared

SIZES = [2e7, 5e7, 1.2e8, 3e8, 7e8]
TOKENS = [2e9, 4e9, 8e9, 1.6e10, 3.2e10]


def truth(parameters, tokens):
    """Hoffmann et al.'s."""
    return 1.69 + 406.4 / parameters**0.34 + 410.7 / tokens**0.28


def points(pairs=None, law=truth, noise=0.0, seed=0):
    rng = np.random.default_rng(seed)
    return [
        Point(run="", parameters=n, tokens=d, flops=3 * n * d, bound=law(n, d) * (1 + noise * rng.normal()))
        for n, d in (itertools.product(SIZES, TOKENS) if pairs is None else pairs)
    ]


def test_a_known_law_and_its_best_size_are_found():
    fit = fit_law(points())
    assert fit.law == pytest.approx((1.69, 406.4, 0.34, 410.7, 0.28), rel=1e-3)
    searched = minimize_scalar(lambda log: truth(np.exp(log), 1e21 / 3 / np.exp(log)), (15, 25))
    best = fit.optimum(1e21)
    assert best.parameters.value == pytest.approx(np.exp(searched.x), rel=1e-3)
    assert (3 * best.parameters.value * best.tokens.value, best.bound.value) == pytest.approx(
        (1e21, searched.fun), rel=1e-4
    )


@pytest.mark.slow
def test_most_intervals_cover_the_truth():
    bounds = [fit_law(points(noise=0.002, seed=seed)).bound(2e9, 1e11) for seed in range(30)]
    assert 22 <= sum(bound.low < truth(2e9, 1e11) < bound.high for bound in bounds) <= 30
    assert all(bound.high < 1.03 * bound.low for bound in bounds)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([], "need at least 8 runs, and there are 0"),
        (points(itertools.product(SIZES[:2], TOKENS)), "needs 3 sizes"),
        (points(itertools.product([1e8, 1.05e8, 1.1e8], TOKENS)), "needs 3 sizes"),
        (points(itertools.product(SIZES, TOKENS[:2])), "needs 3 numbers of tokens"),
        (points([(n, 20 * n) for n in SIZES] * 2), "size and tokens change together"),
        (points([(n, 1e18 // n) for n in SIZES] * 2), "size and tokens change together"),
        (points(law=lambda n, d: truth(1e8, d), noise=0.002), "falls with size by no more than its noise"),
        (points(law=lambda n, d: truth(n, 1e10) + d / 1e12), "falls with tokens by no more than its noise"),
        (points(law=lambda n, d: 9 if (n, d) == (3e8, 8e9) else truth(n, d)), "follow no power law"),
    ],
)
def test_points_that_determine_nothing_are_refused(given, cause):
    with pytest.raises(Undetermined, match=cause):
        fit_law(given)


def test_a_noisy_fit_predicts_nearby_and_refuses_far_out():
    fit = fit_law(points(noise=0.015, seed=1))
    assert fit.bound(1e9, 4e10).value == pytest.approx(truth(1e9, 4e10), rel=0.03)
    with pytest.raises(Undetermined, match="so far out"):
        fit.optimum(1e28)


def test_a_resized_model_keeps_its_heads_size_and_its_rate():
    recipe = load_recipe("7b", ["data.train=."])
    for width, expected in [(1024, (8, 2, 3328)), (768, (6, 3, 2496)), (4096, (32, 8, 13312))]:
        model = resized(recipe, width, 4).model
        assert (model.heads, model.kv_heads, model.mlp_width) == expected
        assert (model.head_size, model.base_width, model.layers) == (128, 4096, 4)
    with pytest.raises(InputError, match="a multiple of 128"):
        resized(recipe, 1000, 4)


@pytest.fixture(scope="module")
def ladder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ladder")
    common = {"facts": None, "metric": "bound", "points": points(), "checks": []}
    arms = {
        "did": LadderArm(recipe=load_recipe("1.1b", ["data.train=."]), fit=fit_law(points()), **common),
        "masked": LadderArm(recipe=load_recipe("smdm-1.1b", ["data.train=."]), refusal="it is too short", **common),
    }
    Ladder(arms=arms, unfinished=[], budgets=()).write(folder)
    return folder


@pytest.fixture
def plan(did):
    return lambda *words: json.loads(did("plan", *words, "--json").out)


@pytest.mark.parametrize("recipe", ["1.1b", "7b"])
def test_hours_buy_the_length_that_takes_them(recipe, plan):
    bought = plan(recipe, "--gpus", 64, "--hours", 72)
    assert plan(recipe, "--gpus", 64, f"train.tokens={bought['tokens']}")["gpu_hours"] == pytest.approx(
        64 * 72, rel=1e-4
    )


def test_the_proposed_size_fills_the_hours_and_beats_its_neighbours(ladder, plan, did):
    budget = ("1.1b", "--gpus", 64, "--hours", 24, "--ladder", ladder)
    figures = plan(*budget)
    weights = figures["paper_flops"] / 6 / figures["kept_tokens"]
    assert figures["predicted_bound"][0] == pytest.approx(truth(weights, figures["tokens"]), rel=1e-3)
    assert figures["warnings"] == []

    keys = re.search(r"best size .*\n +(.*)", did("plan", *budget).out)[1].split()
    proposed = plan("1.1b", *keys, "--gpus", 64, "--ladder", ladder)
    assert proposed["gpu_hours"] == pytest.approx(64 * 24, rel=1e-3)
    assert proposed["reserved_gib"] < 79
    assert proposed["predicted_bound"] == pytest.approx(figures["proposal"]["bound"])
    searched = minimize_scalar(lambda log: truth(np.exp(log), proposed["paper_flops"] / 3 / np.exp(log)), (15, 25))
    assert figures["proposal"]["parameters"] == pytest.approx(np.exp(searched.x), rel=0.35)
    assert proposed["predicted_bound"][0] < figures["predicted_bound"][0]


def test_a_plan_says_where_the_ladder_does_not_reach(ladder, plan, did, tmp_path):
    figures = plan("smdm-1.1b", "--hours", 1, "--ladder", ladder)
    assert (figures["predicted_bound"], figures["proposal"]) == (None, None)
    assert figures["warnings"] == ["the ladder predicts no bound for this model, since it is too short"]
    warnings = "\n".join(plan("1.1b-fast", "train.flops=1e23", "--ladder", ladder)["warnings"])
    assert "other values of model.short_conv, objective.weighting, optimizer.name," in warnings
    assert "1.5e+03 times the FLOPs of the ladder's largest" in warnings
    for words, message in [
        (("ilm-small", "--ladder", ladder), "no arm with this recipe's objective, ilm; it has did, masked"),
        (("1.1b", "--ladder", ladder, "--arm", "masked"), "--arm must name an arm with this recipe's objective: did"),
        (("1.1b", "--ladder", tmp_path), "has no ladder.json"),
        (("1.1b", "--arm", "did"), "--arm goes with --ladder"),
        (("1.1b", "--hours", "1e-5"), "is less than one step"),
        (("1.1b", "--hours", "nan"), "--hours nan"),
    ]:
        assert message in did("plan", *words, status=2).err


@pytest.mark.parametrize(
    ("keys", "examples", "cut", "split"),
    [
        (["data.long_documents=split"], 4, 0, 16 / 21),
        (["data.long_documents=truncate"], 2, 9 / 21, 0),
        (["data.mode=fixed", "data.long_documents=truncate"], 3, 2 / 23, 16 / 21),
    ],
)
def test_epochs_and_the_shares_that_are_cut_off_or_split(keys, examples, cut, split, plan, tmp_path):
    data = prepared(tmp_path / "data", ["x" * 16, "x" * 5])
    (use,) = plan("tiny", f"data.train={data}", "data.seq_len=8", "train.batch_size=6", "train.steps=10", *keys)["data"]
    assert (use["epochs"], use["cut_share"], use["split_share"]) == pytest.approx((60 / examples, cut, split))


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ("train.epochs=3 objective.name=causal", None),
        ("train.epochs=10 objective.name=causal", "past about 4,"),
        ("train.epochs=10", None),
        ("train.epochs=10 model.width=64", "more parameters than that has tokens (100,000)"),
        ("train.epochs=200", "past about 100,"),
    ],
)
def test_repeats_that_may_overfit_get_a_warning(keys, warning, plan, tmp_path):
    data = prepared(tmp_path / "data", ["x" * 50] * 2000)
    warnings = plan("tiny", f"data.train={data}", "model.width=8", *keys.split())["warnings"]
    assert [warning in line for line in warnings] == [True] * bool(warning)
