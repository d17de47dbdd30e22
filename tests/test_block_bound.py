"""With the true score of a small language, the bound of its blocks is tight and the sampler finds the language."""

import functools
import itertools
import math
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from did_megatron.core.batch import CLOSED, PinnedSequences
from did_megatron.core.model import Outputs, Transformer
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.pretrained import Model
from did_megatron.ops.kernels import Kernels
from helpers import CPU, objective_of, slow, small_recipe
from test_true_score import BOS, LANGUAGES, LETTERS, ids

LENGTH = 8
MASK = 3


@functools.cache
def orders(size, lean):
    """Each order in which a block's places can be written, and its chance."""
    found = {}
    for order in itertools.permutations(range(size)):
        ranks = [sorted(order[step:]).index(place) for step, place in enumerate(order)]
        totals = [sum((1 - lean) ** rank for rank in range(size - step)) for step in range(size)]
        found[order] = (1 - lean) ** sum(ranks) / math.prod(totals)
    return found


@functools.cache
def true_rows(mode, lean, is_masked, before, shown, size):
    """For each of a block's rows: the chance that each token is the next to be written there."""
    table = np.zeros((1 + len(shown), 3))
    written = sum(token != MASK for token in shown)
    for text, chance in LANGUAGES[mode].items():
        whole = (BOS, *ids(text), *[BOS] * LENGTH)
        block = whole[len(before) :][:size]
        for order, odds in orders(size, lean).items() if whole[: len(before)] == before else ():
            kept, place = sorted(order[:written]), order[written]
            seen = [token if index in kept else MASK for index, token in enumerate(block)]
            if tuple(token for token in seen if is_masked or token != MASK) == shown:
                table[1 + place if is_masked else sum(index < place for index in kept), block[place]] += chance * odds
    return table + 1e-30


class Oracle(Transformer):
    """It learns what a row may see from the attention pattern alone, so a wrong pattern or cache spoils it."""

    def __init__(self, objective, mode):
        super().__init__(replace(objective.architecture, width=64, layers=1, heads=1, query_groups=1, head_size=72))
        self.use(Kernels())
        self.token_head.weight.data = torch.eye(64)
        self.facts = mode, objective.config.lean or 0, bool(objective.backbone().extra_ids)

    def forward(self, inputs):
        is_noisy = (inputs.roles != CLOSED).long()
        values = F.one_hot((is_noisy * 9 + inputs.positions.clamp(max=8)) * 4 + inputs.tokens, 72).float()[:, None]
        attend = next(iter(inputs.attention.for_layers(self, inputs.packing)))
        seen = attend(0 * values, 0 * values, values).view(-1, 2, 9, 4) > 0
        rows = []
        for row, position in enumerate(inputs.positions.tolist()):
            before, block = (tuple(part.nonzero()[:, 1].tolist()) for part in seen[row])
            lacking = int(inputs.lacking[row])
            if not is_noisy[row]:
                rows.append(true_rows(self.facts[0], 0, False, before, (), 1)[0])
            elif lacking <= 0:  # filler
                rows.append(np.ones(3))
            else:
                size = len(block) - 1 + lacking * (not self.facts[2])
                rows.append(true_rows(*self.facts, before + block[:1], block[1:], size)[position - len(before)])
        table = torch.tensor(np.array(rows))
        logits = table.sum(1, keepdim=True).log()[:, : self.architecture.spec.extra_logits]
        return Outputs(F.pad(table.log(), (0, 61)).float(), logits.float())


def true_model(name, block, lean=0, mode="variable", draws=1):
    keys = {"objective.name": name, "objective.block": block, "objective.lean": lean, "objective.block_draws": draws}
    keys |= {"objective.neighbour_gates": False}
    objective = objective_of(
        small_recipe(keys | {"data.mode": mode, "data.seq_len": 5 if mode == "fixed" else LENGTH}), 3
    )
    return InferenceModel(Oracle(objective, mode), objective, LETTERS)


def kept_chances(size, lean):
    """Each set of places that a corrupted block keeps, and its chance."""
    chances = defaultdict(float)
    for (order, odds), written in itertools.product(orders(size, lean).items(), range(size)):
        chances[frozenset(order[:written])] += odds / size
    return chances


def exact_bound(model, text, given=0):
    """The mean of the nats over every corruption of every block."""
    objective = model.objective
    one = PinnedSequences.after_prompts(Sequences.of([[BOS, *ids(text)]]), np.array([given]))
    any_draw = objective.corrupt(one, np.ones(1), np.random.default_rng(0))
    sizes = ((any_draw.is_kept | any_draw.is_missing).sum(1) - 1).tolist()
    cases = list(itertools.product(*(kept_chances(size, objective.config.lean or 0).items() for size in sizes)))
    kept = [[True, *(place in places for place in range(objective.block))] for case in cases for places, _ in case]
    objective._kept = lambda *_: np.array(kept)
    batch = objective.corrupt(one.select([0] * len(cases)), np.ones(len(cases)), np.random.default_rng(0))
    del objective._kept
    nats = objective.forward(model.network, objective.micro_batch(model.network, batch, 2, CPU)).nats
    return float(np.array([math.prod(chance for _, chance in case) for case in cases]) @ nats.numpy())


