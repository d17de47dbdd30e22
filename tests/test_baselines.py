"""Masked diffusion and ILM: exact with the true conditionals in place of the network, and at home in every command."""

import functools
import itertools
import json
import math
from collections import Counter

import numpy as np
import pytest
import torch

import did_megatron
from did_megatron.core.batch import NoisyBatch, PinnedSequences
from did_megatron.core.model import Outputs
from did_megatron.data_pipeline.sequences import Batch, Body, Sequences
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.pretrained import Model
from did_megatron.objectives import elbo
from did_megatron.training.corruption import corrupt_for_training
from exact import count, ratios_by_definition
from helpers import CPU, evaluate, metrics, needs_gpu, objective_of, prepared, random_network, slow, small_recipe, train
from test_true_score import DELETED, LANGUAGES, LETTERS, Oracle, fillings, ids

PAD, MASK, LENGTH = 2, 3, 5
both_modes = pytest.mark.parametrize("mode", LANGUAGES)
both_baselines = pytest.mark.parametrize("name", ["masked", "ilm"])


def padded(text):
    return ids(f"^{text}".ljust(LENGTH, "^"))


@functools.cache
def masked_rows(mode, y):
    rows = torch.full((len(y), 3), 1e-300, dtype=torch.float64)
    for text, chance in LANGUAGES[mode].items():
        if len(y) == LENGTH and all(seen in (token, MASK) for seen, token in zip(y, padded(text), strict=True)):
            rows[range(LENGTH), padded(text)] += chance
    return rows.log()


@functools.cache
def ilm_rows(mode, y):
    """Tokens are restored in a random order, so a text of n passes through each subsequence of m 1 in C(n, m) times."""
    joint = torch.full((len(y), 3), 1e-300, dtype=torch.float64)
    stop = 1e-300
    for text, chance in LANGUAGES[mode].items():
        x = ids(f"^{text}")
        if ways := count(y, x):
            visits = chance * ways / math.comb(len(x) - 1, len(y) - 1)
            stop += visits * (x == y)
            for place, ratio in ratios_by_definition(x, y).items():
                joint[place] += visits * float(ratio) / (len(x) - len(y))
    stops = torch.full((len(y), 1), math.log(stop) - joint.sum().log(), dtype=torch.float64)
    return torch.hstack([joint.log(), joint.sum(1, keepdim=True).log(), stops])


class Conditionals(Oracle):
    def __init__(self, recipe, rows_of):
        super().__init__(recipe.data.mode)
        self.architecture, self.rows_of = objective_of(recipe, 3).architecture, rows_of

    def outputs(self, tokens, roles, packing, deleted):
        self.sequences_seen += len(deleted)
        parts = tokens.split(packing.lengths.tolist())
        rows = torch.vstack([self.rows_of(self.mode, tuple(part.tolist())) for part in parts])
        return Outputs(rows[:, :3], rows[:, 3:])


def perfect(name, mode, schedule="log-linear"):
    keys = {"objective.name": name, "data.mode": mode, "data.seq_len": LENGTH, "objective.schedule": schedule}
    recipe = small_recipe(keys)
    return InferenceModel(
        Conditionals(recipe, masked_rows if name == "masked" else ilm_rows), objective_of(recipe, 3), LETTERS
    )


@both_modes
@pytest.mark.parametrize(("schedule", "prompt"), [("log-linear", ""), ("cosine", ""), ("log-linear", "b")])
def test_the_masked_bound_equals_minus_log_p(mode, schedule, prompt):
    nodes, widths = np.polynomial.legendre.leggauss(40)
    model = perfect("masked", mode, schedule)
    for (fill,), chance in fillings(mode, f"{prompt}_").items():
        x, given, noisy, times, weights = padded(prompt + fill), 1 + len(prompt), [], [], []
        for y in itertools.product(*((token, MASK) for token in x[given:])):
            for t, width in zip((nodes + 1) / 2, widths / 2, strict=True):
                hidden = DELETED[schedule](t)
                noisy.append(x[:given] + y)
                times.append(t)
                weights.append(width * math.prod(hidden if token == MASK else 1 - hidden for token in y))
        rows = [ids(f"^{prompt}{fill}")] * len(noisy), noisy
        corrupted = NoisyBatch(
            *(PinnedSequences.after_prompts(Sequences.of(part), len(prompt)) for part in rows), np.array(times)
        )
        nats = model.objective.forward(model.network, model.objective.micro_batch(model.network, corrupted, 1, CPU))
        assert nats.nats.numpy() @ weights == pytest.approx(-math.log(chance), abs=1e-6)


