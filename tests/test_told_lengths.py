"""Under exact lengths, ranges and caps, samples follow the true conditional of a small language."""

import functools
import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

import did_megatron
from did_megatron.core.batch import OPEN, UNTOLD, NoisyBatch, PinnedSequences
from did_megatron.core.config import LENGTH_BUCKETS, parse_lengths
from did_megatron.core.did import belief_loss, bucket_edges
from did_megatron.core.model import Outputs
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.pretrained import Model
from did_megatron.generation.templates import Template
from exact import chance_of, corruptions, segments, true_score
from helpers import CPU, objective_of, prepared, small_recipe, train
from test_true_score import LANGUAGES, LETTERS, Counting, Oracle, filled, fillings, loaded, marked


def told_objective(mode, seq_len=None):
    seq_len = seq_len or (5 if mode == "fixed" else 12)
    keys = {"data.mode": mode, "data.seq_len": seq_len, "objective.length_fraction": 0.5}
    return objective_of(small_recipe(keys), 3)


def conditional(mode, template, lengths, cap=99):
    """By enumeration: each way to fill the blanks within these lengths, and its chance."""
    limits = parse_lengths(lengths, template.count("_"))
    kept = {
        fills: chance
        for fills, chance in fillings(mode, template).items()
        if all(low <= len(fill) <= high for fill, (low, high) in zip(fills, limits, strict=True))
        and len("".join(fills)) <= cap
    }
    return {fills: chance / sum(kept.values()) for fills, chance in kept.items()}


@functools.cache
def told_rows(mode, y, roles, lacking, deleted):
    rows = np.zeros((len(y), 4 + LENGTH_BUCKETS))
    if not roles[0]:  # filler
        return rows
    template = "".join("ab^"[token] + "_" * (role == 1) for token, role in zip(y, roles, strict=True) if role)[1:]
    starts = [place for place, role in enumerate(roles) if role == OPEN]
    kept = [len(part) - 1 for part, role in zip(segments(y, roles), filter(None, roles), strict=True) if role == OPEN]
    lengths = [None if lacking[start] == UNTOLD else size + lacking[start] for start, size in zip(starts, kept)]  # noqa: B905
    allowed = conditional(mode, template, lengths)
    wholes = {tuple(segments(*filled(template, fills))): chance for fills, chance in allowed.items()}
    deleted = deleted if None in lengths and mode == "variable" else 0.5
    score = true_score(wholes, segments(y, roles), deleted, 3) + 1e-300
    rate = score.sum(1, keepdims=True)
    rows[:, :4] = np.hstack([np.log(score / rate), np.log(rate / deleted)])
    rows[:, 3] += 5 * (np.array(lacking) != UNTOLD)  # only the differences within a told blank may count
    belief = np.full((len(starts), LENGTH_BUCKETS), 1e-30)
    for fills, chance in allowed.items():
        belief[range(len(starts)), list(map(len, fills))] += chance
    rows[starts, 4:] = np.log(belief)
    return rows


class ToldOracle(Oracle):
    """The true score given the told lengths, and the true belief about the others."""

    def __init__(self, mode):
        super().__init__(mode)
        self.architecture = told_objective(mode).architecture

    def __call__(self, inputs):
        columns = [values.tolist() for values in (inputs.tokens, inputs.roles, inputs.lacking)]
        spans = itertools.pairwise(inputs.packing.cu_seqlens.tolist())
        rows = [
            told_rows(self.mode, *(tuple(column[start:end]) for column in columns), level)
            for (start, end), level in zip(spans, inputs.noise.tolist(), strict=True)
        ]
        rows = torch.from_numpy(np.vstack(rows))
        return Outputs(rows[:, :3], rows[:, 3:])


def told_model(mode):
    return Model(InferenceModel(ToldOracle(mode), told_objective(mode), LETTERS))


def distance(model, template, lengths, mode="variable", count=2000, cap=None, **options):
    samples = model.infill(template, count, blank="_", lengths=lengths, max_tokens=cap, seed=0, **options)
    seen = Counter(tuple(sample.fills) for sample in samples)
    wanted = conditional(mode, template, lengths, cap or 99)
    return sum(abs(seen[fills] / count - wanted.get(fills, 0)) for fills in {*seen, *wanted}) / 2


