"""Subclasses of DID and Masked, and samplers that are chosen apart from a model."""

import io
import json
import math
import threading
from collections import Counter

import numpy as np
import pytest
import torch

import did_megatron
from did_megatron.checkpoints.weights import find_weights
from did_megatron.extend import Masked, Sampler
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.pretrained import Model
from did_megatron.parallel.load_balancing import count_groups
from examples.confident_first import ConfidentFirst
from helpers import (
    CPU,
    assert_identical_runs,
    evaluate,
    loss_and_gradients,
    metrics,
    objective_of,
    random_corrupted,
    random_network,
    slow,
    small_recipe,
    start_of,
    train,
    train_each,
)
from outside import OnlyZ
from test_true_score import LANGUAGES, LETTERS, Oracle

POWER = "examples.power_schedule:PowerSchedule"
QUIET = {"train.steps": 3, "eval.samples": 0}


@pytest.mark.parametrize(
    ("name", "subclass", "keys"),
    [
        ("did", "Same", {"objective.right_token": True, "objective.prior_length": 9}),
        ("did", "Same", {"data.mode": "fixed"}),
        slow("masked", "SameMasked", {"objective.shift": True}),
    ],
)
@pytest.mark.parametrize("ranks", [2, slow(1)])
def test_a_subclass_that_changes_nothing_trains_bit_for_bit_the_same(name, subclass, keys, ranks, data, tmp_path):
    train(tmp_path / "plain", data, QUIET | keys | {"objective.name": name}, ranks)
    train(tmp_path / "subclass", data, QUIET | keys | {"objective.name": f"outside:{subclass}"}, ranks)
    assert_identical_runs(tmp_path / "subclass", tmp_path / "plain")


def test_a_variant_takes_dids_weights_as_they_are_and_gives_them_back(finished_run, data, tmp_path):
    still = {"train.steps": 1, "optimizer.lr": 1e-12, "eval.samples": 0, "data.valid": data}
    train_each(
        [
            (tmp_path / "same", data, still | {"run.init_from": finished_run, "objective.name": "outside:Same"}),
            (tmp_path / "back", data, still | {"run.init_from": tmp_path / "same"}),
        ]
    )
    bounds = [metrics(run)[-1]["valid_bound"] for run in (finished_run, tmp_path / "same", tmp_path / "back")]
    assert bounds[1:] == pytest.approx(bounds[:1] * 2, rel=1e-6)
    from_variant = {"run.init_from": tmp_path / "same"}
    assert not start_of(tmp_path / "power", data, from_variant | {"objective.name": POWER}).converts
    assert start_of(tmp_path / "wider", data, from_variant | {"objective.name": "outside:Wider"}).converts
    assert start_of(tmp_path / "masked", data, from_variant | {"objective.name": "masked"}).inputs.objective.shift


@pytest.mark.parametrize(
    ("keys", "weight"),
    [
        ({}, lambda t: 1 / t),
        ({"objective.schedule": "cosine"}, lambda t: np.pi / 2 / np.tan(t * np.pi / 4)),
        ({"objective.name": POWER, "objective.power": 2.5}, lambda t: 2.5 / t),
    ],
)
def test_the_weight_and_the_inverse_follow_from_the_noise_level(keys, weight):
    objective, t = objective_of(small_recipe(keys)), np.array([1e-12, 1e-3, 0.3, 0.999, 1])
    assert objective.elbo_weight(t) == pytest.approx(weight(t), rel=1e-8)
    assert objective.time_at(objective.noise_level(t)) == pytest.approx(t, abs=1e-14)


def test_a_schedule_that_would_give_no_bound_is_refused():
    with pytest.raises(ValueError, match="must rise from 0 at t = 0 to 1 at t = 1"):
        objective_of(small_recipe({"objective.name": "outside:NeverWhole"}))


