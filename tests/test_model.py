"""The packed Megatron model and sparse loss against plain dense torch."""

import copy

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import plain_torch
from did_megatron.core.batch import ModelInput, NoisyBatch, Packing, PinnedSequences
from did_megatron.core.model import CHUNK_LOGITS, Transformer
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.initialization import initialize_weights
from did_megatron.ops.kernels import Kernels
from helpers import CPU, assert_near, loss_and_gradients, objective_of, random_corrupted, random_network, small_recipe

VOCAB = 7
both_modes = pytest.mark.parametrize("mode", ["fixed", "variable"])


@both_modes
@pytest.mark.parametrize("name", ["did", "masked", "ilm"])
@pytest.mark.parametrize(("style", "weighting"), [("gpt", "bound"), ("llama", "simple"), ("gpt", "soft")])
def test_loss_and_gradients_equal_plain_torch(mode, name, style, weighting, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 5 * 64)
    recipe = small_recipe(
        {"data.mode": mode, "model.style": style, "objective.weighting": weighting, "data.seq_len": 48}
        | {"objective.name": name, "model.short_conv": weighting == "soft"}
    )
    network, corrupted = random_network(recipe, VOCAB), random_corrupted(recipe, VOCAB)
    loss, gradients = loss_and_gradients(network, recipe, corrupted)

    weights = plain_torch.float64_weights(network)
    expected_loss, expected_bound = plain_torch.loss_and_bound(weights, recipe, VOCAB, corrupted)
    expected_loss.backward()
    assert loss.total.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    assert loss.nats.sum().item() == pytest.approx(expected_bound.item(), rel=1e-5)
    assert_near(gradients, {name: weight.grad for name, weight in weights.items()}, 1e-4)


@both_modes
def test_bf16_stays_near_fp32(mode):
    recipe = small_recipe({"data.mode": mode, "data.seq_len": 200})
    network, corrupted = random_network(recipe, VOCAB).bfloat16(), random_corrupted(recipe, VOCAB)
    precise = copy.deepcopy(network).float()
    loss, gradients = loss_and_gradients(network, recipe, corrupted)
    expected_loss, expected = loss_and_gradients(precise, recipe, corrupted)
    assert loss.total.item() == pytest.approx(expected_loss.total.item(), rel=0.01)
    assert_near(gradients, expected, 0.06)


@both_modes
def test_a_sequence_does_not_depend_on_its_neighbours(mode):
    network = random_network(small_recipe({"data.mode": mode, "data.seq_len": 90, "model.short_conv": True}), VOCAB)
    network.embedding.weight.data[0] = torch.nan  # only the neighbours hold token 0
    own = torch.randint(1, VOCAB, (20,), generator=torch.Generator().manual_seed(0))
    alone = network(ModelInput(own, torch.zeros_like(own), Packing.of(torch.tensor([20]), CPU), torch.tensor([0.3])))
    tokens = torch.cat([torch.zeros(25).long(), own, torch.zeros(91).long()])
    packed = network(
        ModelInput(
            tokens,
            torch.zeros_like(tokens),
            Packing.of(torch.tensor([25, 20, 1, 90]), CPU),
            torch.tensor([0.9, 0.3, 0.1, 0.5]),
        )
    )
    for together, single in zip(packed, alone, strict=True):
        torch.testing.assert_close(together[25:45], single, rtol=1e-5, atol=1e-5)


def test_activation_checkpointing_changes_nothing_even_with_dropout():
    recipe = small_recipe({"model.dropout": 0.3})
    corrupted, results, kept = random_corrupted(recipe, VOCAB), [], []
    for recompute in (False, True):
        network, sizes = random_network(recipe, VOCAB, recompute=recompute), []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x):
            results.append(loss_and_gradients(network, recipe, corrupted)[1])
        kept.append(sum(sizes))
    assert_near(*results, 1e-6)
    assert kept[1] < kept[0] / 3