@pytest.mark.parametrize("mode", LANGUAGES)
@pytest.mark.parametrize(
    ("template", "told"), [("_", [1]), ("_", [0]), ("_b_", [1, 1]), ("_a_", [0, 1]), ("_a_b_", [1, 0, 0])]
)
def test_the_bound_equals_minus_log_p_given_the_told_lengths(mode, template, told):
    nodes, widths = np.polynomial.legendre.leggauss(100)
    did = told_objective(mode)
    oracle = ToldOracle(mode)
    for fills in fillings(mode, template):
        x, roles = filled(template, fills)
        parts = segments(x, roles)
        noisy = []
        weights = []
        for kept in itertools.product(*map(corruptions, parts)):
            pins = zip(filter(None, roles), kept, strict=True)
            y_roles = [role for pin, part in pins for role in [pin] + [0] * (len(part) - 1)]
            for t, width in zip((nodes + 1) / 2, widths / 2, strict=True):
                noisy.append((list(itertools.chain(*kept)), y_roles))
                weights.append(width * math.prod(map(chance_of, kept, parts, itertools.repeat(t))))
        clean = marked([(x, roles)] * len(noisy))
        is_told = np.zeros(len(clean.tokens), bool)
        is_told[clean.roles == OPEN] = told * len(noisy)
        batch = NoisyBatch(clean, marked(noisy), np.resize((nodes + 1) / 2, len(noisy)), is_told=is_told)
        nats = did.forward(oracle, did.micro_batch(oracle, batch, 1, CPU)).nats.numpy()
        lengths = [len(fill) if one else None for fill, one in zip(fills, told, strict=True)]
        assert nats @ weights == pytest.approx(-math.log(conditional(mode, template, lengths)[fills]), abs=3e-4)


@pytest.mark.parametrize(
    ("template", "lengths", "options"),
    [
        ("_", [3], {"steps": 3}),  # one token a step is exact
        ("_", [(1, 3)], {"steps": 4}),
        ("_", [(3, None)], {}),
        ("_", None, {"cap": 3, "count": 1500}),
        ("_b_", [1, None], {}),
        ("_a_b", None, {}),
        ("_b_", [(0, 2), (0, 1)], {}),  # the second range makes an empty first blank impossible
        ("_a_", None, {"cap": 2}),
        ("_a_", [(0, 1), (2, 3)], {"mode": "fixed"}),
        ("_a_", [(1, 2), None], {"mode": "fixed"}),
    ],
)
def test_samples_follow_the_true_conditional(template, lengths, options):
    assert distance(told_model(options.get("mode", "variable")), template, lengths, **options) < 0.04


def test_a_low_temperature_also_prefers_the_likeliest_gap():
    def first_inserted(temperature):
        samples = told_model("variable").infill("_b_", 1500, blank="_", lengths=[2, 1], temperature=temperature, seed=0)
        return np.mean([one.steps[-1] == 1 for one in samples])  # "aa" and "b" are missing, so the rates are 2 and 1

    assert [first_inserted(1), first_inserted(0.5)] == pytest.approx([1 / 3, 1 / 5], abs=0.035)


def test_known_lengths_take_one_network_call_for_each_token():
    assert {one.network_calls for one in told_model("variable").generate(20, lengths=[4], seed=0)} == {4}


def test_at_temperature_0_a_range_gets_its_median_length():
    # The lengths 1 to 4 have the chances 0.1, 0.2, 0.5 and 0.15.
    texts = [told_model("variable").generate(lengths=[pair], temperature=0)[0].text for pair in ((0, 2), (1, 4))]
    assert texts[0] == "ab" and len(texts[1]) == 3


@pytest.mark.parametrize("model", [told_model("variable"), Model(loaded("variable"))], ids=["told", "never told"])
def test_a_cap_that_does_not_bind_changes_no_sample(model):
    def texts(**options):
        return [one.text for one in model.generate(100, seed=0, steps=32, **options)]

    assert texts(max_tokens=10) == texts() != texts(max_tokens=2)


def test_a_capped_sample_is_whole_and_says_so():
    samples = told_model("variable").generate(100, max_tokens=2, steps=32, seed=0)
    assert np.mean([one.text in ("", "a", "ab") for one in samples]) > 0.85  # so few steps make some errors
    assert max(len(one.text) for one in samples) == 2 and not any(one.met_cap for one in samples)


def test_a_free_sample_that_fits_is_kept_and_after_the_last_draft_a_length_is_drawn(monkeypatch):
    monkeypatch.setattr("did_megatron.core.did._DRAFTS", 1)
    model = told_model("variable")
    pairs = zip(*(model.generate(200, max_tokens=cap, steps=16, seed=0) for cap in (None, 2)), strict=True)
    kept = []
    drawn = []
    for free, capped in pairs:
        kept += [capped.text == free.text] * (len(free.text) <= 2)
        drawn += [capped.text] * (len(free.text) > 2)
    assert np.mean(kept) > 0.95 and set(drawn) == {"", "a", "ab"}


