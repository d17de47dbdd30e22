"""The core alone, with no recipe, and the fast kernels against its plain ones."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from did_megatron.core.batch import AttentionPattern, ModelInput, Packing, PinnedSequences
from did_megatron.core.config import Architecture, ProcessConfig, SamplerSettings
from did_megatron.core.did import DeletionInsertion
from did_megatron.core.model import Transformer
from did_megatron.core.plain_kernels import PlainKernels
from did_megatron.core.samplers import Sampler, sample
from did_megatron.ops.kernels import Kernels
from helpers import CPU, GPT2, QWEN, assert_near, loss_and_gradients, random_corrupted, random_network, small_recipe


def test_the_core_learns_a_text_with_plain_torch_and_no_recipe():
    torch.manual_seed(0)
    process, rng = (
        DeletionInsertion(ProcessConfig(vocab_size=5, separator=4, seq_len=5, fixed_length=True)),
        np.random.default_rng(0),
    )
    shape = {"layers": 1, "width": 32, "heads": 2, "query_groups": 2, "head_size": 16, "inner_width": 64}
    network = Transformer(Architecture(vocab_size=5, seq_len=5, spec=process.backbone(), **shape))
    for _, parameter, role in network.declared_parameters():
        torch.nn.init.normal_(parameter, role.mean, role.std)
    clean = PinnedSequences(np.tile([4, 2, 0, 3, 1], 16), np.arange(17) * 5, np.tile(np.int8([1, 0, 0, 0, 0]), 16))
    adam = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(100):
        noisy = process.corrupt(clean, rng.uniform(0.1, 1, 16), rng)
        adam.zero_grad()
        process.forward(network, process.micro_batch(network, noisy, 1, CPU)).total.backward()
        adam.step()
    given = PinnedSequences.of_templates([[[4], []]])
    (text,) = sample(network, Sampler(process), given, np.array([5]), SamplerSettings(32, temperature=0), [0])
    assert text.tokens == [4, 2, 0, 3, 1]


@pytest.mark.parametrize(
    "keys",
    [{}, QWEN | {"data.mode": "fixed"}, GPT2 | {"objective.name": "masked"}, {"objective.name": "causal"}],
    ids=["did", "qwen", "gpt2", "causal"],
)
def test_the_fast_kernels_give_the_plain_ones_loss_and_gradients(keys):
    recipe = small_recipe(keys)
    (fast_loss, fast), (plain_loss, plain) = (
        loss_and_gradients(random_network(recipe, 7, kernels), recipe, random_corrupted(recipe, 7))
        for kernels in (Kernels(products="fused"), PlainKernels())
    )
    torch.testing.assert_close(fast_loss.nats, plain_loss.nats, rtol=1e-4, atol=1e-4)
    assert_near(fast, plain, 1e-4)


def _inputs(lengths, noise, **more):
    tokens = torch.arange(sum(lengths)) % 7
    return ModelInput(tokens, tokens * 0, Packing.of(torch.tensor(lengths), CPU), torch.tensor(noise), **more)


class _Within(AttentionPattern):
    """A mask of the test's own, on the whole pack."""

    def __init__(self, packing):
        self.mask = packing.sequence[:, None] == packing.sequence

    def for_layers(self, network, packing):
        def attend(*qkv):
            return network.kernels.sdpa(*(x.transpose(0, 1)[None] for x in qkv), self.mask)[0].transpose(0, 1)

        return [attend] * len(network.blocks)


@pytest.mark.parametrize("keys", [{}, GPT2], ids=["rope", "table"])
@pytest.mark.parametrize("kernels", [PlainKernels(), Kernels()], ids=["plain", "fast"])
def test_one_sequence_with_its_own_segments_positions_and_mask_is_two(keys, kernels):
    network, two = random_network(small_recipe(keys), 7, kernels), _inputs([4, 6], [0.2, 0.9])
    one = _inputs(
        [10], [0.2, 0.9], segments=two.packing, positions=two.packing.position, attention=_Within(two.packing)
    )
    torch.testing.assert_close(network(one), network(two))
    for change in (
        {"positions": torch.arange(10) * 2},
        {"attention": AttentionPattern()},
        {"noise": one.noise.flip(0)},
    ):
        assert not torch.allclose(network(replace(one, **change)).hidden, network(two).hidden, atol=1e-3)


def test_parameters_declare_their_roles():
    network = random_network(small_recipe(QWEN | {"model.layers": 1}), 7)
    roles = {name.removeprefix("block.layers.0."): role for name, _, role in network.declared_parameters()}

    def those(test):
        return {name.replace(".branch", "").removesuffix(".weight") for name, role in roles.items() if test(role)}

    matrices = {"attention.qkv", "attention.out", "mlp.gate", "mlp.up", "mlp.out"}
    assert those(lambda role: role.matrix_rows) == matrices
    split_biases = {"attention.qkv.bias", "token_head.bias"}
    assert those(lambda role: role.split is not None) == matrices | split_biases | {"embedding"}
    assert those(lambda role: role.std) == matrices | {"embedding", "rate_head", "time.first", "time.second"}
    assert all(role.decays == (weight.dim() > 1) for _, weight, role in network.declared_parameters())
