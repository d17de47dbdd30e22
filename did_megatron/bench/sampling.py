"""`did bench sample`."""

import copy
import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from did_megatron.bench.baseline import PaperAlgorithm, check_fits
from did_megatron.bench.race import BASELINE, OURS, Contest, Work
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.generation.sampler import SamplerSettings, sample, token_drawer
from did_megatron.model.network import Network
from did_megatron.objectives.did import DeletionInsertion
from did_megatron.objectives.drafts import Drafts
from did_megatron.objectives.interface import Step
from did_megatron.objectives.pinning import Marked
from did_megatron.ops.kernels import Kernels
from did_megatron.training.inputs import Inputs

_GREEDY = SamplerSettings(temperature=0)


class _Side:
    """A batch of whole samples from an untrained model, which costs what a trained one does."""

    def __init__(
        self, kind: type[DeletionInsertion], inputs: Inputs, kernels: Kernels, device: torch.device, steps: int
    ) -> None:
        recipe, self._device, self._seeds = inputs.recipe, device, itertools.count()
        self.objective, self._settings = kind(recipe.objective, fixed_length=True), SamplerSettings(steps)
        self._given = Marked.after_prompts(
            Sequences.of([[inputs.train.tokenizer.info.bos]] * (recipe.train.batch_size or 0))
        )
        self._limits = self._given.lengths * recipe.data.seq_len
        if kind is PaperAlgorithm:
            check_fits(12 * self._limits.sum() * inputs.architecture.vocab_size, "table of scores", device)
        self.network = Network(inputs.architecture, kernels)
        self.network.initialize(recipe.run.seed)
        self.network.to(device, torch.bfloat16 if recipe.train.precision == "bf16" else torch.float32).eval()
        self._layer_flops = 0.0
        self.network.register_forward_pre_hook(self._count)
        self.next_turn()()

    def _count(self, network: Network, arguments: Any) -> None:
        self._layer_flops += float(network.architecture.layer_flops(arguments[2].lengths.numpy()).sum())

    def generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(seed)

    def next_turn(self) -> Callable[[], Work]:
        generator, self._layer_flops = self.generator(next(self._seeds)), 0.0

        def turn() -> Work:
            tokens = len(
                sample(self.network, self.objective, self._given, self._limits, self._settings, generator).tokens
            )
            flops = self._layer_flops + self.network.architecture.head_flops(tokens - len(self._given))
            return Work(tokens, flops / 3)  # there is no backward pass

        return turn

    def half_grown(self) -> Drafts:
        """With its outputs up to date."""
        half = (self._limits + 1) // 2
        drafts = sample(self.network, self.objective, self._given, half, SamplerSettings(16), self.generator(0))
        drafts.limits, drafts.stale = torch.from_numpy(self._limits), torch.ones_like(drafts.stale)
        self.objective.sample_step(
            self.network, drafts, Step(1, 1), token_drawer(self.network, _GREEDY, self.generator(0)), self.generator(0)
        )
        return drafts

    def greedy_step(self, drafts: Drafts) -> Tensor:
        """For each gap of `drafts`: the token that a step puts there, or -1."""
        grown, generator = copy.deepcopy(drafts), self.generator(1)
        self.objective.sample_step(
            self.network, grown, Step(0.5, 0.25), token_drawer(self.network, _GREEDY, generator), generator
        )
        is_new = grown.born > drafts.steps
        inserted = torch.full_like(drafts.tokens, -1)
        inserted[(~is_new).cumsum(0)[is_new] - 1] = grown.tokens[is_new]
        return inserted


@torch.no_grad()
def _disagreement(ours: _Side, baseline: _Side) -> float:
    """Whole samples would part for good at the first rounding error, so this is one step from the same drafts."""
    assert isinstance(baseline.objective, PaperAlgorithm)
    drafts, baseline.objective.sampling = ours.half_grown(), _GREEDY
    first, second = ours.greedy_step(drafts), baseline.greedy_step(drafts)
    baseline.objective.sampling = SamplerSettings()
    return float((first != second).sum() / (first >= 0).sum().clamp(min=1))


def contest(inputs: Inputs, kernels: Kernels, device: torch.device, steps: int) -> Contest:
    ours = replace(kernels, compile_inference=kernels.compile)
    sides = {
        OURS: functools.partial(_Side, DeletionInsertion, inputs, ours, device, steps),
        BASELINE: functools.partial(_Side, PaperAlgorithm, inputs, kernels, device, steps),
    }
    return Contest(sides, _disagreement, "the tokens of a greedy step", 0.02)