def test_a_draft_shows_no_token_that_it_may_take_back():
    model = told_model("variable")._inference
    batch = model.new_batch()
    ids = model.start(batch, [Template.of_prompt("", LETTERS)] * 20, model.sampler_settings(max_tokens=2, steps=8), 0)
    while batch:
        assert all(len(text.tokens) == 1 for id, text in batch.step(ids).items() if id in batch)


def test_a_model_that_was_never_told_lengths_is_rescaled_and_not_cut_off():
    network = Counting("variable")  # it would write 1,000 tokens, and so have 100 after a tenth of the steps
    network.architecture = replace(network.architecture, seq_len=2000)
    model = Model(InferenceModel(network, objective_of(small_recipe({"data.seq_len": 2000})), LETTERS))
    samples = model.generate(8, max_tokens=100, steps=50, seed=0)
    assert all(one.met_cap for one in samples) and min(len(one.tokens) for one in samples) < 100
    steps = [step for one in samples for step in one.steps]
    assert 760 < len(steps) <= 800 and np.median(steps) == pytest.approx(26, abs=4)


def test_buckets_cover_every_length_once():
    edges = bucket_edges(32_768, CPU).numpy()
    assert edges[:17].tolist() == list(range(17)) and edges[-1] == 32_768
    assert (np.diff(edges) >= 1).all() and (np.diff(edges)[8:] <= edges[8:-1] / 8).all()


def test_examples_at_all_times_teach_the_belief_at_the_start():
    """A head that sees nothing, fitted to corrupted texts, must find the lengths' own distribution."""
    rng = np.random.default_rng(0)
    chances = np.array([0.05, 0.4, 0.1, 0.05, 0.1, 0.3])
    lengths = rng.choice(6, 4000, p=chances)
    did = told_objective("variable")
    clean = PinnedSequences.after_prompts(Sequences.of(np.zeros(1 + length, int) for length in lengths))
    batch = replace(did.corrupt(clean, rng.random(4000), rng), is_told=np.zeros(len(clean.tokens), bool))
    pack = did.micro_batch(Oracle("variable"), batch, 1, CPU)
    logits = torch.zeros(LENGTH_BUCKETS, requires_grad=True)
    optimizer = torch.optim.Adam([logits], 0.5, (0.7, 0.9))
    for step in range(50):
        optimizer.param_groups[0]["lr"] = 0.5 * (1 - step / 50)
        optimizer.zero_grad()
        belief_loss(Outputs(None, logits.expand(len(pack.tokens), -1)), pack, pack.length_targets, 12).backward()
        optimizer.step()
    assert logits[:12].softmax(0)[:6].tolist() == pytest.approx(chances, abs=0.03)


@pytest.mark.slow
def test_a_trained_model_follows_the_true_conditional_and_keeps_its_bound(tmp_path):
    language = LANGUAGES["variable"] | {"": 0, "b": 0.05}  # an empty document is not prepared
    data = prepared(tmp_path / "data", [text for text, chance in language.items() for _ in range(round(200 * chance))])
    keys = {"data.seq_len": 8, "train.steps": 1500, "train.batch_size": 200, "log.every": 500, "eval.samples": 0}
    keys |= {"optimizer.name": "muon", "optimizer.lr": 0.01, "optimizer.schedule": "wsd", "objective.weighting": "soft"}
    keys |= {"optimizer.decay_fraction": 0.7, "optimizer.final_lr_ratio": 0, "objective.pinned_fraction": 0}
    models = {}
    bounds = {}
    for name, fraction in (("told", 0.5), ("never told", 0)):
        train(tmp_path / name, data, keys | {"objective.length_fraction": fraction})
        model = models[name] = did_megatron.load(tmp_path / name)
        bounds[name] = -sum(
            chance * model.score(text, draws=8192).log_prob for text, chance in language.items() if chance
        )
    print("bounds", bounds, "entropy", -sum(chance * math.log(chance) for chance in language.values() if chance))
    distances = {}
    for low, high in [(1, 1), (2, 2), (3, 3), (4, 4), (1, 2), (2, 3), (3, 4), (1, 3), (2, 4)]:
        wanted = Counter({text: chance for text, chance in language.items() if low <= len(text) <= high})
        for name, model in models.items():
            seen = Counter(one.text for one in model.generate(3000, lengths=[(low, high)], seed=0))
            gaps = (abs(seen[text] / 3000 - wanted[text] / wanted.total()) for text in {*seen, *wanted})
            distances[name, low, high] = sum(gaps) / 2
    print(distances)
    assert max(value for (name, *_), value in distances.items() if name == "told") < 0.05
    assert bounds["told"] == pytest.approx(bounds["never told"], rel=0.02)
