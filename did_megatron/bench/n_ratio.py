"""`did bench n-ratio`."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from did_megatron.bench.baseline import PaperAlgorithm
from did_megatron.bench.race import BASELINE, OURS, Contest, Work
from did_megatron.objectives.did import DeletionInsertion
from did_megatron.objectives.interface import Corrupted
from did_megatron.ops.kernels import Kernels
from did_megatron.training.inputs import Inputs
from did_megatron.training.planning import corrupt_for_training


class _Side:
    """From a corrupted batch on the host to its targets on the device."""

    def __init__(self, kind: type[DeletionInsertion], inputs: Inputs, kernels: Kernels, device: torch.device) -> None:
        self._objective = kind(inputs.recipe.objective, inputs.recipe.data.mode == "fixed")
        self._inputs, self._kernels, self._device, self._numbers = inputs, kernels, device, itertools.count()
        self.first_entries = self._objective.n_ratios(self._next_batch(), kernels, device)

    def _next_batch(self) -> Corrupted:
        number, recipe = next(self._numbers), self._inputs.recipe
        size = recipe.train.batch_size or 0
        clean = self._inputs.train.take(number * size, size)
        return corrupt_for_training(self._objective, recipe.objective, clean, np.random.default_rng(number))

    def next_turn(self) -> Callable[[], Work]:
        batch = self._next_batch()

        def turn() -> Work:
            self._objective.n_ratios(batch, self._kernels, self._device)
            return Work(len(batch.clean.tokens), None)

        return turn


def _disagreement(ours: _Side, baseline: _Side) -> float:
    return largest_difference(ours.first_entries, baseline.first_entries)


def largest_difference(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """Between two lists of entries: absolute for ratios under 1, and otherwise relative."""
    gap, token, ratio = (torch.cat(pair) for pair in zip(first, second, strict=True))
    if not len(gap):
        return 0.0
    _, entry = (gap * (token.max() + 1) + token).unique(return_inverse=True)

    def summed(values: Tensor) -> Tensor:
        return torch.zeros_like(ratio).index_add_(0, entry, values)

    sign = torch.where(torch.arange(len(ratio), device=ratio.device) < len(first[0]), 1, -1)
    return float((summed(sign * ratio).abs() / (summed(ratio) / 2).clamp(min=1)).max())


def contest(inputs: Inputs, kernels: Kernels, device: torch.device) -> Contest:
    kinds = {OURS: DeletionInsertion, BASELINE: PaperAlgorithm}
    sides = {name: functools.partial(_Side, kind, inputs, kernels, device) for name, kind in kinds.items()}
    # The baseline's logarithms are float32, as the authors' are.
    return Contest(sides, _disagreement, "their ratios", 0.01)
