"""Muon (Jordan et al., 2024) for the layers' matrices, and AdamW for all other weights."""

from collections import defaultdict
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from did_megatron.core.model import ParameterRole
from did_megatron.ops.products import widened
from did_megatron.optim.adamw import AdamW
from did_megatron.optim.layer_matrices import LayerMatrices

_ITERATIONS = 5
_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_RMS = 0.2  # of a typical AdamW update, so that one learning rate serves both (Liu et al., 2025)


class Muon(AdamW):
    """Steps along each matrix's Nesterov momentum, orthogonalised. The momentum's decay is `beta1`."""

    def state_names_of(self, role: ParameterRole) -> tuple[str, ...]:
        return ("exp_avg",) if role.matrix_rows else self.state_names

    def lr_scale_of(self, role: ParameterRole) -> float:
        """The spectral norm of Muon's step grows with the root of the width, where Adam's grows with the width."""
        return role.lr_scale**0.5 if role.matrix_rows else role.lr_scale

    def build(self, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
        settings = self.settings
        return _MuonAndAdamW(groups, settings.lr, (settings.beta1, settings.beta2), settings.eps, fused=True)

    def build_with_matrices(self, groups: list[dict[str, Any]], matrices: LayerMatrices) -> torch.optim.Optimizer:
        """Gives the layers' matrices a group of their own, so that no partition of ZeRO's mixes the two kinds."""
        is_muons = matrices.placements.__contains__
        (with_matrices,) = (group for group in groups if any(map(is_muons, group["params"])))
        muon = with_matrices | {"params": list(matrices.placements), "matrices": matrices}
        others = [group | {"params": list(filterfalse(is_muons, group["params"]))} for group in groups]
        return self.build([*(group for group in others if group["params"]), muon])


def _orthogonalize(wholes: list[tuple[Tensor, ParameterRole]]) -> None:
    """Rewrites whole parameters in place. Matrices of one shape are batched."""
    by_shape = defaultdict[tuple[int, int], list[Tensor]](list)
    for whole, role in wholes:
        for part in whole.unflatten(0, (-1, sum(role.matrix_rows))).split(list(role.matrix_rows), 1):
            by_shape[part.numel() // whole.shape[1], whole.shape[1]].append(part)
    for shape, parts in by_shape.items():
        results = orthogonalized(torch.stack([part.reshape(shape) for part in parts])) * (_RMS * max(shape) ** 0.5)
        for part, result in zip(parts, results, strict=True):
            part.copy_(result.unflatten(0, part.shape[:-1]))


class _MuonAndAdamW(torch.optim.AdamW):
    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups = self.param_groups
        for group in groups:
            if "matrices" in group and group["params"]:  # ZeRO-3 shows one partition at a time
                self._step_matrices(group)
        self.param_groups = [group for group in groups if "matrices" not in group]
        super().step()
        self.param_groups = groups

    def _step_matrices(self, group: dict[str, Any]) -> None:
        """Takes Muon's step, which overwrites the gradients with its directions."""
        beta = group["betas"][0]
        for weight in group["params"]:
            if not (state := self.state[weight]):
                state["exp_avg"] = torch.zeros_like(weight)
            weight.grad.lerp_(state["exp_avg"].lerp_(weight.grad, 1 - beta), beta)
        group["matrices"].transform({weight: weight.grad for weight in group["params"]}, _orthogonalize)
        for weight in group["params"]:
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(weight.grad, alpha=group["lr"])


def orthogonalized(matrices: Tensor) -> Tensor:
    """Newton-Schulz iterations, which bring the singular values of [matrices, rows, columns] near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = widened(matrices.mT if is_tall else matrices)
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    a, b, c = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def orthogonalizing_flops(rows: int, columns: int) -> int:
    short, long = sorted((rows, columns))
    return _ITERATIONS * 2 * short**2 * (2 * long + short)
