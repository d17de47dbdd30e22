"""With the true score in place of the network, the bound is tight and the sampler finds the distribution."""

import dataclasses
import functools
import itertools
import math
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch

from did_megatron.core.batch import NoisyBatch, PinnedSequences
from did_megatron.core.model import Outputs
from did_megatron.core.plain_kernels import Vocabulary
from did_megatron.core.process import stratified_times
from did_megatron.data_pipeline.sequences import offsets_of
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.pretrained import Model
from did_megatron.objectives.elbo import ElboEstimator
from did_megatron.ops.kernels import Kernels
from exact import chance_of, corruptions, segments, true_score
from helpers import CPU, objective_of, slow, small_recipe

BOS = 2
LANGUAGES = {
    "variable": {"": 0.05, "a": 0.1, "ab": 0.2, "baa": 0.3, "bbb": 0.2, "aabb": 0.15},
    "fixed": {"aabb": 0.4, "baaa": 0.3, "bbbb": 0.2, "abab": 0.1},
}
DELETED = {"log-linear": lambda t: t, "cosine": lambda t: 1 - math.cos(t * math.pi / 2)}


def ids(text):
    return tuple("ab^".index(letter) for letter in text)


def letters():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "^": BOS}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    return Tokenizer.of(backend.to_str().encode(), "letters", BOS, BOS)


LETTERS = letters()


@functools.cache
def fillings(mode, template):
    """By enumeration: each way to fill the `_`s that gives a string of the language, and its chance."""
    pieces, found = template.split("_"), {}
    words = ["".join(letters) for size in range(5) for letters in itertools.product("ab", repeat=size)]
    for fills in itertools.product(words, repeat=len(pieces) - 1):
        if (text := "".join(map("".join, zip(pieces, [*fills, ""], strict=True)))) in LANGUAGES[mode]:
            found[fills] = LANGUAGES[mode][text]
    return {fills: chance / sum(found.values()) for fills, chance in found.items()}


def filled(template, fills):
    """Its tokens and their roles."""
    remaining, tokens, roles = iter(fills), [], []
    for letter, blank in re.findall("([ab^])(_?)", "^" + template):
        fill = next(remaining) if blank else ""
        tokens += ids(letter + fill)
        roles += [1 if blank else 2] + [0] * len(fill)
    return tuple(tokens), tuple(roles)


@functools.cache
def oracle_rows(mode, y, roles, deleted):
    if not roles[0]:  # filler
        return np.zeros((len(y), 4))
    template = "".join("ab^"[token] + "_" * (role == 1) for token, role in zip(y, roles, strict=True) if role)[1:]
    wholes = {tuple(segments(*filled(template, fills))): chance for fills, chance in fillings(mode, template).items()}
    score = true_score(wholes, segments(y, roles), deleted, 3) + 1e-300
    rate = score.sum(1, keepdims=True)
    # A closed gap is given a large rate, which must be ignored.
    logit = np.where(np.array(roles)[:, None] == 2, 3, np.log(rate / (deleted if mode == "variable" else 1)))
    return np.hstack([np.log(score / rate), logit])


class Oracle:
    """Its hidden state is log p, and its head the identity."""

    vocabulary = Vocabulary(size=3, first=0, rows=3)
    token_head = SimpleNamespace(weight=torch.eye(3, dtype=torch.float64))
    kernels, device = Kernels(), CPU

    def __init__(self, mode):
        self.mode, self.sequences_seen = mode, 0
        recipe = small_recipe({"data.mode": mode, "data.seq_len": 5 if mode == "fixed" else 12})
        self.architecture = objective_of(recipe, 3).architecture

    def cross_entropy(self, hidden, targets, weights):
        return self.kernels.cross_entropy(hidden, self.token_head.weight, self.vocabulary, targets, weights)

    def __call__(self, inputs):
        return self.outputs(inputs.tokens, inputs.roles, inputs.packing, inputs.noise)

    def token_log_probs(self, hidden):
        return self.kernels.token_log_probs(hidden, self.token_head.weight, self.vocabulary)

    def outputs(self, tokens, roles, packing, deleted):
        self.sequences_seen += len(deleted)
        tokens, roles, spans = tokens.tolist(), roles.tolist(), itertools.pairwise(packing.cu_seqlens.tolist())
        # A fixed-length oracle is not told the time.
        levels = deleted.tolist() if self.mode == "variable" else [0.5] * len(deleted)
        rows = [
            oracle_rows(self.mode, tuple(tokens[start:end]), tuple(roles[start:end]), level)
            for (start, end), level in zip(spans, levels, strict=True)
        ]
        rows = torch.from_numpy(np.vstack(rows))
        return Outputs(rows[:, :3], rows[:, 3:])


def objective(mode, schedule="log-linear"):
    return objective_of(small_recipe({"data.mode": mode, "objective.schedule": schedule}))


def loaded(mode, schedule="log-linear"):
    return InferenceModel(Oracle(mode), objective(mode, schedule), LETTERS)


def marked(rows):
    tokens, roles = (np.concatenate(column) for column in zip(*rows, strict=True))
    return PinnedSequences(tokens, offsets_of(np.array([len(row) for row, _ in rows])), roles)