def test_a_variant_with_its_own_draws_is_corrupted_whole_on_every_rank():
    def groups(name):
        recipe = small_recipe({"objective.name": name})
        return count_groups(recipe, objective_of(recipe), 1e7, 4)

    assert [groups(name) for name in ("did", POWER, "outside:OwnNoise")] == [4, 4, 1]


def test_the_n_ratios_order_suits_targets():
    recipe = small_recipe({})
    corrupted, network = random_corrupted(recipe, 7), random_network(recipe, 7)
    targets = objective_of(recipe, 7).targets(corrupted, network, CPU)
    assert ((targets.rows.diff() == 0) & (targets.tokens.diff() < 0)).any()
    assert loss_and_gradients(network, recipe, corrupted)[0].total.isfinite()


def _with_the_true_score(mode, keys):
    objective = objective_of(small_recipe({"data.mode": mode} | keys))
    return Model(InferenceModel(Oracle(mode), objective, LETTERS))


def test_the_example_schedule_has_a_tight_bound_and_the_right_samples():
    model = _with_the_true_score("variable", {"objective.name": POWER})
    score = model.score("baa", draws=2000)
    assert score.log_prob == pytest.approx(math.log(0.3), abs=3 * score.stderr + 1e-3)
    assert score.stderr < 0.1
    seen = Counter(one.text for one in model.generate(1500, steps=128, grid="adaptive", seed=0))
    assert sum(abs(seen[text] / 1500 - chance) for text, chance in LANGUAGES["variable"].items()) < 0.15


def test_the_example_sampler_writes_the_language_and_prefers_its_likely_texts():
    model = _with_the_true_score("fixed", {})
    seen = Counter(one.text for one in model.generate(300, steps=64, seed=0, sampler=ConfidentFirst))
    assert sum(seen[text] for text in LANGUAGES["fixed"]) > 270
    likeliest = max(LANGUAGES["fixed"], key=LANGUAGES["fixed"].get)
    assert seen.most_common(1)[0][0] == likeliest


def test_the_example_sampler_fills_only_blanks_and_does_not_depend_on_the_batch(finished_run):
    model = did_megatron.load(finished_run, sampler="examples.confident_first:ConfidentFirst")
    three = model.infill("A___B___", 3, seed=1, steps=6, max_tokens=5)
    assert all(one.tokens[0] == ord("A") and len(one.tokens) <= 7 for one in three)
    assert three[0].tokens == model.infill("A___B___", seed=1, steps=6, max_tokens=5)[0].tokens
    assert three != model.infill("A___B___", 3, seed=1, steps=6, max_tokens=5, sampler=Sampler)


def test_insert_keeps_to_the_room_and_takes_gaps_in_any_order(finished_run):
    (one,) = did_megatron.load(finished_run).infill("a___b___c", max_tokens=5, sampler=OnlyZ)
    assert (one.text.replace("z", ""), one.text.count("z"), one.text[-1]) == ("abc", 5, "c")


class _AtMost(Sampler):
    def __init__(self, steps):
        self.steps = steps

    def finished(self, state):
        return state.step > self.steps


def test_an_instance_brings_its_options_and_falls_back_on_the_default_step(finished_run):
    model = did_megatron.load(finished_run)
    (whole,), (early,) = (model.generate(seed=0, steps=8, **more) for more in ({}, {"sampler": _AtMost(4)}))
    assert early.tokens == [token for token, step in zip(whole.tokens, whole.steps, strict=True) if step <= 4]
    assert 0 < len(early.tokens) < len(whole.tokens)


class _IntoClosedGaps(Sampler):
    def step(self, network, state, next_t):
        state.insert(torch.tensor([0]), torch.tensor([5]))


class _OverThePrompt(Sampler):
    def step(self, network, state, next_t):
        state.write(torch.tensor([1]), 5)


class _Silent(Sampler):
    def step(self, network, state, next_t):
        pass


