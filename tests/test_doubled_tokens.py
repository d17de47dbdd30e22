"""The gates on a gap's neighbours, and the count of doubled tokens."""

import numpy as np
import pytest
import torch

from did_megatron.core.model import CHUNK_LOGITS
from did_megatron.core.plain_kernels import PlainKernels
from did_megatron.evaluation.quality import doubled_percent
from helpers import CPU, assert_near, loss_and_gradients, objective_of, random_corrupted, random_network, small_recipe

GATES = {"objective.neighbour_gates": True, "objective.right_token": True}


@pytest.mark.parametrize("vocab_size", [5, 300])
def test_the_sparse_head_gives_plain_autograds_gradients(vocab_size, monkeypatch):
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", 5 * 64)
    recipe = small_recipe(GATES | {"model.width": 8})
    corrupted = random_corrupted(recipe, vocab_size)
    loss, gradients = loss_and_gradients(random_network(recipe, vocab_size), recipe, corrupted)
    expected_loss, expected = loss_and_gradients(random_network(recipe, vocab_size, PlainKernels()), recipe, corrupted)
    assert loss.nats.tolist() == pytest.approx(expected_loss.nats.tolist(), rel=1e-5)
    assert_near(gradients, expected, 1e-4)
    assert gradients["neighbour_gates.bias"][:6].abs().min() > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gate_moves_the_logit_of_its_neighbour_and_no_other(dtype):
    recipe = small_recipe(GATES | {"model.width": 8, "data.seq_len": 12})
    size = 70_000  # its ids need all three bytes
    network = random_network(recipe, size).to(dtype).requires_grad_(False)
    pack = objective_of(recipe, size).micro_batch(network, random_corrupted(recipe, size, 3), 1, CPU)
    network.neighbour_gates.reset_parameters()
    before = network.token_logits(network(pack).hidden)
    network.neighbour_gates.bias[:2] = torch.tensor([-8, -16])
    hidden = network(pack).hidden
    expected = torch.zeros_like(before)
    for row, token in enumerate(pack.tokens.tolist()):
        expected[row, token] -= 8
        if pack.packing.position[row]:
            expected[row - 1, token] -= 16
    after = network.token_logits(hidden)
    assert (after != before).equal(expected != 0)
    torch.testing.assert_close(after, before + expected, atol=0.2, rtol=0)
    torch.testing.assert_close(
        network.token_log_probs(hidden)[:, :size], after.float().log_softmax(-1), atol=0.2, rtol=0
    )


def test_doubled_tokens_are_counted_over_all_pairs():
    texts = [np.array(tokens, int) for tokens in ([1, 1, 1, 2], [], [3], [4, 5, 5, 6, 4, 7, 8, 9])]
    assert doubled_percent(texts)["doubled_percent"] == pytest.approx(100 * 3 / 10)
    assert doubled_percent([texts[0]] * 3)["doubled_percent_stderr"] == pytest.approx(0)
    assert doubled_percent(texts[1:3])["doubled_percent"] is None
