"""The products of each library against float64, their way into the gradients' sums, and bf16 on a CPU that lacks it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from did_megatron.core.model import CHUNK_LOGITS
from did_megatron.diagnostics.kernels import product_error
from did_megatron.ops import products
from did_megatron.ops.gradient_sums import GradientSum, attach_sum
from did_megatron.ops.kernels import Kernels
from did_megatron.optim.muon import orthogonalized
from helpers import (
    CPU,
    QWEN,
    assert_near,
    loss_and_gradients,
    objective_of,
    random_corrupted,
    random_network,
    small_recipe,
)


class _Operators(TorchDispatchMode):
    """The names of the operators that run, each with the types of its operands."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        self.seen |= {(operator.overloadpacket.__name__, x.dtype) for x in tree_leaves(arguments) if torch.is_tensor(x)}
        return operator(*arguments, **(options or {}))

    def products(self):
        return {
            (name, dtype)
            for name, dtype in self.seen
            if any(part in name for part in ("mm", "linear", "conv", "attention"))
        }


@pytest.mark.parametrize("kernel", ["torch", "fused", "onednn"])
def test_a_large_linear_map_and_its_summed_gradient_match_float64(kernel):
    with _Operators() as operators:
        assert product_error(Kernels(products=kernel), CPU, torch.float32) < 1e-5
    names = {name for name, dtype in operators.products() if dtype == torch.float32}
    assert names.isdisjoint({"mm", "addmm", "addmm_"}) == (kernel == "onednn"), names


@pytest.mark.parametrize("kernel", ["fused", "onednn"])
@pytest.mark.parametrize("rows_a_chunk", [64, 1000])
def test_a_models_gradients_reach_their_sums_with_no_copy_in_autograd(kernel, rows_a_chunk, monkeypatch):
    monkeypatch.setattr(products, "SMALLEST_FOR_ONEDNN", 1)
    monkeypatch.setattr(products, "FEWEST_ROWS_TO_REPACK", 50)
    monkeypatch.setattr(products, "_ONEDNN_ROWS", 48)
    monkeypatch.setitem(CHUNK_LOGITS, "cpu", rows_a_chunk * 128)
    recipe = small_recipe({"model.attention_bias": "all"})
    objective, network = objective_of(recipe, 70), random_network(recipe, 70, Kernels(products=kernel))
    packs = [random_corrupted(recipe, 70, 30, seed) for seed in range(2)]
    first, second = (loss_and_gradients(random_network(recipe, 70), recipe, pack)[1] for pack in packs)
    weights = dict(network.named_parameters())
    sums = {name: GradientSum(torch.full_like(weight, torch.nan)) for name, weight in weights.items()}
    for name, total in sums.items():
        attach_sum(weights[name], total)
    for pack in packs:
        (objective.forward(network, objective.micro_batch(network, pack, 3, CPU)).total / 4).backward()

    left_to_autograd = {name for name, weight in weights.items() if weight.grad is not None and weight.dim() == 2}
    assert left_to_autograd == {"embedding.weight", "rate_head.weight"}
    found = {name: 4 * (sums[name].total if weight.grad is None else weight.grad) for name, weight in weights.items()}
    assert_near(found, {name: first[name] + second[name] for name in first}, 1e-4)


@pytest.mark.parametrize("kernel", ["fused", "torch"])
def test_a_cpu_without_bf16_multiplies_in_fp32_and_gets_the_same_gradients(kernel, monkeypatch):
    recipe = small_recipe(QWEN)
    network, corrupted = random_network(recipe, 70, Kernels(products=kernel)).bfloat16(), random_corrupted(recipe, 70)
    gradients, types = {}, {}
    for has_bf16 in (True, False):
        monkeypatch.setattr(products, "cpu_has_bf16", lambda has_bf16=has_bf16: has_bf16)
        with _Operators() as operators:
            gradients[has_bf16] = loss_and_gradients(network, recipe, corrupted)[1]
            orthogonalized(torch.ones(1, 4, 8, dtype=torch.bfloat16))
        types[has_bf16] = {dtype for _, dtype in operators.products()}
    assert torch.bfloat16 in types[True] - types[False]
    assert_near(gradients[False], gradients[True], 0.05)
