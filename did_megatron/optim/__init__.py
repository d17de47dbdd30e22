"""Optimizers and the learning rate's schedule."""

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


def optimizer_for(recipe: Recipe) -> "Optimizer":
    (kind,) = plugin_classes(recipe, OPTIMIZER)
    return kind(settings_for(kind, OPTIMIZER, dict(recipe.optimizer)))


def build_optimizer(
    recipe: Recipe, roles: "Mapping[torch.Tensor, ParameterRole]", matrices: "LayerMatrices | None" = None
) -> "torch.optim.Optimizer":
    """The recipe's optimizer for these weights."""
    optimizer = optimizer_for(recipe)
    settings = optimizer.settings
    decayed = [weight for weight, role in roles.items() if role.decays]
    others = [weight for weight, role in roles.items() if not role.decays]
    groups = [
        {"params": decayed, "lr": settings.lr, "weight_decay": settings.weight_decay},
        {"params": others, "lr": settings.lr, "weight_decay": 0.0},
    ]
    if recipe.kernels.optimizer == "apex":  # `check_optimizer` allows it only for AdamW
        from apex.optimizers import FusedAdam

        return FusedAdam(groups, adam_w_mode=True, betas=(settings.beta1, settings.beta2), eps=settings.eps)
    return optimizer.build_with_matrices(groups, matrices) if matrices else optimizer.build(groups)
