"""The flash-attn package's own operator, which a run takes where it is installed, under `torch.compile`."""

import pytest

from did_megatron.ops.kernels import Kernels
from fake_flash import FLASH_ATTN, stand_in_for_flash_attns_cuda_kernels
from helpers import (
    QWEN,
    assert_near,
    compile_once,
    forked,
    loss_and_gradients,
    needs_the_gpu_stack,
    random_corrupted,
    random_network,
    small_recipe,
)

pytestmark = [
    pytest.mark.rehearsal,
    needs_the_gpu_stack,
    pytest.mark.skipif(not FLASH_ATTN.exists(), reason="needs `make rehearse`"),
]


def _compare_with_sdpa(settings, loses_the_keys_gradient):
    from fake_gpu import generate_code_for_an_h100

    generated, cuda = generate_code_for_an_h100(), stand_in_for_flash_attns_cuda_kernels()
    compile_once()
    if loses_the_keys_gradient:
        backward = cuda.varlen_bwd
        cuda.varlen_bwd = lambda *given: backward(*given[:7], given[7].zero_().clone(), *given[8:])
    recipe = small_recipe(settings)
    networks = [random_network(recipe, 70, Kernels("flash-attn", compile=True, products="fused"))]
    networks.append(random_network(recipe, 70))
    for count in (9, 14, 5):
        corrupted = random_corrupted(recipe, 70, count, seed=count)
        assert_near(*(loss_and_gradients(network, recipe, corrupted)[1] for network in networks), 1e-4)
    for direction in ("forward", "backward"):
        assert f"torch.ops.flash_attn._flash_attn_varlen_{direction}.default(" in "".join(generated)


@pytest.mark.parametrize("settings", [QWEN, {"objective.name": "causal"}], ids=["grouped", "causal"])
def test_it_is_one_graph_for_all_packs_with_sdpas_gradients(settings):
    result = forked(_compare_with_sdpa, settings, False)
    assert result.statuses == [0], result.stderr


def test_a_gradient_that_its_kernel_does_not_write_is_noticed():
    assert "is off by" in forked(_compare_with_sdpa, {"objective.name": "causal"}, True).stderr
