"""Optimizers and the learning rate's schedule."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from did_megatron.recipes.plugins import OPTIMIZER, plugin_classes, settings_for
from did_megatron.recipes.schema import Recipe

if TYPE_CHECKING:
    import torch

    from did_megatron.core.model import ParameterRole
    from did_megatron.optim.base import Optimizer
    from did_megatron.optim.layer_matrices import LayerMatrices

BASE = "did_megatron.optim.base:Optimizer"
BUILT_IN = {"adamw": "did_megatron.optim.adamw:AdamW", "muon": "did_megatron.optim.muon:Muon"}
# What a checkpoint holds besides the optimizer's state.
WEIGHTS = "weights"
EMA = "ema"
LR_SCALE = "lr_scale"  # the key under which a parameter group has its share of the schedule's rate


def optimizer_for(recipe: Recipe) -> "Optimizer":
    (kind,) = plugin_classes(recipe, OPTIMIZER)
    return kind(settings_for(kind, OPTIMIZER, dict(recipe.optimizer)))


def build_optimizer(
    recipe: Recipe, roles: "Mapping[torch.Tensor, ParameterRole]", matrices: "LayerMatrices | None" = None
) -> "torch.optim.Optimizer":
    """The recipe's optimizer for these weights."""
    optimizer = optimizer_for(recipe)
    settings = optimizer.settings
    members = defaultdict(list)
    for weight, role in roles.items():
        members[role.decays, optimizer.lr_scale_of(role)].append(weight)
    groups = []
    for (decays, scale), weights in sorted(members.items(), reverse=True):
        decay = decays * settings.weight_decay / scale  # so that a step takes the same share of a weight at any width
        groups.append({"params": weights, "lr": settings.lr * scale, "weight_decay": decay, LR_SCALE: scale})
    if recipe.kernels.optimizer == "apex":  # `check_optimizer` allows it only for AdamW
        from apex.optimizers import FusedAdam

        return FusedAdam(groups, adam_w_mode=True, betas=(settings.beta1, settings.beta2), eps=settings.eps)
    return optimizer.build_with_matrices(groups, matrices) if matrices else optimizer.build(groups)


def set_learning_rate(optimizer: "torch.optim.Optimizer", lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get(LR_SCALE, 1)
