"""A fixed-length model that knows its windows exactly gives a short text its true probability."""

import itertools
import math

import numpy as np
import pytest
import torch

from did_megatron.core.model import Outputs
from did_megatron.generation.inference import InferenceModel
from exact import segments, true_score
from helpers import objective_of, small_recipe
from test_true_score import LETTERS, Oracle, ids

# A stream of documents in which each token depends on the one before. The separator is ^.
NEXT = {"a": {"a": 0.1, "b": 0.7, "^": 0.2}, "b": {"a": 0.4, "b": 0.1, "^": 0.5}, "^": {"a": 0.8, "b": 0.19, "^": 0.01}}
MASK, ROOM = 3, 4


def chance(text):
    """Of the rest of a stretch of the stream, given its first token."""
    return math.prod(NEXT[before][after] for before, after in itertools.pairwise(text))


STREAM = {ids("^" + "".join(window)): chance(window) / 3 for window in itertools.product("ab^", repeat=ROOM)}
PAIRS = {ids("^a^^^"): 0.9, ids("^b^^^"): 0.06, ids("^ab^^"): 0.04}


class Windows(Oracle):
    """The true score, or the true conditionals, of a distribution over windows. It takes every input for one."""

    def __init__(self, recipe, windows):
        self.architecture, self.windows, self.known = objective_of(recipe, 3).architecture, windows, {}
        self.rows_of = self.conditionals if recipe.objective.name == "masked" else self.scores

    def scores(self, y, roles):
        pinned = np.count_nonzero(roles)
        whole_roles = roles[:pinned] + (0,) * (ROOM + 1 - pinned)
        fills = {tuple(segments(x, whole_roles)): p for x, p in self.windows.items() if x[:pinned] == y[:pinned]}
        score = true_score(fills, segments(y, roles), 0.5, 3) + 1e-300
        return np.log(np.hstack([score, score.sum(1, keepdims=True)]))

    def conditionals(self, y, roles):
        rows = np.full((len(y), 3), 1e-300)
        for x, p in self.windows.items():
            if all(seen in (token, MASK) for seen, token in zip(y, x, strict=False)):
                rows[range(len(y)), x[: len(y)]] += p
        return np.log(rows)

    def outputs(self, tokens, roles, packing, deleted):
        parts, lengths = [], packing.lengths.tolist()
        for y, own in zip(tokens.split(lengths), roles.split(lengths), strict=True):
            key = tuple(y.tolist()), tuple(own.tolist())
            if key not in self.known:
                self.known[key] = self.rows_of(*(key if own[0] else ((2,), (1,))))  # the filler is one free token
            parts.append(self.known[key])
        rows = torch.from_numpy(np.vstack(parts))
        return Outputs(rows[:, :3], rows[:, 3:])


def log_prob(name, windows, prompt, text, ends=True):
    recipe = small_recipe({"objective.name": name, "data.mode": "fixed", "data.seq_len": ROOM + 1})
    objective = objective_of(recipe, 3)
    model = InferenceModel(Windows(recipe, windows), objective if ends else objective.for_prefixes(), LETTERS)
    bound = model.conditional_elbo(list(ids(prompt)), list(ids(text)), 2000, 0)
    assert (bound.tokens, bound.variance < 0.04) == (len(text), True)
    return pytest.approx(-bound.nats, abs=3.5 * math.sqrt(bound.variance))


@pytest.mark.parametrize("name", ["did", "masked"])
@pytest.mark.parametrize(("prompt", "text"), [("", "b"), ("", "ab"), ("a", "b"), ("b", "")])
def test_a_score_is_that_of_a_whole_document(name, prompt, text):
    assert math.log(chance(f"^{prompt}"[-1] + text + "^")) == log_prob(name, STREAM, prompt, text)


@pytest.mark.parametrize("name", ["did", "masked"])
@pytest.mark.parametrize(("prompt", "text"), [("", "b"), ("a", "b"), ("a", "aa")])
def test_the_harnesss_answers_do_not_pay_for_ending(name, prompt, text):
    assert math.log(chance(f"^{prompt}"[-1] + text)) == log_prob(name, STREAM, prompt, text, ends=False)


@pytest.mark.parametrize("name", ["did", "masked"])
def test_a_model_of_pairs_is_given_their_padding(name):
    assert math.log(0.04 / 0.94) == log_prob(name, PAIRS, "a", "b")
