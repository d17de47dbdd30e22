"""A run that starts from another objective's weights starts where they left off."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import did_megatron
from causal_lms import CONFIGS, IDS, NO_SHAPE, our_log_probs, random_sequences, their_log_probs
from did_megatron.checkpoints.loading import FOLDED_NOISE, load_shards, load_weights
from did_megatron.checkpoints.weights import find_weights
from did_megatron.core.batch import PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.model import Transformer
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.errors import InputError
from did_megatron.extend import BackboneSpec
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.templates import Template
from did_megatron.objectives import BUILT_IN
from did_megatron.ops.kernels import Kernels
from did_megatron.tensor_shards import placements_of, shards_of
from helpers import CPU, UNSET, assert_near, curve, metrics, saved, start_of, train, train_each
from outside import NextToken


def first_network(start, causal=False):
    """The network as that run would start it, perhaps under causal attention."""
    architecture = start.inputs.architecture
    network = Transformer(replace(architecture, spec=replace(architecture.spec, causal=causal)), Kernels())
    load_weights(start.weights, [network], start.converts)
    return network


@pytest.fixture
def start_from(causal_lm, words, tmp_path):
    def start(family, settings):
        return start_of(tmp_path, words, NO_SHAPE | {"run.init_from": causal_lm(family).folder} | settings)

    return start


@pytest.mark.parametrize(
    ("family", "name", "mode"),
    [
        *((family, "did", "variable") for family in CONFIGS),
        *(("qwen3", name, "fixed") for name in BUILT_IN),
        ("gpt2", "masked", "variable"),
    ],
)
def test_under_causal_attention_the_first_logits_are_the_sources(family, name, mode, start_from, causal_lm):
    network = first_network(start_from(family, {"objective.name": name, "data.mode": mode}), causal=True)
    expected = torch.cat([their_log_probs(causal_lm(family).model, tokens) for tokens in random_sequences()])
    assert (our_log_probs(network, random_sequences()) - expected).abs().max() <= 1e-5


@pytest.mark.parametrize("t", [0.1, 0.5, 0.9, 1.0])
def test_the_first_rates_add_up_to_what_a_text_of_the_priors_length_loses(t, start_from):
    start = start_from("gpt2", {"data.seq_len": 60})
    objective = start.inputs.objective
    network = first_network(start)
    clean = PinnedSequences.after_prompts(Sequences.of(random_sequences([31] * 400)))
    noisy = objective.corrupt(clean, np.full(400, t), np.random.default_rng(0))
    batch = objective.micro_batch(network, noisy, 1, CPU)
    with torch.no_grad():
        outputs = network(batch)
    rates = objective.log_rates(outputs, batch.roles, batch.packing, batch.noise, None).exp()
    assert rates.sum().item() / 400 == pytest.approx(30 * t, rel=0.05)


def test_a_gap_is_shown_the_token_to_its_right_and_none_of_the_next_sequence(start_from):
    network = first_network(start_from("llama", {}), causal=True)
    (first, second) = random_sequences([5, 3])
    before = our_log_probs(network, [first, second])
    network.right_token.weight.data.copy_(torch.eye(32))
    rows = network.token_head.weight.detach()[:IDS]
    shown = rows[first[1:]] / rows[first[1:]].square().mean(1, keepdim=True).sqrt()
    expected = torch.cat([before[:4] + shown @ rows.T, before[4:5]]).log_softmax(-1)
    torch.testing.assert_close(our_log_probs(network, [first, second])[:5], expected, atol=1e-4, rtol=1e-4)


def test_a_masked_token_is_first_predicted_as_the_source_predicts_it(start_from, causal_lm):
    start = start_from("llama", {"objective.name": "masked", "data.mode": "fixed"})
    (tokens,) = random_sequences([24])
    objective = start.inputs.objective
    network = first_network(start, causal=True)
    clean = PinnedSequences.after_prompts(Sequences.of([tokens]), 22)
    batch = objective.micro_batch(network, objective.corrupt(clean, np.ones(1), np.random.default_rng(0)), 1, CPU)
    expected = their_log_probs(causal_lm("llama").model, tokens)[22]
    assert objective.forward(network, batch).nats.item() == pytest.approx(-expected[tokens[23]].item(), rel=1e-5)
    torch.testing.assert_close(network.embedding.weight[IDS], network.embedding.weight[:IDS].mean(0))

    model = InferenceModel(network, objective, start.inputs.train.tokenizer)
    with_bos = their_log_probs(causal_lm("llama").model, [0, *tokens[1:23].tolist()])[22]
    template = Template.of_tokens(tokens[1:23].tolist(), model.tokenizer)
    (sample,) = model.fill([template], SamplerSettings(temperature=0), 0)
    assert sample.tokens[-1] == with_bos.argmax().item()


@pytest.fixture(scope="module")
def sources(data, tmp_path_factory):
    """A short run of each objective, at a rate that moves adaLN far from its start."""
    folder = tmp_path_factory.mktemp("sources")
    train_each((folder / name, data, {"objective.name": name, "optimizer.lr": 0.05}) for name in BUILT_IN)
    return folder


@pytest.mark.parametrize(("source", "name"), list(itertools.permutations(BUILT_IN, 2)))
def test_any_objective_starts_from_any_others_logits(source, name, sources, data, tmp_path):
    start = start_of(tmp_path, data, {"run.init_from": sources / source, "objective.name": name})
    theirs = InferenceModel.of(find_weights(sources / source), CPU).network
    sequences = random_sequences((20, 5), 257)
    ours = first_network(start, theirs.architecture.spec.causal)
    torch.testing.assert_close(our_log_probs(ours, sequences), our_log_probs(theirs, sequences, FOLDED_NOISE))
    assert start.notes[-1].startswith(f"converting them from {source} to {name}")
    assert start.inputs.recipe.objective.shift == (True if name == "masked" else None)


@pytest.mark.parametrize(
    ("source", "name"), [("did", "masked"), ("masked", "did"), ("gpt2", "did"), ("qwen3", "masked")]
)
def test_any_stretches_of_the_weights_convert_as_the_whole_does(source, name, sources, data, start_from, tmp_path):
    if source in BUILT_IN:
        start = start_of(tmp_path, data, {"run.init_from": sources / source, "objective.name": name})
    else:
        start = start_from(source, {"objective.name": name})
    network = Transformer(start.inputs.architecture, Kernels())
    for rank in range(7):
        shards = []
        for weight, placement in placements_of(network):
            first, end = (weight.numel() * edge // 7 for edge in (rank, rank + 1))
            shards += placement.shards(weight.detach().view(-1)[first:end], first)
        load_shards(start.weights, network, shards, start.converts, 0)
    assert_near(network.state_dict(), first_network(start).state_dict(), 0)


LLAMA = {"model.style": "llama", "optimizer.lr": 0.05}


@pytest.fixture(scope="module")
def llamas(data, tmp_path_factory):
    """A run with adaLN, one with the right token too, and a conversion of the first."""
    folder = tmp_path_factory.mktemp("llamas")
    runs = {
        "did": LLAMA,
        "right": LLAMA | {"objective.right_token": True},
        "masked": {"run.init_from": folder / "did", "objective.name": "masked", "train.steps": 2},
    }
    train_each((folder / name, data, keys) for name, keys in runs.items())
    return folder


@pytest.mark.parametrize("name", ["masked", "ilm", "causal"])
def test_in_the_llama_style_the_folded_model_has_adalns_shift_too(name, llamas, data, tmp_path):
    start = start_of(tmp_path, data, {"run.init_from": llamas / "did", "objective.name": name})
    theirs = InferenceModel.of(find_weights(llamas / "did"), CPU).network
    sequences = random_sequences((20, 5), 257)
    ours = first_network(start)
    torch.testing.assert_close(our_log_probs(ours, sequences), our_log_probs(theirs, sequences, FOLDED_NOISE))
    assert start.inputs.architecture.parameters == sum(shard.values.numel() for shard in shards_of(ours))


def test_the_bias_that_holds_the_shift_stays_with_the_weights(llamas, data, did, tmp_path):
    run = llamas / "masked"
    sequences = random_sequences((20, 5), 257)
    did("export", run, "--out", tmp_path / "export", "--precision", "fp32")
    back = start_of(tmp_path / "back", data, {"run.init_from": tmp_path / "export"})
    theirs = InferenceModel.of(find_weights(run), CPU).network
    torch.testing.assert_close(our_log_probs(first_network(back), sequences), our_log_probs(theirs, sequences))
    assert start_of(run, data, {"objective.name": "masked"}).inputs.recipe.model.norm_bias
    with pytest.raises(InputError, match=r"model\.norm_bias was true and is now false"):
        start_of(run, data, {"objective.name": "masked", "model.norm_bias": False})


def test_what_would_lose_a_part_of_the_sources_logits_is_refused(llamas, data, tmp_path):
    keys = {"run.init_from": llamas / "did", "objective.name": "masked"}
    with pytest.raises(InputError, match=r"model\.norm_bias=false leaves no place for their adaLN's shift"):
        start_of(tmp_path, data, keys | {"model.norm_bias": False})
    keys["run.init_from"] = llamas / "right"
    with pytest.raises(InputError, match=r"depend on objective\.right_token, a path that masked has no place for"):
        start_of(tmp_path, data, keys)
    assert start_of(tmp_path, data, keys | {"objective.right_token": False}).converts


class SeesTheRightToken(NextToken):
    def backbone(self):
        return BackboneSpec(right_token=True)


def test_a_right_token_path_is_kept_by_an_objective_that_has_one(llamas, data, tmp_path):
    keys = {"objective.name": "test_converting:SeesTheRightToken", "run.init_from": llamas / "right"}
    ours = first_network(start_of(tmp_path, data, keys))
    theirs = InferenceModel.of(find_weights(llamas / "right"), CPU).network
    sequences = random_sequences((20, 5), 257)
    torch.testing.assert_close(our_log_probs(ours, sequences), our_log_probs(theirs, sequences, FOLDED_NOISE))


@pytest.fixture(scope="module")
def converted(causal_lm, words, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    settings = NO_SHAPE | {"run.init_from": causal_lm("qwen3").folder, "optimizer.eps": 1e-4, "train.steps": 3}
    train_each((folder / name, words, settings | {"objective.name": name}) for name in ("did", "masked"))
    return folder, settings


@pytest.mark.slow
@pytest.mark.parametrize("name", ["masked", "did"])
def test_a_conversion_is_the_same_on_any_layout(name, converted, words, tmp_path):
    folder, settings = converted
    train(tmp_path, words, settings | {"objective.name": name, "parallel.tp": 2, "parallel.pp": 2}, ranks=4)
    assert curve(tmp_path) == pytest.approx(curve(folder / name), rel=1e-5)
    assert_near(saved(tmp_path, "weights"), saved(folder / name, "weights"), 1e-4)


def test_every_new_weight_learns(converted):
    assert [name for name, moment in saved(converted[0] / "did", "exp_avg").items() if not moment.any()] == []
    assert all(line["skipped_steps"] == 0 for line in metrics(converted[0] / "did"))


@pytest.mark.parametrize(
    ("name", "leaf", "value", "other"), [("did", "prior_length", 12, 5), ("masked", "shift", True, False)]
)
def test_what_a_conversion_set_stays_with_the_weights(name, leaf, value, other, converted, words, did, tmp_path):
    run = converted[0] / name
    settings = converted[1] | {"objective.name": name, "train.steps": 9}
    did("export", run, "--out", tmp_path / "export")
    tuned = {"run.init_from": tmp_path / "export", "data.seq_len": 40}
    for folder, changes in ((run, {"run.init_from": UNSET}), (tmp_path / "new", tuned)):
        assert dict(start_of(folder, words, settings | changes).inputs.recipe.objective)[leaf] == value
        with pytest.raises(InputError, match=f"objective.{leaf} was {str(value).lower()} and is now"):
            start_of(folder, words, settings | changes | {f"objective.{leaf}": other})
    assert did_megatron.load(run).generate(2, seed=0) == did_megatron.load(tmp_path / "export").generate(2, seed=0)


def test_another_objectives_key_is_refused(data, tmp_path):
    with pytest.raises(InputError, match=r"objective\.shift is only for objective\.name=masked"):
        start_of(tmp_path, data, {"objective.shift": True})
