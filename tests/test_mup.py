"""`model.base_width`: the coordinate check, and the trainer against muP as it is published, with multipliers."""

import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import did_megatron
import plain_torch
from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.stream import Stream
from did_megatron.diagnostics.parity import PlainTrainer
from did_megatron.errors import InputError
from did_megatron.ops.kernels import Kernels
from did_megatron.optim.adamw import AdamW
from did_megatron.optim.base import check_optimizer
from did_megatron.training.corruption import corrupt_for_training
from helpers import (
    CPU,
    assert_identical_runs,
    assert_near,
    curve,
    objective_of,
    saved,
    slow,
    small_recipe,
    start_of,
    train,
    train_each,
)

WIDTHS = (32, 64, 128, 256, 512)
EXTRAS = {"model.short_conv": True, "objective.neighbour_gates": True, "objective.length_fraction": 0.5}
KINDS = {
    "adaLN": EXTRAS | {"objective.right_token": True},
    "fixed": {"data.mode": "fixed", "model.style": "llama", "model.short_conv": True},
    "tied": {"objective.name": "masked", "model.tied_embeddings": True, "model.learned_positions": 128},
    "tied adaLN": EXTRAS | {"model.tied_embeddings": True, "objective.right_token": True},
}


def activations(network, batch):
    found = {}
    modules = {"embedding": network.embedding} | {f"layer {index}": one for index, one in enumerate(network.blocks)}
    hooks = [
        module.register_forward_hook(lambda _, __, output, name=name: found.update({name: output}))
        for name, module in modules.items()
    ]
    with torch.no_grad():
        outputs = network(batch)
        found["logits"] = network.token_logits(outputs.hidden)
    for hook in hooks:
        hook.remove()
    # At fixed length the rates are normalised over a sequence, so their logits' size means nothing.
    return found | ({"rate and lengths": outputs.logits} if network.time else {})


def sizes_after_ten_steps(settings, data):
    """The root mean square of each activation, and of its change."""
    recipe = small_recipe(settings)
    objective = objective_of(recipe)
    trainer = PlainTrainer(recipe, objective, Kernels(), CPU)
    stream = Stream(str(data), Cutting(recipe.data.mode, 24), 0)
    rng = np.random.default_rng(0)
    corrupted = [corrupt_for_training(objective, stream.take(12 * step, 12), rng) for step in range(11)]
    probe, *batches = (objective.micro_batch(trainer.network, one, 1, CPU) for one in corrupted)
    before = activations(trainer.network, probe)
    for batch in batches:
        trainer.step([batch], 12 * 23, recipe.optimizer.lr)
    after = activations(trainer.network, probe)
    changes = {f"change of {name}": after[name] - before[name] for name in after}
    sizes = {name: values.square().mean().sqrt() for name, values in (after | changes).items()}
    return {name: float(size.nan_to_num(math.inf)) for name, size in sizes.items()}


