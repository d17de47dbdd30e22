"""`did bench n-ratio`: times the N-ratio targets of a batch."""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import torch

from did_megatron.bench import BASELINE, OURS
from did_megatron.bench.timing import Benchmark, WorkDone
from did_megatron.core.batch import NoisyBatch
from did_megatron.diagnostics.kernels import largest_difference
from did_megatron.diagnostics.paper_algorithm import PaperKernels
from did_megatron.ops.kernels import Kernels
from did_megatron.training.corruption import corrupt_for_training
from did_megatron.training.inputs import Inputs


class _NRatio:
    """A variant that turns a corrupted batch on the host into its targets on the device."""

    def __init__(self, inputs: Inputs, kernels: Kernels, device: torch.device) -> None:
        self._inputs = inputs
        self._kernels = kernels
        self._device = device
        self._numbers = itertools.count()
        batch = self._next_batch()
        self.first_entries = kernels.n_ratios(batch.clean, batch.noisy, device)

    def _next_batch(self) -> NoisyBatch:
        number, recipe = next(self._numbers), self._inputs.recipe
        size = recipe.train.batch_size or 0
        clean = self._inputs.train.take(number * size, size)
        return corrupt_for_training(self._inputs.objective, clean, np.random.default_rng(number))

    def next_turn(self) -> Callable[[], WorkDone]:
        batch = self._next_batch()

        def turn() -> WorkDone:
            self._kernels.n_ratios(batch.clean, batch.noisy, self._device)
            return WorkDone(len(batch.clean.tokens), None)

        return turn


def _disagreement(ours: _NRatio, baseline: _NRatio) -> float:
    return largest_difference(ours.first_entries, baseline.first_entries)


def benchmark(inputs: Inputs, kernels: Kernels, device: torch.device) -> Benchmark:
    kinds = {OURS: kernels, BASELINE: PaperKernels()}
    variants = {name: functools.partial(_NRatio, inputs, kind, device) for name, kind in kinds.items()}
    # The baseline's logarithms are float32, as the authors' are.
    return Benchmark(variants, _disagreement, "their ratios", 0.01)
