"""Optimizers, the learning rate's schedule and the EMA of the weights."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from did_megatron.recipes.plugins import OPTIMIZER, plugin_classes, settings_for
from did_megatron.recipes.schema import Recipe

if TYPE_CHECKING:
    import torch

    from did_megatron.optim.base import Optimizer
    from did_megatron.optim.layer_matrices import LayerMatrices

BASE = "did_megatron.optim.base:Optimizer"
BUILT_IN = {"adamw": "did_megatron.optim.adamw:AdamW", "muon": "did_megatron.optim.muon:Muon"}
# What a checkpoint holds besides the optimizer's state.
WEIGHTS, EMA = "weights", "ema"


def optimizer_for(recipe: Recipe) -> "Optimizer":
    (kind,) = plugin_classes(recipe, OPTIMIZER)
    return kind(settings_for(kind, OPTIMIZER, dict(recipe.optimizer)))


def build_optimizer(
    recipe: Recipe, weights: "Sequence[torch.Tensor]", matrices: "LayerMatrices | None" = None
) -> "torch.optim.Optimizer":
    """The recipe's optimizer for these weights, with weight decay on the matrices alone."""
    settings = recipe.optimizer
    optimizer: Any = optimizer_for(recipe)
    groups = [
        {"params": [p for p in weights if p.dim() > 1], "lr": settings.lr, "weight_decay": settings.weight_decay},
        {"params": [p for p in weights if p.dim() == 1], "lr": settings.lr, "weight_decay": 0.0},
    ]
    if matrices and hasattr(optimizer, "build_for"):
        return optimizer.build_for(groups, matrices, recipe.model)
    return optimizer.build_on_apex(groups) if recipe.kernels.optimizer == "apex" else optimizer.build(groups)