@pytest.mark.parametrize("mode", LANGUAGES)
@pytest.mark.parametrize(
    ("schedule", "template"), [("cosine", "_"), *(("log-linear", text) for text in ("_", "a_", "_b", "_a_b_", "b_a_"))]
)
def test_the_bound_equals_minus_log_p(mode, schedule, template):
    nodes, widths = np.polynomial.legendre.leggauss(200)
    did, oracle = objective(mode, schedule), Oracle(mode)
    for fills, chance in fillings(mode, template).items():
        x, roles = filled(template, fills)
        parts, pins, noisy, times, weights = segments(x, roles), [role for role in roles if role], [], [], []
        for kept in itertools.product(*map(corruptions, parts)):
            y_roles = [role for pin, part in zip(pins, kept, strict=True) for role in [pin] + [0] * (len(part) - 1)]
            for t, width in zip((nodes + 1) / 2, widths / 2, strict=True):
                noisy.append((list(itertools.chain(*kept)), y_roles))
                times.append(t)
                weights.append(width * math.prod(map(chance_of, kept, parts, itertools.repeat(DELETED[schedule](t)))))
        corrupted = NoisyBatch(marked([(x, roles)] * len(noisy)), marked(noisy), np.array(times))
        nats = did.forward(oracle, did.micro_batch(oracle, corrupted, 1, CPU)).nats.numpy()
        assert nats @ weights == pytest.approx(-math.log(chance), abs=5e-5)


@pytest.mark.parametrize(
    ("schedule", "copies", "draws"), [("log-linear", 60, 1), ("cosine", 8, 8), ("log-linear", 1, 64)]
)
def test_random_corruptions_estimate_the_bound_with_an_honest_error(schedule, copies, draws):
    examples = marked([filled("_", [text]) for text in LANGUAGES["fixed"]] * copies)
    scorer = ElboEstimator(Oracle("fixed"), objective("fixed", schedule), draws)
    estimates = [scorer.bound(examples, seed) for seed in range(150)]
    values = np.array([estimate.nats_per_token for estimate in estimates])
    exact = -np.log(list(LANGUAGES["fixed"].values())).mean() / 4
    assert values.mean() == pytest.approx(exact, abs=3 * values.std() / math.sqrt(150))
    assert math.sqrt(np.mean([estimate.stderr**2 for estimate in estimates])) == pytest.approx(values.std(), rel=0.25)


def test_a_score_is_the_log_probability_of_the_text_and_its_end():
    model = Model(loaded("variable"))
    for prompt, text, chance in (("", "baa", 0.3), ("a", "b", 0.2 / 0.45), ("a", "", 0.1 / 0.45)):
        score = model.score(text, prompt=prompt, draws=2000)
        assert score.log_prob == pytest.approx(math.log(chance), abs=3 * score.stderr + 1e-3)
        assert (score.tokens, score.stderr < 0.1) == (len(text), True)


def test_times_are_stratified_over_the_batch_and_pinned_tokens_survive():
    rng, clean = np.random.default_rng(0), marked([filled("ab_a_", ["a" * 500, "b" * 500])] * 50)
    corrupted = objective("variable").corrupt(clean, stratified_times(50, rng, 0.2), rng)
    assert sorted(np.floor((corrupted.t - 0.2) / 0.8 * 50)) == list(range(50))
    assert corrupted.noisy.tokens[corrupted.noisy.roles > 0].tolist() == list(ids("^aba")) * 50
    assert corrupted.noisy.free_counts / 1000 == pytest.approx(1 - corrupted.t, abs=0.06)


def distance(mode, steps, schedule="log-linear", grid="uniform", template="_", count=3000):
    samples = Model(loaded(mode, schedule)).infill(template, count, blank="_", steps=steps, grid=grid, seed=0)
    seen, wanted = Counter(tuple(sample.fills) for sample in samples), fillings(mode, template)
    return sum(abs(seen[fills] / count - wanted.get(fills, 0)) for fills in {*seen, *wanted}) / 2


@pytest.mark.parametrize(("steps", "expected"), [(4, 0.460), (16, 0.154), slow(64, 0.047)])
def test_the_sampler_converges_at_the_known_rate(steps, expected):
    assert distance("variable", steps, count=12_000) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize(
    "options",
    [
        ("fixed", 256),
        ("variable", 128, "cosine", "adaptive"),
        slow(("variable", 256, "log-linear", "cosine")),
        ("variable", 128, "log-linear", "uniform", "a_"),
        ("variable", 128, "log-linear", "uniform", "_a_b_"),
        ("fixed", 128, "log-linear", "adaptive", "_b_"),
    ],
)
def test_other_samplers_and_infills_converge(options):
    assert distance(*options, count=2500) < 0.05


def test_a_fixed_length_model_is_rerun_only_on_sequences_that_changed():
    model = loaded("fixed")
    Model(model).generate(50, steps=500, seed=0)
    assert 50 < model.network.sequences_seen <= 50 * 4


class Counting(Oracle):
    """The true score of one string: 1,000 copies of a letter."""

    def outputs(self, tokens, roles, packing, deleted):
        lengths = packing.lengths[packing.sequence]
        rate = (1001 - lengths).clamp(min=1e-9) / lengths / deleted[packing.sequence]
        return Outputs(torch.zeros(len(tokens), 3, dtype=torch.float64), rate.log()[:, None])


@pytest.mark.parametrize("schedule", DELETED)
def test_the_adaptive_grid_cures_the_lag_of_few_steps(schedule):
    network = Counting("variable")
    network.architecture = dataclasses.replace(network.architecture, seq_len=2000)
    model = Model(InferenceModel(network, objective("variable", schedule), LETTERS))
    uniform, adaptive = (model.generate(16, steps=8, grid=grid, seed=0) for grid in ("uniform", "adaptive"))
    assert {len(sample.tokens) for sample in uniform} == {2**8 - 1}
    assert np.mean([len(sample.tokens) for sample in adaptive]) == pytest.approx(1000, rel=0.01)
    assert 8 < adaptive[0].network_calls < 8 + 17  # while it shrinks, a step adds half
