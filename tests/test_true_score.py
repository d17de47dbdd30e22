"""With the true score in place of the network, the bound is tight and the sampler finds the distribution."""

import functools
import itertools
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from data_pipeline.sequences import Sequences
from did_megatron.evaluation.bound import estimate_bound
from did_megatron.generation.sampler import SamplerSettings, sample
from did_megatron.model.network import Outputs
from did_megatron.objectives import objective_for
from did_megatron.objectives.interface import Corrupted
from did_megatron.ops.head import Vocabulary, sparse_cross_entropy
from did_megatron.ops.kernels import Kernels
from exact import chance_of, corruptions, true_score
from helpers import CPU, small_recipe

BOS = 2


def language(**chances):
    return {(BOS, *("ab".index(letter) for letter in text.strip("_"))): chance for text, chance in chances.items()}


LANGUAGES = {
    "variable": language(_=0.05, a=0.1, ab=0.2, baa=0.3, bbb=0.2, aabb=0.15),
    "fixed": language(aabb=0.4, baaa=0.3, bbbb=0.2, abab=0.1),
}
DELETED = {"log-linear": lambda t: t, "cosine": lambda t: 1 - math.cos(t * math.pi / 2)}


@functools.cache
def oracle_rows(mode, y, deleted):
    score = true_score(LANGUAGES[mode], y, deleted, 3) + 1e-300
    rate = score.sum(1, keepdims=True)
    return np.hstack([np.log(score / rate), np.log(rate / (deleted if mode == "variable" else 1))])


class Oracle:
    """Its hidden state is log p, and its head the identity."""

    architecture = SimpleNamespace(vocab_size=3)
    vocabulary = Vocabulary(size=3, first=0, rows=3)
    kernels = Kernels()

    def __init__(self, mode):
        self.mode, self.sequences_seen = mode, 0
        self.token_head = lambda hidden, *rest: sparse_cross_entropy(hidden, identity, self.vocabulary, *rest, False)
        self.token_head.weight = identity = torch.eye(3, dtype=torch.float64)

    def __call__(self, tokens, packing, deleted):
        self.sequences_seen += len(deleted)
        flat, offsets = tokens.tolist(), packing.offsets.tolist()
        # Filler has no noise. A fixed-length oracle is not told the time.
        levels = [level if level and self.mode == "variable" else 0.5 for level in deleted.tolist()]
        sequences = (tuple(flat[start:end]) for start, end in itertools.pairwise(offsets))
        rows = torch.from_numpy(
            np.vstack([oracle_rows(self.mode, *pair) for pair in zip(sequences, levels, strict=True)])
        )
        return Outputs(rows[:, :3], rows[:, 3])


def objective(mode, schedule="log-linear"):
    return objective_for(
        small_recipe({"data.mode": mode, "objective.schedule": schedule, "data.seq_len": 5 if mode == "fixed" else 24})
    )


def bounds(mode, schedule, corrupted):
    did, oracle = objective(mode, schedule), Oracle(mode)
    return did.loss(oracle, did.micro_batch(oracle, corrupted, 1, CPU)).bounds.numpy()


@pytest.mark.parametrize("mode", LANGUAGES)
@pytest.mark.parametrize("schedule", DELETED)
def test_the_bound_equals_minus_log_p(mode, schedule):
    nodes, widths = np.polynomial.legendre.leggauss(200)
    for x, chance in LANGUAGES[mode].items():
        cases = [(y, t, width) for y in corruptions(x) for t, width in zip((nodes + 1) / 2, widths / 2, strict=True)]
        noisy, times, _ = zip(*cases, strict=True)
        nats = bounds(mode, schedule, Corrupted(Sequences.of([x] * len(cases)), Sequences.of(noisy), np.array(times)))
        mean = nats @ [width * chance_of(y, x, DELETED[schedule](t)) for y, t, width in cases]
        assert mean == pytest.approx(-math.log(chance), abs=5e-5)


@pytest.mark.parametrize("schedule", DELETED)
def test_random_corruptions_estimate_the_bound_with_an_honest_error(schedule):
    x, chance = next(iter(LANGUAGES["fixed"].items()))
    estimates = []
    for seed in range(60):
        corrupted = objective("fixed", schedule).corrupt(Sequences.of([x] * 500), np.random.default_rng(seed), 0.0)
        estimates.append(estimate_bound(bounds("fixed", schedule, corrupted), corrupted.scored_tokens, corrupted.t))
    values = np.array([estimate.nats_per_token for estimate in estimates])
    assert values.mean() == pytest.approx(-math.log(chance) / 4, abs=3 * values.std() / math.sqrt(60))
    assert math.sqrt(np.mean([estimate.stderr**2 for estimate in estimates])) == pytest.approx(values.std(), rel=0.3)


def test_times_are_stratified_over_the_batch_and_bos_survives():
    clean = Sequences.of([[BOS] + [0] * 999] * 50)
    corrupted = objective("variable").corrupt(clean, np.random.default_rng(0), 0.2)
    assert sorted(np.floor((corrupted.t - 0.2) / 0.8 * 50)) == list(range(50))
    assert (corrupted.noisy.tokens[corrupted.noisy.offsets[:-1]] == BOS).all()
    assert corrupted.noisy.lengths / 1000 == pytest.approx(1 - corrupted.t, abs=0.06)


def distance(mode, steps, schedule="log-linear", grid="uniform", count=6000):
    prompts, generator = Sequences.of([[BOS]] * count), torch.Generator().manual_seed(0)
    samples, _ = sample(Oracle(mode), objective(mode, schedule), prompts, SamplerSettings(steps, grid), generator)
    seen, wanted = Counter(map(tuple, samples)), LANGUAGES[mode]
    return sum(abs(seen[x] / count - wanted.get(x, 0)) for x in {*seen, *wanted}) / 2


@pytest.mark.parametrize(("steps", "expected"), [(4, 0.460), (16, 0.154), (64, 0.047), (256, 0.014)])
def test_the_sampler_converges_at_the_known_rate(steps, expected):
    assert distance("variable", steps, count=20_000 if steps < 256 else 6000) == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize(
    "options", [("fixed", 256), ("variable", 256, "cosine"), ("variable", 256, "log-linear", "cosine")]
)
def test_the_other_samplers_converge(options):
    assert distance(*options, count=3000) < 0.045


def test_a_fixed_length_model_is_rerun_only_on_sequences_that_changed():
    oracle, generator = Oracle("fixed"), torch.Generator().manual_seed(0)
    sample(oracle, objective("fixed"), Sequences.of([[BOS]] * 50), SamplerSettings(500), generator)
    assert 50 < oracle.sequences_seen <= 50 * 4