class _Stuck(Sampler):
    def step(self, network, state, next_t):
        return state.t


class _ForMasks(Sampler):
    fits = Masked


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (_IntoClosedGaps, "only into open gaps"),
        (_OverThePrompt, "only over free tokens"),
        (_Silent, "must return the time"),
        (_Stuck, "its sampler is stuck"),
        (_ForMasks, "fits only Masked and its subclasses, and this model is did"),
        ("outside:Same", "is not a subclass of did_megatron.extend.Sampler"),
        ("nowhere:Sampler", "No module named 'nowhere'"),
        ("confident", "should be module:Class"),
    ],
)
def test_a_samplers_mistake_is_named(sampler, message, finished_run):
    with pytest.raises(ValueError, match=message):
        did_megatron.load(finished_run).generate(prompt="ab", steps=2, sampler=sampler)


def test_sample_and_chat_take_a_sampler(finished_run, did, monkeypatch):
    options = "--sampler", "outside:OnlyZ", "--max-tokens", 3
    assert json.loads(did("sample", finished_run, "-n", 1, "--json", *options).out)["text"] == "zzz"
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
    assert did("chat", finished_run, *options).out.strip() == "zzz"


def test_eval_takes_a_sampler_and_keeps_its_results_apart(run_copy, data, did, tmp_path):
    options = "--samples", 2, "--judge", "none", "--max-tokens", 3
    plain, ours = (evaluate(run_copy, *options, *more).report for more in ((), ("--sampler", "outside:OnlyZ")))
    assert ours["name"] != plain["name"] and ours["settings"]["sampling"]["sampler"] == "outside:OnlyZ"
    assert sum('"zzz"' in path.read_text() for path in run_copy.rglob("*samples.jsonl")) == 1
    did("export", run_copy, "--out", tmp_path / "export")
    assert "OnlyZ" in (tmp_path / "export/README.md").read_text()
    assert "--sampler goes with" in evaluate(run_copy, "--data", data, "--sampler", "outside:OnlyZ", status=2).stderr


def test_serve_takes_a_sampler_and_a_request_cannot_name_one(finished_run, did, monkeypatch):
    from did_megatron.serving.server import DrainingServer
    from small_servers import Server

    replies, run = [], DrainingServer.run

    def serve_two_requests(self, sockets):
        thread = threading.Thread(target=run, args=(self, sockets))
        thread.start()
        server, body = Server(sockets[0].getsockname()[1]), {"prompt": "a", "max_tokens": 3}
        replies.extend(server.ask("/v1/completions", body | more) for more in ({}, {"sampler": "outside:Same"}))
        self.should_exit = True
        thread.join()

    monkeypatch.setattr(DrainingServer, "run", serve_two_requests)
    monkeypatch.setattr("gc.freeze", lambda: None)
    did("serve", finished_run, "--port", 0, "--sampler", "outside:OnlyZ")
    assert (replies[0][1]["choices"][0]["text"], replies[1][0]) == ("zzz", 400)


def test_an_export_of_a_variant_records_its_family(data, tmp_path, did):
    train(tmp_path / "run", data, QUIET | {"objective.name": POWER, "train.steps": 1})
    did("export", tmp_path / "run", "--out", tmp_path / "export", "--trust")
    assert find_weights(tmp_path / "export").objective_family == "did"


def test_a_variants_rates_cannot_reach_a_closed_gap_or_spoil_the_filler():
    recipe = small_recipe({"objective.name": "outside:Eager"})
    network = random_network(recipe, 3)
    loss, gradients = loss_and_gradients(network, recipe, random_corrupted(recipe, 3))
    assert loss.total.isfinite() and all(gradient.isfinite().all() for gradient in gradients.values())
    (one,) = Model(InferenceModel(network.eval(), objective_of(recipe, 3), LETTERS)).generate(prompt="abab", seed=0)
    assert one.met_cap and one.steps[:4] == [0] * 4
