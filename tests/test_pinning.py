"""Pinned spans, and prompts and responses on their way into training."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest

from did_megatron.core.batch import PinnedSequences
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.stream import Stream
from did_megatron.objectives.spans import draw_spans, pin_spans
from helpers import metrics, prepared_pairs, saved, train

PAIRS = [("ab", "c"), ("", "de"), ("fgh", ""), ("ij", "klmno"), ("pqrstuv", "w")]


def test_pinned_spans_are_valid_and_varied():
    rng = np.random.default_rng(0)
    plain = PinnedSequences.after_prompts(Sequences.of(np.zeros(length) for length in [1, 2, 3, 60] * 1000))
    pinned = pin_spans(plain, draw_spans(plain.lengths, 0 * plain.lengths, 0.5, rng))
    roles = ["".join(map(str, pinned.roles_of(index))) for index in range(len(pinned))]
    # Each starts pinned, has a blank, and never has a free token after a closed gap.
    assert all(one[0] != "0" and "1" in one and "20" not in one for one in roles)
    assert {one for one in roles if len(one) == 2} == {"10", "11", "12", "21"}
    long = [one for one in roles[3::4] if one != "1" + "0" * 59]
    assert len(long) == pytest.approx(500, abs=50)
    assert np.mean([one.count("0") for one in long]) == pytest.approx(30, abs=3)
    assert all(Counter(one.count("1") for one in long)[blanks] > 10 for blanks in (1, 2, 3, 4))
    assert (plain.free_counts == plain.lengths - 1).all()


def test_a_prompt_gets_no_further_spans():
    pairs = PinnedSequences.after_prompts(Sequences.of([[9, 1, 2, 3, 4]] * 50), 2)
    spans = draw_spans(pairs.lengths, np.full(50, 2), 1, np.random.default_rng(0))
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
