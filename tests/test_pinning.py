"""Pinned spans, and prompts and responses on their way into training."""

import itertools
import json
import re
from collections import Counter

import numpy as np
import pytest

from did_megatron.core.batch import PinnedSequences
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.sequences import Batch, Body, Sequences
from did_megatron.data_pipeline.stream import Stream
from did_megatron.objectives.spans import SpanDrawer, given_in, pin_spans
from did_megatron.training.corruption import corrupt_for_training
from helpers import metrics, objective_of, prepared_pairs, saved, small_recipe, train

PAIRS = [("ab", "c"), ("", "de"), ("fgh", ""), ("ij", "klmno"), ("pqrstuv", "w")]


def test_pinned_spans_are_valid_and_varied():
    rng = np.random.default_rng(0)
    plain = PinnedSequences.after_prompts(Sequences.of(np.zeros(length) for length in [1, 2, 3, 60] * 1000))
    pinned = pin_spans(plain, SpanDrawer(0.5, False, 60).draw(plain.lengths, 0 * plain.lengths, rng))
    roles = ["".join(map(str, pinned.roles_of(index))) for index in range(len(pinned))]
    # Each starts pinned, has a blank, and never has a free token after a closed gap.
    assert all(one[0] != "0" and "1" in one and "20" not in one for one in roles)
    assert {one for one in roles if len(one) == 2} == {"10", "11", "12", "21"}
    long = [one for one in roles[3::4] if one != "1" + "0" * 59]
    assert len(long) == pytest.approx(500, abs=50)
    assert np.mean([one.count("0") for one in long]) == pytest.approx(30, abs=3)
    assert all(Counter(one.count("1") for one in long)[blanks] > 10 for blanks in (1, 2, 3, 4))
    assert (plain.free_counts == plain.lengths - 1).all()


def mixed_roles(lengths):
    plain = PinnedSequences.after_prompts(Sequences.of(np.zeros(1 + length) for length in lengths))
    spans = SpanDrawer(1, True, 128).draw(plain.lengths, 0 * plain.lengths, np.random.default_rng(0))
    pinned = pin_spans(plain, spans)
    assert list(map(given_in, spans.values())) == (lengths - pinned.free_counts).tolist()
    return ["".join(map(str, pinned.roles_of(index))) for index in range(len(pinned))]


def test_mixed_spans_are_valid_and_most_blanks_are_short():
    roles = mixed_roles([0, 1, 2, 60] * 1000)
    assert all(one[0] != "0" and "1" in one and "20" not in one for one in roles)
    inner = np.array([len(blank) for one in roles[3::4] for blank in re.findall("1(0*)(?=[12])", one)])
    assert np.mean((inner >= 1) & (inner <= 5)) > 0.85
    assert np.mean(inner == 0) < 0.03 < np.mean(inner > 8)


def test_a_short_prompt_does_not_hint_at_a_short_text():
    roles = mixed_roles([10, 100] * 6000)
    short, long = (sum(bool(re.fullmatch("2{1,8}10*", one)) for one in roles[start::2]) for start in (0, 1))
    assert short == pytest.approx(long, rel=0.12) and long > 500


def test_the_asked_share_of_blanks_is_told_and_often_all_of_a_text():
    objective = objective_of(small_recipe({"objective.length_fraction": 0.3, "objective.pinned_fraction": 1}))
    batch = Batch.after(256, [Body(np.zeros(23, int), 0)] * 3000)
    corrupted = corrupt_for_training(objective, batch, np.random.default_rng(0))
    clean = corrupted.clean
    assert not corrupted.is_told[clean.roles != 1].any()
    assert corrupted.is_told[clean.roles == 1].mean() == pytest.approx(0.3, abs=0.025)
    told = np.add.reduceat(corrupted.is_told.astype(int), clean.offsets[:-1])[clean.blank_counts == 3]
    assert np.mean(told == 3) > 0.1 and np.mean(told == 1) > 0.1


def test_a_prompt_gets_no_further_spans():
    pairs = PinnedSequences.after_prompts(Sequences.of([[9, 1, 2, 3, 4]] * 50), 2)
    spans = SpanDrawer(1, False, 5).draw(pairs.lengths, np.full(50, 2), np.random.default_rng(0))
    assert pin_spans(pairs, spans).roles.tolist() == [2, 2, 1, 0, 0] * 50


@pytest.mark.parametrize("mode", ["fixed", "variable"])
def test_a_pair_is_one_example(mode, tmp_path):
    stream = Stream(str(prepared_pairs(tmp_path / "pairs", PAIRS)), Cutting(mode, 6, "truncate"), seed=0)
    batch, padding = stream.take(0, 4), [256] * 5 * (mode == "fixed")
    kept = [pair for pair in PAIRS if len(pair[0]) < 5]  # the other has no room for a response
    expected = [([256, *(prompt + response).encode(), *padding][:6], len(prompt)) for prompt, response in kept]
    assert sorted((batch[index].tolist(), batch.prompt_lengths[index]) for index in range(4)) == sorted(expected)
    assert stream.mean_length == batch.lengths.mean()
    assert "1 are truncated; 1 more are left out" in str(stream)


def test_fine_tuning_counts_epochs_and_refuses_to_cut_unasked(did, finished_run, tmp_path):
    pairs = prepared_pairs(tmp_path / "pairs", PAIRS)
    assert "need data.seq_len=9" in train(tmp_path / "run", pairs, {"data.seq_len": 8}, status=2).stderr
    train(tmp_path / "run", pairs, {"run.init_from": finished_run, "train.epochs": 7, "data.valid": pairs})
    assert len(metrics(tmp_path / "run")) == 5
    assert metrics(tmp_path / "run")[-1]["clean_tokens"] == 7 * sum(map(len, itertools.chain(*PAIRS, ["B"] * 5)))
    assert json.loads(did("plan", "gsm8k", f"data.train={pairs}", "train.batch_size=4", "--json").out)["steps"] == 50
    assert "needs data.train" in did("plan", "gsm8k", status=2).err


def test_a_run_that_pins_nothing_sees_a_prompt_as_plain_text(finished_run, data, tmp_path):
    train(tmp_path, data, {"objective.pinned_fraction": 0})
    assert not saved(tmp_path, "weights")["pins.weight"].any()
    assert saved(finished_run, "weights")["pins.weight"].all()
