"""Training in blocks: the loss against transformers and against each block by itself, the kernels, and the keys."""

import json
import shutil

import numpy as np
import pytest
import torch

import did_megatron
from causal_lms import NO_SHAPE, their_log_probs
from did_megatron.checkpoints.loading import load_weights
from did_megatron.checkpoints.weights import find_weights
from did_megatron.core import plain_kernels
from did_megatron.core.batch import CLOSED, OPEN, PinnedSequences
from did_megatron.core.model import Transformer
from did_megatron.core.plain_kernels import PlainKernels
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.errors import InputError
from did_megatron.estimates.token_cost import TokenCost
from did_megatron.extend import DID
from did_megatron.objectives import objective_for
from did_megatron.ops.flex import tile_tables
from did_megatron.ops.kernels import Kernels
from did_megatron.recipes.kernels import choose_kernels
from did_megatron.recipes.schema import KernelSettings
from did_megatron.training.origins import resolve_recipe
from helpers import (
    CPU,
    GPT2,
    QWEN,
    assert_near,
    loss_and_gradients,
    metrics,
    objective_of,
    overrides,
    random_corrupted,
    random_network,
    saved,
    small_recipe,
    start_of,
    train_each,
)

VOCAB = 70
MODELS = {
    "did": QWEN | {"objective.block": 4, "objective.lean": 0.3, "objective.block_draws": 2},
    "masked": GPT2 | {"objective.name": "masked", "objective.block": 3, "objective.shift": True},
}
each_model = pytest.mark.parametrize("keys", MODELS.values(), ids=MODELS)


def pack_of(keys, count=9, filler=3):
    recipe = small_recipe(keys)
    return objective_of(recipe, VOCAB).micro_batch(
        random_network(recipe, VOCAB), random_corrupted(recipe, VOCAB, count), filler, CPU
    )


def dense_mask(pack):
    """From the rule in words, with none of the ranges."""
    text, block, position = pack.packing.sequence, pack.segments.sequence, pack.positions
    is_clean = pack.roles == CLOSED
    start = position - pack.segments.position
    earlier = is_clean & (position < torch.where(is_clean, position + 1, start)[:, None])
    return (text == text[:, None]) & (earlier | (~is_clean & (block == block[:, None])))


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_blocks_of_one_score_as_transformers_does(family, causal_lm, words):
    source = causal_lm(family)
    keys = NO_SHAPE | {"run.init_from": source.folder, "data.train": words, "objective.block": 1, "run.dir": "unused"}
    weights = find_weights(source.folder)
    objective = objective_for(resolve_recipe("tiny", overrides(keys)), weights.tokenizer.info.vocab_size, 0)
    network = Transformer(objective.architecture, Kernels())
    load_weights(weights, [network], converts=True)
    texts = [[0, *range(5, 5 + length)] for length in (0, 9, 23)]
    batch = objective.corrupt(PinnedSequences.after_prompts(Sequences.of(texts)), np.ones(3), np.random.default_rng(0))
    loss = objective.forward(network, objective.micro_batch(network, batch, 1, CPU))
    ended = [[*text, 0][:24] for text in texts]  # a text that fills the model's length has no end
    expected = [-their_log_probs(source.model, text)[range(len(text) - 1), text[1:]].sum().item() for text in ended]
    assert loss.nats.tolist() == pytest.approx(expected, rel=1e-5)
    assert loss.total.item() == pytest.approx(1.5 * sum(expected), rel=1e-5)


@each_model
def test_a_later_token_changes_no_earlier_blocks_loss(keys):
    recipe = small_recipe(keys)
    objective, network = objective_of(recipe, VOCAB), random_network(recipe, VOCAB)
    tokens = np.random.default_rng(0).integers(0, VOCAB - 1, 24)

    def nats_of_blocks(text):
        """A prefix's bound is the sum of its blocks', and the noise of a block does not depend on what follows."""
        clean = PinnedSequences.after_prompts(Sequences.of([text]))
        pack = objective.micro_batch(
            network, objective.corrupt(clean, np.array([0.3]), np.random.default_rng(1)), 1, CPU
        )
        outputs = network(pack)
        _, log_p = network.cross_entropy(outputs.hidden, pack.targets, pack.target_weights[:, 0])
        per_row = outputs.logits.sum(1).index_add(0, pack.target_rows, log_p * pack.target_weights[:, 1])
        return pack.segments.sum(per_row.detach())[1:-1].view(-1, objective.draws).sum(1)

    before = nats_of_blocks(tokens)
    for place in range(1, 24):
        after = nats_of_blocks(np.where(np.arange(24) == place, (tokens + 1) % (VOCAB - 1), tokens))
        block = (place - 1) // objective.block
        assert after[:block].tolist() == before[:block].tolist()
        assert (after[block:] != before[block:]).all()