def test_random_masks_estimate_the_chance_of_a_text_and_its_end():
    model = Model(perfect("masked", "variable"))
    for prompt, text, chance in (("", "baa", 0.3), ("a", "", 0.1 / 0.45)):
        score = model.score(text, prompt=prompt, draws=3000)
        assert score.log_prob == pytest.approx(math.log(chance), abs=3 * score.stderr)
        assert (score.tokens, score.stderr < 0.06) == (len(text), True)


def test_padding_counts_towards_the_size_of_a_pass(monkeypatch):
    monkeypatch.setattr(elbo, "PASS_TOKENS", 100)
    sizes, model = [], perfect("masked", "variable")
    scorer, short = (
        elbo.ElboEstimator(model.network, model.objective, 200),
        PinnedSequences.after_prompts(Sequences.of([ids("^")])),
    )
    scorer.bound(short, 0, lambda work, spans: [sizes.append(span[1] - span[0]) or work(span) for span in spans])
    assert sizes == [100 // LENGTH] * 10


@both_modes
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("masked", {"steps": 300}),
        slow("masked", {"steps": 300, "grid": "cosine", "prompt": "b"}),
        ("ilm", {"steps": 4}),
    ],
)
def test_a_sampler_with_the_true_conditionals_finds_the_distribution(mode, name, options):
    seen = Counter(tuple(one.fills) for one in Model(perfect(name, mode)).generate(4000, seed=0, **options))
    wanted = fillings(mode, options.get("prompt", "") + "_")
    assert sum(abs(seen[fills] / 4000 - wanted.get(fills, 0)) for fills in {*seen, *wanted}) / 2 < 0.025


@pytest.mark.parametrize("schedule", DELETED)
def test_places_are_unmasked_as_the_schedule_says(schedule):
    samples = Model(perfect("masked", "fixed", schedule)).generate(3000, steps=4, seed=0)
    shares = np.bincount([step for sample in samples for step in sample.steps])[1:] / 12_000
    assert shares == pytest.approx(-np.diff([DELETED[schedule](t) for t in (1, 0.75, 0.5, 0.25, 0)]), abs=0.015)


def test_a_masked_model_runs_once_for_each_step_in_which_a_sample_changes():
    model = perfect("masked", "fixed")
    samples = Model(model).generate(50, steps=500, seed=0)
    assert model.network.sequences_seen == sum(len(set(sample.steps)) for sample in samples)


def test_the_true_conditionals_minimise_ilms_loss():
    model, table = perfect("ilm", "variable"), {}
    model.network.rows_of = lambda mode, y: table.setdefault(y, ilm_rows(mode, y).clone().requires_grad_())

    def slope(language):
        table.clear()
        for text, chance in language.items():
            clean = PinnedSequences.after_prompts(Sequences.of([ids(f"^{text}")]))
            for kept in itertools.product([True], *[(True, False)] * len(text)):
                dropped = NoisyBatch(clean, clean.keep(np.array(kept)), np.zeros(1), np.array(kept))
                loss = model.objective.forward(
                    model.network, model.objective.micro_batch(model.network, dropped, 1, CPU)
                )
                (loss.total * chance / (len(text) + 1) / math.comb(len(text), sum(kept) - 1)).backward()
        return max(rows.grad.abs().max() for rows in table.values())

    assert slope(LANGUAGES["variable"]) < 1e-6
    assert slope(LANGUAGES["variable"] | {"a": 0.2}) > 0.01


def test_ilm_drops_any_number_equally_often_and_any_tokens_but_the_pinned():
    recipe = small_recipe({"objective.name": "ilm", "objective.min_t": 0.5, "objective.pinned_fraction": 0})
    batch = Batch.after(9, [Body(np.array([8, 1, 2, 3]), 1)] * 6000)
    noisy = corrupt_for_training(objective_of(recipe), batch, np.random.default_rng(0)).noisy
    seen = Counter(tuple(noisy[index]) for index in range(6000))
    wanted = {(9, 8, *y): 1500 / math.comb(3, m) for m in range(4) for y in itertools.combinations((1, 2, 3), m)}
    assert dict(seen) == pytest.approx(wanted, rel=0.1)


def random_model(name, mode):
    recipe = small_recipe({"objective.name": name, "data.mode": mode})
    return Model(InferenceModel(random_network(recipe, 257).eval(), objective_of(recipe), Tokenizer.named("bytes")))


