"""The interface of an optimizer, and the check that one is safe to shard."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from did_megatron.core.model import ParameterRole
from did_megatron.errors import InputError, first_line
from did_megatron.optim import EMA, LR_SCALE, WEIGHTS, optimizer_for
from did_megatron.optim.layer_matrices import LayerMatrices
from did_megatron.recipes.schema import OptimizerSettings, Recipe


class Optimizer(ABC):
    """Builds a torch optimizer. ZeRO hands it flat slices of the weights, so it must update each element by itself."""

    Settings: ClassVar[type[OptimizerSettings]] = OptimizerSettings
    # The tensors that the optimizer keeps in `state[weight]`, each of the weight's shape. All start at zero.
    state_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    def state_names_of(self, role: ParameterRole) -> tuple[str, ...]:
        return self.state_names

    def lr_scale_of(self, role: ParameterRole) -> float:
        """muP's factor on a parameter's rate. This one suits steps whose size is independent of the gradient's."""
        return role.lr_scale

    @abstractmethod
    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        """Returns the optimizer of these parameter groups. Each has its `weight_decay`, and gets each step's `lr`."""

    def build_with_matrices(self, groups: list[dict[str, Any]], matrices: LayerMatrices) -> torch.optim.Optimizer:
        """Like `build`, for an optimizer that needs the layers' matrices whole."""
        return self.build(groups)


def check_optimizer(recipe: Recipe) -> None:
    """Refuses an optimizer whose result would depend on the layout, or would change at a resume."""
    optimizer = optimizer_for(recipe)
    label = f"optimizer.name={recipe.optimizer.name}"
    if recipe.kernels.optimizer == "apex" and recipe.optimizer.name != "adamw":
        raise InputError(f"Apex has no kernel for {label}: set kernels.optimizer=torch")
    for name in optimizer.state_names:
        if name in (WEIGHTS, EMA, "step") or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
            raise InputError(f"{label}: state_names may not hold {name!r}; use other names of a-z, 0-9 and _")
    try:
        whole = _movement(optimizer)
        sliced = _movement(optimizer, slices=3)
        resumed = _movement(optimizer, resumes=True)
    except Exception as error:
        raise InputError(
            f"{label} failed on a flat vector with the state {', '.join(('step', *optimizer.state_names))}: "
            f"{type(error).__name__}: {first_line(error)}"
        ) from error
    for other, problem in (
        (sliced, "does not update each element by itself, and ZeRO would hand it arbitrary slices of the weights"),
        (resumed, "keeps state that its state_names do not list, which a checkpoint would lose"),
    ):
        if not (other - whole).norm() <= 1e-6 * whole.norm():
            raise InputError(f"{label} {problem}")
    if recipe.model.base_width not in (None, recipe.model.width):
        group = {"params": [torch.zeros(1)], "lr": 0.01, "weight_decay": 0.1, LR_SCALE: 0.5}
        if any(LR_SCALE not in built for built in optimizer.build([group]).param_groups):
            raise InputError(f"{label} drops the {LR_SCALE} of its parameter groups, which model.base_width needs")


def _movement(optimizer: Optimizer, slices: int = 1, resumes: bool = False) -> Tensor:
    """How far a few steps move a vector that is cut into slices, perhaps with a resume before each step."""
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(9, 48, generator=generator, dtype=torch.float64) * torch.linspace(0.1, 3, 48)
    weights = [part.clone() for part in start.chunk(slices)]
    states = {weight: {name: torch.zeros_like(weight) for name in optimizer.state_names} for weight in weights}
    for step, gradient in enumerate(gradients):
        if resumes or not step:
            built = optimizer.build([{"params": weights, "lr": 0.01, "weight_decay": 0.1}])
            for weight in weights:
                saved = {name: states[weight][name] for name in optimizer.state_names}
                built.state[weight] = saved | {"step": torch.tensor(float(step))}
            states = built.state
        for weight, part in zip(weights, gradient.chunk(slices), strict=True):
            weight.grad = part.clone()
        built.step()
    return torch.cat(weights) - start