def test_a_fixed_length_sequence_that_lost_nothing_has_no_loss():
    recipe = small_recipe({"data.mode": "fixed"})
    clean = random_corrupted(recipe, VOCAB).clean
    loss, gradients = loss_and_gradients(
        random_network(recipe, VOCAB), recipe, NoisyBatch(clean, clean, np.full(9, 0.01))
    )
    assert loss.total == 0
    assert not any(gradient.any() for gradient in gradients.values())


@both_modes
@pytest.mark.parametrize(("name", "told"), [("did", 0), ("did", 0.5), ("masked", 0), ("ilm", 0)])
def test_a_micro_batch_of_filler_alone_gives_every_parameter_a_zero_gradient(mode, name, told):
    recipe = small_recipe({"data.mode": mode, "objective.name": name, "objective.length_fraction": told})
    nothing = random_corrupted(recipe, VOCAB).select([])
    loss, gradients = loss_and_gradients(random_network(recipe, VOCAB), recipe, nothing, filler=1)
    assert loss.total == 0
    assert not any(gradient.any() for gradient in gradients.values())


def test_the_bound_stays_finite_as_t_goes_to_zero():
    recipe = small_recipe({})
    clean = PinnedSequences.after_prompts(Sequences.of([[6, 1, 2, 3]] * 2))
    loss, _ = loss_and_gradients(
        random_network(recipe, VOCAB), recipe, NoisyBatch(clean, clean, np.array([1e-5, 1e-12]))
    )
    assert loss.nats[1].item() == pytest.approx(loss.nats[0].item(), rel=1e-3)


@pytest.mark.parametrize("name", ["did", "masked", "ilm"])
def test_only_rows_with_a_target_reach_the_head_and_flops_are_counted_right(name):
    recipe = small_recipe({"objective.name": name, "data.mode": "fixed", "data.seq_len": 64, "model.style": "llama"})
    network, corrupted, objective = (
        random_network(recipe, 2047),
        random_corrupted(recipe, 2047),
        objective_of(recipe, 2047),
    )
    batch = objective.micro_batch(network, corrupted, 1, CPU)
    assert batch.head_rows < len(batch.tokens) / 2

    def add_mm_flops(total, left, right, **_):
        return 2 * left[0] * left[1] * right[1]

    # The counter knows no CPU attention kernel, so it sees the other products alone.
    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: add_mm_flops}) as counter:
        objective.forward(network, batch).total.backward()
    lengths, shape = batch.packing.lengths.numpy(), network.architecture
    attention = 3 * 2 * 2 * recipe.model.width * recipe.model.layers * (lengths**2).sum()
    claimed = shape.layer_flops(lengths).sum() + shape.head_flops(batch.head_rows)
    assert counter.get_total_flops() + attention == pytest.approx(claimed, rel=0.003)


def test_initial_weights_depend_on_seed_and_name_alone_and_adaln_starts_at_zero():
    def initial(layers, seed):
        network = Transformer(objective_of(small_recipe({"model.layers": layers}), VOCAB).architecture, Kernels())
        initialize_weights(network, seed)
        return network

    name = "block.layers.1.mlp.branch.up.weight"
    assert torch.equal(initial(2, 0).get_parameter(name), initial(3, 0).get_parameter(name))
    assert not torch.equal(initial(2, 0).get_parameter(name), initial(2, 1).get_parameter(name))
    network, tokens = initial(2, 0), torch.arange(5)
    hidden = network(
        ModelInput(tokens, torch.zeros_like(tokens), Packing.of(torch.tensor([5]), CPU), torch.tensor([0.5]))
    ).hidden
    torch.testing.assert_close(hidden, network.norm(network.embedding(tokens)))


def test_a_causal_model_refuses_the_convolution():
    with pytest.raises(ValueError, match="shows each token the next one"):
        random_network(small_recipe({"objective.name": "causal", "model.short_conv": True}), VOCAB)