@both_baselines
@pytest.mark.parametrize(
    "options", [{}, {"max_tokens": 5}, {"prompt": "é: ", "grid": "adaptive"}, {"prompt": "x" * 23}]
)
def test_lengths_and_prompts(name, options):
    prompt = list(options.get("prompt", "").encode())
    longest = min(23, len(prompt) + options.get("max_tokens", 23))
    fixed, variable = (
        random_model(name, mode).generate(40, steps=30, seed=0, **options) for mode in ("fixed", "variable")
    )
    assert {len(sample.tokens) for sample in fixed} == {longest}
    assert max(len(sample.tokens) for sample in variable) <= longest
    for sample in fixed + variable:
        assert sample.tokens[: len(prompt)] == prompt
        assert max(sample.tokens, default=0) <= 256
        assert sample.steps.count(0) == len(prompt)
    assert name == "ilm" or not any(256 in sample.tokens for sample in variable)


def test_ilm_inserts_a_token_a_step_and_only_into_blanks():
    for sample in random_model("ilm", "fixed").infill("a___b___c", 20, steps=7, seed=0):
        assert sorted(sample.steps) == [0, 0, 0, *range(1, 8)]
        assert (sample.tokens[0], sample.tokens[-1], sample.steps[0], sample.steps[-1]) == (97, 99, 0, 0)


def test_a_masked_model_fills_only_a_blank_at_the_end():
    model = random_model("masked", "variable")
    assert model.infill("ab___", seed=0) == model.generate(prompt="ab", seed=0)
    with pytest.raises(ValueError, match="cannot choose how long a blank is"):
        model.infill(["ab___", "a___b"])


@both_baselines
def test_a_baseline_is_exported_sampled_and_evaluated(name, did, data, tmp_path):
    run, export = tmp_path / "run", tmp_path / "export"
    train(run, data, {"objective.name": name, "data.valid": data, "train.steps": 2})
    did("export", run, "--out", export)
    assert did("sample", export, "--seed", 0, "--json").out == did("sample", run, "--seed", 0, "--json").out
    assert {"masked": "# A masked diffusion", "ilm": "# An insertion"}[name] in (export / "README.md").read_text()

    result = evaluate(run, "--data", data, "--samples", 3, "--judge", "none")
    assert result.report["samples"]["count"] == 3
    if name == "masked":
        assert result.report["nats_per_token"] == pytest.approx(metrics(run)[-1]["valid_bound"], rel=0.5)
        return
    assert "bound" not in json.dumps([metrics(run), list(result.report)]) and "nats_per_token" not in result.report
    assert "has no likelihood bound" in result.stderr
    assert ["raise --steps" in did("sample", run, "--seed", 0, "--steps", n).err for n in (1, 24)] == [True, False]
    assert "has no likelihood bound" in evaluate(run, "--data", data, status=2).stderr
    with pytest.raises(ValueError, match="has no likelihood bound"):
        did_megatron.load(export).score("a")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "share"), [("masked", 0.9), ("ilm", 0.7)])
def test_tiny_learns_five_strings(name, share, tmp_path):
    language = ["the cat", "a dog ran", "hello", "birds fly up", "abab"]
    tiny = {"model.layers": 4, "model.width": 64, "model.heads": 4, "optimizer.warmup_steps": 50, "log.every": 1200}
    settings = {"objective.name": name, "objective.pinned_fraction": 0, "train.steps": 1200, "train.batch_size": 64}
    train(tmp_path / "run", prepared(tmp_path / "shards", language), tiny | settings | {"data.seq_len": 14})
    seen = Counter(sample.text for sample in did_megatron.load(tmp_path / "run").generate(1000, seed=0))
    assert sum(seen[text] for text in language) > 1000 * share
    assert min(seen[text] for text in language) > 100


@needs_gpu
@both_modes
@both_baselines
def test_on_a_gpu_as_on_the_cpu(name, mode):
    cpu, gpu = random_model(name, mode), random_model(name, mode)
    gpu._inference.network.cuda()
    assert gpu.generate(temperature=0, max_tokens=1)[0].tokens == cpu.generate(temperature=0, max_tokens=1)[0].tokens
    lengths = [sum(len(sample.tokens) for sample in model.generate(2000, steps=8, seed=0)) for model in (gpu, cpu)]
    assert lengths[0] == pytest.approx(lengths[1], rel=0.15)