@each_model
def test_tiles_give_the_loss_and_gradients_of_a_dense_mask(keys, monkeypatch):
    monkeypatch.setitem(plain_kernels.TILE_ROWS, "cpu", 7)
    recipe = small_recipe(keys)
    corrupted = random_corrupted(recipe, VOCAB)
    mask = dense_mask(pack_of(keys))

    class Dense(PlainKernels):
        def block_attention(self, *_):
            return lambda *heads: self.masked_attention(*heads, mask)

    expected_loss, expected = loss_and_gradients(random_network(recipe, VOCAB, Dense()), recipe, corrupted)
    for kernels in (PlainKernels(), Kernels()):
        loss, gradients = loss_and_gradients(random_network(recipe, VOCAB, kernels), recipe, corrupted)
        assert loss.nats.tolist() == pytest.approx(expected_loss.nats.tolist(), rel=1e-5)
        assert_near(gradients, expected, 1e-4)


def test_no_mask_spans_a_pack(monkeypatch):
    sizes = []
    sdpa = PlainKernels.sdpa
    monkeypatch.setattr(PlainKernels, "sdpa", lambda *given: sizes.append(given[4].numel()) or sdpa(*given))
    recipe = small_recipe({"objective.block": 8, "data.seq_len": 400, "data.mode": "fixed", "model.layers": 1})
    loss_and_gradients(random_network(recipe, VOCAB), recipe, random_corrupted(recipe, VOCAB, 8))
    assert 0 < max(sizes) <= 192 * (400 + 2 * 192)


@each_model
@pytest.mark.parametrize("length", [24, 700])
def test_flex_attentions_tables_list_the_tiles_of_the_dense_mask(keys, length):
    pack = pack_of(keys | {"data.seq_len": length, "model.learned_positions": "null"}, count=5, filler=50)
    mask = dense_mask(pack)
    tiles = torch.nn.functional.pad(mask, (0, -len(mask) % 128) * 2).unfold(0, 128, 128).unfold(1, 128, 128).flatten(2)
    tables = tile_tables(pack.attention)
    listed = []
    for counts, indices in zip(tables[::2], tables[1::2], strict=True):
        listed.append(
            np.array([np.isin(range(len(row)), row[:count]) for count, row in zip(counts, indices, strict=True)])
        )
    partial, whole, partial_by_key, whole_by_key = map(torch.tensor, listed)
    assert partial_by_key.T.equal(partial) and whole_by_key.T.equal(whole)
    assert not (partial & whole).any() and tiles[whole].all() and not tiles[~(partial | whole)].any()
    if length == 700:
        assert whole.any() and (partial | whole).sum() <= 1.15 * tiles.any(2).sum() < tiles.any(2).numel() / 2


@each_model
def test_the_plan_counts_the_rows_and_the_scores(keys):
    keys = keys | {"data.seq_len": 200, "data.mode": "fixed", "objective.pinned_fraction": 0}
    objective, pack = objective_of(small_recipe(keys), VOCAB), pack_of(keys, count=6, filler=1)
    model = objective.architecture
    cost = TokenCost.of(objective, np.array([200]))
    assert cost.kept == pytest.approx(len(pack.tokens) / 1200, rel=0.02)
    assert cost.head_rows == pytest.approx(pack.head_rows / 1200, rel=0.03)
    products = model.matrix_weights * len(pack.tokens) + 2 * model.attention_width * int(dense_mask(pack).sum())
    assert model.layer_flops(pack.packing.lengths.numpy()).sum() == pytest.approx(6 * model.layers * products, rel=0.04)
    assert model.parameters == sum(
        weight[: role.real_rows].numel() for _, weight, role in Transformer(model).declared_parameters()
    )


def test_prompts_are_not_scored_and_move_the_blocks():
    objective = objective_of(small_recipe({"objective.block": 4}), VOCAB)
    clean = PinnedSequences.after_prompts(Sequences.of([range(9)]), np.array([2]))
    batch = objective.corrupt(clean, np.ones(1), np.random.default_rng(0))
    assert batch.tokens.tolist() == [[2, 3, 4, 5, 6], [6, 7, 8, VOCAB - 1, VOCAB - 1]]
    targets = objective.targets(batch, None, CPU)
    assert targets.rows[targets.rows < 9].tolist() == list(range(2, 9))
    assert batch.noisy.tokens[batch.noisy.roles == OPEN].tolist() == [2, 6]


class Tilted(DID):
    def rate_logits(self, logits, noise):
        return logits * noise


class Rescheduled(DID):
    def noise_level(self, t):
        return t**2


