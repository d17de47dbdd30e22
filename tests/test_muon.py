"""Muon against torch's own and an SVD. test_training.py and test_layouts.py run it in the trainer."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import plain_torch
from did_megatron.estimates.memory import checkpoint_bytes
from did_megatron.estimates.scaling import Hardware
from did_megatron.optim import build_optimizer, layer_matrices
from did_megatron.optim.layer_matrices import LayerMatrices, assign_matrices
from did_megatron.tensor_shards import placements_of
from did_megatron.training.forecast import model_of
from did_megatron.training.origins import NO_DATA
from helpers import QWEN, assert_near, curve, objective_of, random_network, saved, small_recipe, train

MUON = {"optimizer.name": "muon", "optimizer.lr": 0.1, "optimizer.weight_decay": 0.3}


def moves(recipe, dtype, reference_for):
    """How far three steps move the layers' matrices, with our optimizer and with another."""
    network = random_network(recipe, 257)
    generator = torch.Generator().manual_seed(0)
    matrices = LayerMatrices(placements_of(network), torch.empty(0, dtype=dtype))
    ours = {placement.name: weight for weight, placement in matrices.placements.items()}
    start = {name: weight.detach().double() for name, weight in ours.items()}
    theirs = {name: weight.clone() for name, weight in start.items()}
    roles = {weight: role for _, weight, role in network.declared_parameters()}
    steps = build_optimizer(recipe, roles, matrices).step, reference_for(theirs)
    for _ in range(3):
        for name, weight in ours.items():
            weight.grad = torch.randn(weight.shape, generator=generator)
            theirs[name].grad = weight.grad.double()
        for step in steps:
            step()
    return ({name: side[name].detach() - start[name] for name in start} for side in (ours, theirs))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.05)])
def test_queries_keys_and_values_are_orthogonalised_apart(dtype, tolerance):
    recipe = small_recipe(QWEN | MUON)
    momenta = {}
    ours, plain = moves(recipe, dtype, lambda own: lambda: plain_torch.muon_step(own, momenta, recipe.model, 0.1, 0.3))
    assert len(ours) == 5 * recipe.model.layers
    assert_near(ours, plain, tolerance)


def test_the_other_matrices_move_as_under_torchs_muon():
    def torchs(weights):
        return torch.optim.Muon(weights.values(), 0.1, 0.3, 0.9, adjust_lr_fn="match_rms_adamw").step

    sides = moves(small_recipe(MUON), torch.float32, torchs)
    assert_near(*({name: move for name, move in side.items() if "qkv" not in name} for side in sides), 0.05)  # its bf16


def test_the_scaling_model_counts_the_flops_that_torch_does():
    recipe = small_recipe(QWEN | MUON | {"data.train": NO_DATA})
    with FlopCounterMode(display=False) as counter:
        moves(recipe, torch.float32, lambda _: lambda: None)
    step = model_of(recipe, Hardware(1, tflops=1, mfu=1))[0].step_time(recipe)
    assert 3 * step.muon * 1e12 == pytest.approx(counter.get_total_flops())


def test_ranks_get_even_shares_in_rounds_of_bounded_size():
    sizes = {f"{layer}.{rows}": rows * 4096 for layer in range(32) for rows in (4096, 6144, 14335, 14336, 14337)}
    rounds = assign_matrices(sizes, 8)
    held = torch.tensor([[sum(sizes[name] for name in names) for names in by_rank] for by_rank in rounds])
    assert held.sum() == sum(sizes.values())
    assert held.max() <= max(layer_matrices.ROUND, *sizes.values())
    assert held.sum(0).max() < 1.01 * held.sum() / 8


def _small_rounds():
    layer_matrices.ROUND = 1


def test_many_rounds_change_nothing_and_matrices_have_one_moment(data, tmp_path):
    settings = {"optimizer.name": "muon", "train.steps": 3, "optimizer.eps": 1e-4}
    train(tmp_path / "one", data, settings)
    train(tmp_path / "many", data, settings, ranks=3, prelude=_small_rounds)
    assert curve(tmp_path / "many") == pytest.approx(curve(tmp_path / "one"), rel=1e-5)
    weights = saved(tmp_path / "many", "weights")
    assert_near(weights, saved(tmp_path / "one", "weights"), 1e-5)

    matrices = {name for name, weight in weights.items() if ".branch." in name and weight.dim() > 1}
    assert set(weights) - set(saved(tmp_path / "many", "exp_avg_sq")) == matrices
    recipe = small_recipe(settings)
    kinds = ("weights", "ema", "exp_avg", "exp_avg_sq")
    stored = sum(tensor.nbytes for kind in kinds for tensor in saved(tmp_path / "many", kind).values())
    assert stored == checkpoint_bytes(recipe, objective_of(recipe).architecture)
