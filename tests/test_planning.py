import numpy as np
import pytest

from did_megatron.recipes.schema import OptimizerSettings
from did_megatron.training.dealing import deal, filler_for
from did_megatron.training.learning_rate import learning_rate


def test_every_sequence_is_dealt_once_and_within_budget():
    rng = np.random.default_rng(0)
    for _ in range(300):
        lengths = rng.integers(1, rng.integers(2, 200), rng.integers(1, 80))
        ranks, budget = int(rng.integers(1, 9)), int(rng.integers(1, 600))
        hands = deal(lengths, lengths + lengths**2 / 50, ranks, budget)
        batches = [members for hand in hands for members in hand]
        assert len(hands) == ranks
        assert len({len(hand) for hand in hands}) == 1
        assert sorted(index for members in batches for index in members) == list(range(len(lengths)))
        assert all(lengths[members].sum() <= budget or len(members) == 1 for members in batches)


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_a_full_size_batch_is_balanced_with_little_filler(ranks):
    lengths = 1 + np.random.default_rng(0).binomial(1023, (np.arange(512) + 0.5) / 512)
    costs = lengths + lengths**2 / 4608
    hands = deal(lengths, costs, ranks, 16_384)
    loads = [sum(costs[members].sum() for members in hand) for hand in hands]
    sizes = [int(lengths[members].sum()) for hand in hands for members in hand]
    assert max(loads) < 1.01 * min(loads)
    assert min(sizes) > 0.6 * 16_384
    assert all(filler_for(size, 1024) < 0.02 * size for size in sizes)
    assert len({size + filler_for(size, 1024) for size in sizes}) <= 4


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
