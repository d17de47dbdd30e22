"""The work that each benchmark times. A side is one way to do it: "ours", "baseline", "masked" or "bare".

Building a side includes its first run, in which memory is measured. Its `next_turn` prepares a turn, and returns the
function to be timed. Its `disagreement` says how far the baseline's results are from its own.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from did_megatron.bench.paper_algorithm import PaperKernels, PaperSampler, check_fits
from did_megatron.core.batch import PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.model import Transformer
from did_megatron.core.samplers import Sampler, sample
from did_megatron.core.state import SamplerState
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.devices import DTYPES
from did_megatron.diagnostics.kernel_check import check_fast_path
from did_megatron.diagnostics.kernels import largest_difference
from did_megatron.diagnostics.parity import PlainTrainer
from did_megatron.initialization import initialize_weights
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.pointwise import without_dropout
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.world import World
from did_megatron.signals import StopRequest
from did_megatron.training.batch_planner import BatchPlanner, StepPlan
from did_megatron.training.corruption import corrupt_for_training
from did_megatron.training.inputs import Inputs
from did_megatron.training.loop import take_steps
from did_megatron.training.run import opened_run

_CHECKED_STEPS = 2
_STEPS_A_TURN = 3


class Work(NamedTuple):
    """What one timed turn did."""

    clean_tokens: int
    flops: float = 0  # only the useful ones
    repeats: int = 1  # how many steps or batches


Turn = Callable[[], Work]


class NRatio:
    """Turns a corrupted batch on the host into its targets on the device."""

    def __init__(self, name: str, inputs: Inputs, kernels: Kernels, device: torch.device) -> None:
        size = inputs.recipe.train.batch_size or 0
        self._kernels = kernels if name == "ours" else PaperKernels()
        self._device = device
        self._batches = (
            corrupt_for_training(inputs.objective, inputs.train.take(n * size, size), np.random.default_rng(n))
            for n in itertools.count()
        )
        first = next(self._batches)
        self._ratios = self._kernels.n_ratios(first.clean, first.noisy, device)

    def next_turn(self) -> Turn:
        batch = next(self._batches)

        def turn() -> Work:
            self._kernels.n_ratios(batch.clean, batch.noisy, self._device)
            return Work(len(batch.clean.tokens))

        return turn

    def disagreement(self, baseline: "NRatio") -> float:
        return largest_difference(self._ratios, baseline._ratios)


class SamplingSide:
    """Draws a batch of whole samples from an untrained model, which costs what a trained one does."""

    def __init__(self, name: str, inputs: Inputs, kernels: Kernels, device: torch.device, steps: int) -> None:
        recipe = inputs.recipe
        starts = Sequences.of([[inputs.train.tokenizer.info.bos]] * (recipe.train.batch_size or 0))
        self._given = PinnedSequences.after_prompts(starts)
        self._limits = self._given.lengths * recipe.data.seq_len
        self._settings = SamplerSettings(steps)
        self._seeds = itertools.count()
        if name == "ours":
            self._sampler = Sampler(inputs.objective)
            kernels = replace(kernels, compile_inference=kernels.compile)
        else:
            check_fits(12 * self._limits.sum() * inputs.architecture.vocab_size, "table of scores", device)
            self._sampler = PaperSampler(inputs.objective)
        self._network = Transformer(inputs.architecture, kernels)
        initialize_weights(self._network, recipe.run.seed)
        self._network.to(device, DTYPES[recipe.train.precision]).eval()
        self._network.register_forward_pre_hook(self._count_flops)
        self._turn()

    def _count_flops(self, network: Transformer, arguments: Any) -> None:
        self._layer_flops += float(network.architecture.layer_flops(arguments[0].packing.lengths.numpy()).sum())

    def _turn(self) -> Work:
        self._layer_flops = 0.0
        seeds = list(itertools.islice(self._seeds, len(self._given)))
        texts = sample(self._network, self._sampler, self._given, self._limits, self._settings, seeds)
        tokens = sum(len(text.tokens) for text in texts)
        flops = self._layer_flops + self._network.architecture.head_flops(tokens - len(self._given))
        return Work(tokens, flops / 3)  # there is no backward pass

    def next_turn(self) -> Turn:
        return self._turn

    @torch.no_grad()
    def disagreement(self, baseline: "SamplingSide") -> float:
        """The share of one greedy step's tokens that differ. Whole samples would part at the first rounding error."""
        ids = range(len(self._given))
        texts = sample(self._network, self._sampler, self._given, (self._limits + 1) // 2, SamplerSettings(16), ids)
        half_grown = PinnedSequences.after_prompts(Sequences.of(text.tokens for text in texts))
        state = SamplerState.of(self._network, ids, half_grown, self._limits, SamplerSettings(temperature=0), ids)
        state.t = state.t / 2
        state.run_network(self._network, state.t)  # both sides reuse these outputs
        ours = self._insertions(state)
        return float((ours != baseline._insertions(state)).sum() / (ours >= 0).sum().clamp(min=1))

    def _insertions(self, start: SamplerState) -> Tensor:
        """The token that a step puts into each gap, or -1."""
        state = start.select(np.ones(len(start), bool))
        self._sampler.step(self._network, state, state.t / 2)
        is_new = state.written_at > 0
        return torch.full_like(start.tokens, -1).index_put(((~is_new).cumsum(0)[is_new] - 1,), state.tokens[is_new])


def _total(plans: Iterable[StepPlan]) -> Work:
    plans = list(plans)
    return Work(sum(plan.clean_tokens for plan in plans), sum(plan.flops for plan in plans), len(plans))


class Training:
    """Runs the loop of `did train`, with DID or with masked diffusion."""

    def __init__(self, name: str, inputs: Inputs, world: World, stack: contextlib.ExitStack) -> None:
        recipe = inputs.recipe
        if name == "masked":
            recipe = recipe.changed({"objective.name": "masked", "run.dir": f"{recipe.run.dir}-masked"})
        self._run = stack.enter_context(opened_run(recipe, world, StopRequest(), quiet=True))
        check_fast_path(self._run)
        self._steps = take_steps(self._run)
        self._curve: list[float] = []
        with without_dropout(self._run.engine.networks[0]):
            for _, result in itertools.islice(self._steps, _CHECKED_STEPS):
                self._curve += [float(result.loss_and_metric[0]), result.grad_norm]

    def next_turn(self) -> Turn:
        return lambda: _total(plan for plan, _ in itertools.islice(self._steps, _STEPS_A_TURN))

    def disagreement(self, baseline: "PlainTraining") -> float:
        return baseline.trainer.error_of(self._run.engine, self._curve, self._run.world, by_tensor=False)


class PlainTraining:
    """Trains with no engine, on the trainer's first weights and batches.

    The baseline is the paper's algorithm: its targets, autocast, clipping, fused AdamW and the EMA.
    The bare side runs our kernels and AdamW on batches made beforehand.
    """

    def __init__(self, name: str, inputs: Inputs, kernels: Kernels, device: torch.device) -> None:
        recipe = inputs.recipe
        self._inputs = inputs
        self._is_bare = name == "bare"
        if not self._is_bare:
            kernels = PaperKernels(kernels.attention, norm=kernels.norm)
        self.trainer = PlainTrainer(recipe, inputs.objective, kernels, device)
        if self._is_bare and recipe.train.precision == "bf16":
            self.trainer.network.bfloat16()
        self._ema = [master.clone() for master in self.trainer.masters if recipe.train.ema_decay and not self._is_bare]
        planner = BatchPlanner(recipe, inputs.objective, self.trainer.network, Mesh(recipe.parallel), device)
        size = recipe.train.batch_size or 0
        self._plans = (planner.plan(inputs.train, n + 1, n * size) for n in itertools.count())
        with contextlib.nullcontext() if self._is_bare else without_dropout(self.trainer.network):
            self.next_turn(_CHECKED_STEPS)()

    def _step(self, plan: StepPlan) -> StepPlan:
        lr = self._inputs.schedule.lr(plan.step)
        masters = list(self.trainer.masters)
        if self._is_bare:
            self.trainer.backward(plan.batches, plan.free_tokens)
            self.trainer.update(lr)
            torch._foreach_copy_([weight.detach() for weight in self.trainer.network.parameters()], masters)
        else:
            self.trainer.step(plan.batches, plan.free_tokens, lr)
            if decay := self._inputs.recipe.train.ema_decay:
                torch._foreach_lerp_(self._ema, masters, 1 - decay)
        return plan

    def next_turn(self, steps: int = _STEPS_A_TURN) -> Turn:
        plans: Iterable[StepPlan] = itertools.islice(self._plans, steps)
        if self._is_bare:
            plans = list(plans)
        return lambda: _total(map(self._step, plans))