def spreads(settings, data, widths):
    """For each size, its largest value over the widths divided by its smallest."""
    shapes = ({"model.width": width, "model.heads": width // 16} for width in widths)
    sizes = [sizes_after_ten_steps(shape | settings, data) for shape in shapes]
    return {name: max(one[name] for one in sizes) / min(one[name] for one in sizes) for name in sizes[0]}


QUICK = [("adaLN", "adamw"), ("fixed", "muon"), ("tied", "adamw")]
CASES = [(kind, optimizer) for kind in KINDS for optimizer in ("adamw", "muon")]


@pytest.mark.parametrize(
    ("kind", "optimizer", "widths"), [(*case, (32, 256)) for case in QUICK] + [slow(*case, WIDTHS) for case in CASES]
)
def test_activations_and_their_changes_keep_their_size_only_with_a_base_width(kind, optimizer, widths, data):
    # At a lower rate, the logits after ten steps are still mostly their random start, which muP shrinks with the width.
    settings = KINDS[kind] | {"optimizer.name": optimizer, "optimizer.lr": 4e-3}
    with_base = spreads(settings | {"model.base_width": 32}, data, widths)
    without = spreads(settings, data, widths)
    print(f"{kind}, {optimizer}: {max(with_base.values()):.2f} with a base width, {max(without.values()):.1f} without")
    assert max(with_base.values()) < 2, with_base
    assert max(without.values()) > 2, without


def published_mup(recipe, data, ratio):
    """Three steps as in Yang et al. (2022), table 8: the heads start and learn as at any width, and are multiplied."""
    start = PlainTrainer(recipe, objective_of(recipe), Kernels(), CPU).network
    heads = ("token_head.weight", "rate_head.weight")
    weights = {name: weight[:257].detach() for name, weight in plain_torch.float64_weights(start).items()}
    weights = {name: (weight * ratio if name in heads else weight).requires_grad_() for name, weight in weights.items()}
    for name in ("embedding.weight", "token_head.weight"):
        assert weights[name].std().item() == pytest.approx(math.sqrt(0.4 * ratio / recipe.model.width), rel=0.05)
    hidden = {
        name: weight for name, weight in weights.items() if name.endswith(("qkv.weight", "up.weight", "out.weight"))
    }
    groups = []
    for name, weight in weights.items():
        share = 1 / ratio if name in hidden else 1
        eps = 1e-4 / ratio if name in heads else 1e-4  # their gradients are that much smaller than ours
        groups.append(
            {"params": [weight], "lr": 0.01 * share, "weight_decay": 0.5 * (weight.dim() > 1) / share, "eps": eps}
        )
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    momenta = {}
    stream = Stream(str(data), Cutting(recipe.data.mode, 24), derive_seed(0, "data.train"))

    def multiplied():
        return weights | {name: weights[name] / ratio for name in heads}

    for step in range(1, 4):
        rng = np.random.default_rng(derive_seed(0, "noise", step))
        corrupted = corrupt_for_training(objective_of(recipe), stream.take(7 * (step - 1), 7), rng)
        adam.zero_grad()
        (
            plain_torch.loss_and_bound(multiplied(), recipe, 257, corrupted)[0] / (corrupted.clean.roles == 0).sum()
        ).backward()
        if recipe.optimizer.name == "muon":
            plain_torch.muon_step(hidden, momenta, recipe.model, 0.01 / ratio**0.5, 0.5 * ratio**0.5)
        adam.step()
    return {name: weight.detach() for name, weight in multiplied().items()}


@pytest.mark.parametrize(
    ("settings", "ranks"),
    [
        ({"optimizer.name": "adamw"}, 1),
        ({"optimizer.name": "muon", "parallel.zero": 3}, 2),
        slow({"optimizer.name": "adamw", "parallel.zero": 2, "parallel.offload": True}, 2),
        slow({"optimizer.name": "muon", "parallel.zero": 2}, 2),
        slow({"optimizer.name": "muon", "parallel.pp": 2}, 4),
        slow({"optimizer.name": "adamw", "parallel.tp": 2}, 2),
    ],
)
def test_a_run_and_its_export_equal_mup_with_multipliers(settings, ranks, data, tmp_path, did):
    settings |= {"model.base_width": 8, "model.short_conv": True, "train.steps": 3, "eval.samples": 0}
    settings |= {"optimizer.lr": 0.01, "optimizer.warmup_steps": 0, "optimizer.clip_norm": 0}
    settings |= {"optimizer.eps": 1e-4, "optimizer.weight_decay": 0.5}
    train(tmp_path / "run", data, settings, ranks)
    did("export", tmp_path / "run", "--weights", "raw", "--out", tmp_path / "export")
    expected = published_mup(small_recipe(settings), data, ratio=4)
    assert_near(load_file(tmp_path / "export/model.safetensors"), expected, 2e-4)


def test_at_its_own_width_nothing_changes_and_a_resume_may_say_so(data, tmp_path, finished_run):
    keys = {"checkpoint.every": 2, "data.valid": data, "model.base_width": 32}
    train(tmp_path / "run", data, keys)
    assert_identical_runs(tmp_path / "run", finished_run)
    assert start_of(finished_run, data, keys).step == 6


def test_a_branch_and_a_fine_tuning_keep_the_base_width(data, tmp_path, did):
    source = tmp_path / "source"
    keys = {"checkpoint.every": 3, "model.tied_embeddings": True, "eval.samples": 0}
    branch = {"run.branch_from": source / "checkpoints/step-00000003"}
    train_each([(source, data, keys | {"model.base_width": 8}), (tmp_path / "branch", data, keys | branch)])
    assert curve(tmp_path / "branch").tolist() == curve(source).tolist()
    assert saved(source, "weights")["norm.weight"].mean() == pytest.approx(1 / 4, abs=0.01)
    with pytest.raises(InputError, match=r"model\.base_width was 8 and is now 16"):
        start_of(tmp_path / "other", data, branch | {"model.base_width": 16})

    did("export", source, "--out", tmp_path / "export")
    assert did_megatron.load(tmp_path / "export").score(["Some text."]) == did_megatron.load(source).score(
        ["Some text."]
    )
    for given, expected in [({}, 8), ({"model.base_width": 16}, 16), ({"model.base_width": "null"}, None)]:
        start = start_of(tmp_path / "tuned", data, given | {"run.init_from": tmp_path / "export"})
        assert start.inputs.architecture.base_width == expected


class Regrouping(AdamW):
    def build(self, groups):
        return super().build([{"params": group["params"]} for group in groups])


def test_an_optimizer_that_would_lose_the_rates_is_refused():
    keys = {"optimizer.name": "test_mup:Regrouping"}
    check_optimizer(small_recipe(keys))
    with pytest.raises(InputError, match=r"drops the lr_scale of its parameter groups, which model\.base_width needs"):
        check_optimizer(small_recipe(keys | {"model.base_width": 8}))