def test_a_variants_rates_apply_and_what_would_not_is_refused():
    recipe = small_recipe({"objective.block": 4})
    network, corrupted = random_network(recipe, VOCAB), random_corrupted(recipe, VOCAB)
    plain, tilted = (kind.of(recipe, VOCAB, VOCAB - 1) for kind in (DID, Tilted))
    pack = plain.micro_batch(network, corrupted, 1, CPU)
    assert plain.forward(network, pack).total != tilted.forward(network, pack).total
    with pytest.raises(InputError, match=r"also changes noise_level$"):
        Rescheduled.of(recipe, VOCAB, VOCAB - 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"block": 4, "name": "causal"}, "objective.block is only for objective.name=did or masked"),
        ({"block": 4, "name": "masked", "neighbour_gates": True}, "neighbour_gates is only for objective.name=did"),
        ({"lean": 0.5}, "objective.lean needs objective.block"),
        ({"next_token_weight": 0}, "objective.next_token_weight needs objective.block: set it to 0.5"),
        ({"block": 4, "schedule": "cosine"}, "objective.schedule has no effect with objective.block"),
        ({"block": 4, "min_t": 0}, "objective.min_t has no effect"),
        ({"block": 4, "length_fraction": 0.5}, "objective.length_fraction has no effect"),
        ({"block": 257}, "objective.block"),
        ({"block": 4, "lean": 1}, "objective.lean"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        objective_of(small_recipe({f"objective.{leaf}": value for leaf, value in keys.items()}))


def test_a_gpu_takes_flex_attention_and_refuses_flash(monkeypatch):
    monkeypatch.setattr("did_megatron.recipes.kernels.supports_bf16", lambda _: True)
    gpu = torch.device("cuda", 0)
    assert choose_kernels(KernelSettings(), gpu, "bf16", 64, True).attention == "flex"
    assert choose_kernels(KernelSettings(), gpu, "bf16", 8, True).attention == "sdpa"
    for wanted, in_blocks in (("torch-flash", True), ("flex", False)):
        with pytest.raises(InputError, match=f"kernels.attention={wanted} .* objective.block"):
            choose_kernels(KernelSettings(attention=wanted), gpu, "bf16", 64, in_blocks)


BLOCKS = {"objective.block": 4, "objective.lean": 0.3, "train.steps": 2, "eval.samples": 0}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, data, finished_run):
    """A run in blocks, and runs of one idle step that start from it or become one."""
    work = tmp_path_factory.mktemp("blocks")
    idle = {"train.steps": 1, "optimizer.lr": 1e-12, "eval.samples": 0, "run.init_from": work / "blocks"}
    dropped = {"objective.name": "causal", "objective.neighbour_gates": False}
    cases = {
        "blocks": BLOCKS | {"data.valid": data},
        "tuned": idle,
        "larger": idle | {"objective.block": 8, "objective.lean": 0},
        "whole": idle | {"objective.block": 0, "objective.neighbour_gates": True},
        "causal": idle | dropped,
        "converted": idle | {"objective.block": 4, "run.init_from": finished_run},
    }
    train_each((work / name, data, keys) for name, keys in cases.items())
    return work


def test_a_run_from_such_weights_keeps_their_blocks_unless_it_says_otherwise(runs):
    found = {}
    for name in ("tuned", "larger", "whole", "causal", "converted"):
        objective = dict(find_weights(runs / name).recipe.objective)
        found[name] = objective["block"], objective["lean"]
    assert found == {
        "tuned": (4, 0.3),
        "larger": (8, 0),
        "whole": (0, None),
        "causal": (None, None),
        "converted": (4, None),
    }
    for name in ("tuned", "larger"):
        assert_near(saved(runs / name, "weights"), saved(runs / "blocks", "ema"), 1e-5)
    assert "converting them from did to did in blocks" in (runs / "converted/train.log").read_text()


def test_a_resume_may_change_the_blocks_but_not_leave_them(runs, data, tmp_path):
    folder = shutil.copytree(runs / "blocks", tmp_path / "run")
    changes = {
        "objective.block": 6,
        "objective.lean": 0.1,
        "objective.block_draws": 2,
        "objective.next_token_weight": 1,
    }
    objective = start_of(folder, data, BLOCKS | changes | {"train.steps": 3}).inputs.objective
    assert (objective.block, objective.odds, objective.draws, objective.config.next_token_weight) == (6, 0.9, 2, 1)
    with pytest.raises(InputError, match=r"objective.block was 4 and is now 0"):
        start_of(folder, data, BLOCKS | {"objective.block": 0, "objective.lean": "null"})
    with pytest.raises(InputError, match=r"their logits depend on objective.neighbour_gates"):
        start_of(tmp_path / "new", data, {"run.init_from": folder, "objective.name": "causal"})


def test_plan_eval_and_score_agree_with_the_run(runs, data, did):
    run = runs / "blocks"
    report = json.loads(did("eval", run, "--data", data, "--samples", 3, "--judge", "none", "--json").out)
    assert report["nats_per_token"] == pytest.approx(metrics(run)[-1]["valid_bound"], rel=0.1)
    assert (report["exact"], report["samples"]["tokens_a_call"]) == (False, 1)
    score = did_megatron.load(run).score("The value", draws=8)
    assert -score.log_prob / 12 == pytest.approx(np.log(257), rel=0.1)  # nine bytes, and separators to fill a block
    keys = (["objective.name=causal"], ["objective.block=16"], ["objective.block=16", "objective.name=masked"])
    plans = [json.loads(did("plan", "small-fixed", *chosen, "--json").out) for chosen in keys]
    assert [plan["kept_tokens"] / plan["tokens"] for plan in plans] == pytest.approx([1, 1.53, 2.06], abs=0.01)
