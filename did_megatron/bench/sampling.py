"""`did bench sample`: times the sampling of a batch."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from did_megatron.bench import BASELINE, OURS
from did_megatron.bench.timing import Benchmark, WorkDone
from did_megatron.core.batch import PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.model import Transformer
from did_megatron.core.samplers import Sampler, sample
from did_megatron.core.state import SamplerState
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.diagnostics.paper_algorithm import PaperSampler, check_fits
from did_megatron.initialization import initialize_weights
from did_megatron.ops.kernels import Kernels
from did_megatron.training.inputs import Inputs

_GREEDY = SamplerSettings(temperature=0)


class _Sampling:
    """A variant that draws a batch of whole samples from an untrained model, which costs what a trained one does."""

    def __init__(self, kind: type[Sampler], inputs: Inputs, kernels: Kernels, device: torch.device, steps: int) -> None:
        recipe, self._seeds = inputs.recipe, itertools.count()
        self.sampler = kind(inputs.objective)
        self._settings = SamplerSettings(steps)
        self._given = PinnedSequences.after_prompts(
            Sequences.of([[inputs.train.tokenizer.info.bos]] * (recipe.train.batch_size or 0))
        )
        self._limits = self._given.lengths * recipe.data.seq_len
        if kind is PaperSampler:
            check_fits(12 * self._limits.sum() * inputs.architecture.vocab_size, "table of scores", device)
        self.network = Transformer(inputs.architecture, kernels)
        initialize_weights(self.network, recipe.run.seed)
        self.network.to(device, torch.bfloat16 if recipe.train.precision == "bf16" else torch.float32).eval()
        self._layer_flops = 0.0
        self.network.register_forward_pre_hook(self._count)
        self.next_turn()()

    def _count(self, network: Transformer, arguments: Any) -> None:
        self._layer_flops += float(network.architecture.layer_flops(arguments[0].packing.lengths.numpy()).sum())

    def next_turn(self) -> Callable[[], WorkDone]:
        seeds, self._layer_flops = list(itertools.islice(self._seeds, len(self._given))), 0.0

        def turn() -> WorkDone:
            texts = sample(self.network, self.sampler, self._given, self._limits, self._settings, seeds)
            tokens = sum(len(text.tokens) for text in texts)
            flops = self._layer_flops + self.network.architecture.head_flops(tokens - len(self._given))
            return WorkDone(tokens, flops / 3)  # there is no backward pass

        return turn

    def half_grown(self) -> SamplerState:
        """Samples of half the length at t = 0.5, with the network's outputs on them."""
        indices, half = range(len(self._given)), (self._limits + 1) // 2
        texts = sample(self.network, self.sampler, self._given, half, SamplerSettings(16), indices)
        grown = PinnedSequences.after_prompts(Sequences.of(text.tokens for text in texts))
        state = SamplerState.of(self.network, indices, grown, self._limits, _GREEDY, indices)
        state.t = state.t / 2
        state.run_network(self.network, state.t)
        return state

    def step_from(self, start: SamplerState) -> Tensor:
        """The token that a step puts into each gap, or -1."""
        state = start.select(np.ones(len(start), bool))
        self.sampler.step(self.network, state, state.t / 2)
        is_new, inserted = state.written_at > 0, torch.full_like(start.tokens, -1)
        inserted[(~is_new).cumsum(0)[is_new] - 1] = state.tokens[is_new]
        return inserted


@torch.no_grad()
def _disagreement(ours: _Sampling, baseline: _Sampling) -> float:
    """The share of one step's tokens that differ. Whole samples would part for good at the first rounding error."""
    state = ours.half_grown()
    first, second = ours.step_from(state), baseline.step_from(state)
    return float((first != second).sum() / (first >= 0).sum().clamp(min=1))


def benchmark(inputs: Inputs, kernels: Kernels, device: torch.device, steps: int) -> Benchmark:
    ours = replace(kernels, compile_inference=kernels.compile)
    variants = {
        OURS: functools.partial(_Sampling, Sampler, inputs, ours, device, steps),
        BASELINE: functools.partial(_Sampling, PaperSampler, inputs, kernels, device, steps),
    }
    return Benchmark(variants, _disagreement, "the tokens of a greedy step", 0.02)