@pytest.mark.parametrize("mode", LANGUAGES)
@pytest.mark.parametrize("lean", [0, 0.6])
@pytest.mark.parametrize("block", [1, 2, 3])
@pytest.mark.parametrize("name", ["did", "masked"])
def test_the_bound_is_minus_log_p(name, block, lean, mode):
    model = true_model(name, block, lean, mode)
    language = LANGUAGES[mode]
    for text, chance in language.items():
        assert exact_bound(model, text) == pytest.approx(-math.log(chance), abs=1e-5)
    starts_alike = sum(chance for text, chance in language.items() if text.startswith("a"))
    assert exact_bound(model, "aabb", given=1) == pytest.approx(-math.log(language["aabb"] / starts_alike), abs=1e-5)


@pytest.mark.parametrize(("lean", "draws"), [(0, 1), (0.6, 3)])
def test_blocks_are_corrupted_as_the_bound_assumes(lean, draws):
    objective = true_model("did", 4, lean, draws=draws).objective
    rng = np.random.default_rng(0)
    batch = objective.corrupt(
        PinnedSequences.after_prompts(Sequences.of([[BOS, 0, 1, 0]] * 9000)), rng.random(9000), rng
    )
    found = Counter(frozenset(np.flatnonzero(row[1:]).tolist()) for row in batch.is_kept)
    shares = {places: count / 9000 / draws for places, count in found.items()}
    assert shares == pytest.approx(kept_chances(4, lean), abs=0.012)


@pytest.mark.parametrize(("name", "draws"), [("did", 2), ("masked", 1)])
def test_a_score_is_the_bound_with_the_end_and_a_prefixs_is_without(name, draws):
    model = true_model(name, 3, 0.5, draws=draws)
    score = Model(model).score("aa", prompt="b", draws=900)
    assert score.log_prob == pytest.approx(math.log(0.3 / 0.5), abs=0.06)
    model = true_model(name, 3, 0.5)
    assert exact_bound(replace(model, objective=model.objective.for_prefixes()), "a") == pytest.approx(-math.log(0.45))


@pytest.mark.parametrize(
    ("name", "block", "lean", "mode", "options"),
    [
        ("did", 3, 0.6, "variable", {}),
        ("did", 3, 0, "fixed", {}),
        ("masked", 2, 0.6, "variable", {}),
        ("did", 2, 0, "variable", {"left_to_right": True}),
        slow("did", 1, 0, "variable", {}),
        slow("masked", 3, 0, "fixed", {"left_to_right": True}),
    ],
)
def test_one_token_a_call_samples_the_language(name, block, lean, mode, options):
    samples = Model(true_model(name, block, lean, mode)).generate(1200, seed=0, **options)
    found = Counter(sample.text for sample in samples)
    assert found.keys() == LANGUAGES[mode].keys()
    assert sum(abs(found[text] / 1200 - chance) for text, chance in LANGUAGES[mode].items()) / 2 < 0.04


@pytest.mark.parametrize(("name", "lean"), [("did", 0), ("did", 0.3), ("masked", 0.3)])
def test_writing_where_the_model_is_sure_saves_calls_and_spoils_nothing(name, lean):
    """After `b`, the language has two texts, and any one token tells them apart."""
    model = Model(true_model(name, 3, lean, "fixed"))
    exact, fast = (model.generate(100, prompt="b", seed=0, **options) for options in ({}, {"confidence": 0.99}))
    assert {sample.text for sample in fast} == {"baaa", "bbbb"}
    assert {max(sample.steps) for sample in exact} == {3}
    assert np.mean([max(sample.steps) for sample in fast]) < 2.7


def test_top_p_keeps_tokens_out_of_gaps_that_the_model_hardly_wants(monkeypatch):
    model = Model(true_model("did", 3, 0.3, "fixed"))
    exact = Oracle.forward

    def unsure(self, inputs):
        hidden, logits = exact(self, inputs)
        total = logits.new_zeros(len(inputs.packing.lengths), 1).index_add(0, inputs.packing.sequence, logits.exp())
        return Outputs(hidden, (logits.exp() + 0.03 * total[inputs.packing.sequence]).log())

    monkeypatch.setattr(Oracle, "forward", unsure)
    found = [{one.text for one in model.generate(200, prompt="a", seed=0, top_p=top_p)} for top_p in (0.999, 0.9)]
    assert found[0] > found[1] == {"aabb", "abab"}
