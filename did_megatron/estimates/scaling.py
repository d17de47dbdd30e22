"""A model, not a measurement, of where a step's time goes on many GPUs. docs/performance.md states it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from did_megatron.estimates.compute import TokenCost
from did_megatron.estimates.network import Network, RankGroup, Traffic
from did_megatron.objectives.base import Objective
from did_megatron.objectives.elbo import stratified_times
from did_megatron.optim import optimizer_for
from did_megatron.optim.layer_matrices import deal
from did_megatron.optim.muon import Muon, orthogonalizing_flops
from did_megatron.parallel.buckets import SMALLEST_BUCKET
from did_megatron.parallel.load_balancing import balance, count_groups
from did_megatron.recipes.schema import Recipe

# Seconds of one core to plan: a token of the team's share, and in the whole batch a sequence and its pinned spans.
_TOKEN, _SEQUENCE, _SPANS = 30e-9, 4e-6, 30e-6
_OFFLOADED_WEIGHT = 1e-9  # seconds for its gradient to reach the host, its update there, and its way back
_DEALT_STEPS, _DEALT_RANKS, _DEALT_SEQUENCES = 4, 128, 32  # with more sequences a rank, shares are taken as even


class StepTime(NamedTuple):
    """A step's seconds. Only what is not hidden behind the computation counts."""

    compute: float  # of the mean GPU
    waiting: float  # for the busiest rank, and in a pipeline's bubble
    activations: float  # sent for tensor and pipeline parallelism
    gradients: float
    weights: float
    muon: float  # orthogonalising, and its matrices' way to their ranks and back
    planning: float

    @property
    def total(self) -> float:
        return sum(self)

    @property
    def efficiency(self) -> float:
        return self.compute / self.total


class _Bucket(NamedTuple):
    weights: float
    forward: float  # a pack's seconds
    backward: float


@dataclass(frozen=True, eq=False)
class ScalingModel:
    """A job whose step can be timed under any layout."""

    objective: Objective
    lengths: np.ndarray  # of some typical clean sequences
    prompts: np.ndarray
    step_tokens: float
    gpus: int
    speed: float  # a GPU's useful FLOP/s while it computes
    network: Network

    @functools.cached_property
    def work(self) -> TokenCost:
        return TokenCost.of(self.objective, self.lengths, self.prompts)

    @property
    def sequences(self) -> int:
        return max(1, round(self.step_tokens / self.lengths.mean()))

    def step_time(self, recipe: Recipe, traffic: Traffic | None = None) -> StepTime:
        parallel, recomputes = recipe.parallel, recipe.train.activation_checkpointing
        tp, pp = parallel.tp, parallel.pp
        dp = self.gpus // (tp * pp)
        passes, busiest = self._dealt(dp, recipe.train.micro_batch_tokens, pp)
        head = self.objective.architecture.head_flops(self.work.head_rows)
        # The mean data rank's seconds, in one stage's layers and in the head.
        seconds = self.step_tokens / (dp * tp * self.speed)
        layers, head = seconds * (self.work.flops - head) * (1 + recomputes / 3) / pp, seconds * head
        compute = layers + head / pp
        bubble = (pp - 1) / parallel.virtual_stages / passes
        waiting = busiest * (layers * (1 + bubble) + head) - compute

        kept = busiest * self.work.kept * self.step_tokens / dp
        activations = self._activations(recipe, kept / passes) * passes * (1 + bubble)
        buckets = self._buckets(recipe, busiest * layers / passes, busiest * head / passes)
        transfers = self._transfers(recipe, traffic or Traffic.of(recipe, passes), buckets)
        busy = compute, waiting, activations, *transfers, self._muon(recipe)
        return StepTime(*busy, max(0, self.planning(recipe) - sum(busy)))

    def planning(self, recipe: Recipe) -> float:
        """The seconds that a rank takes to plan a step, beside the step before."""
        dp = self.gpus // (recipe.parallel.tp * recipe.parallel.pp)
        teams = count_groups(recipe, self.objective, self.step_tokens, dp)
        spans = _SPANS * self.objective.settings.pinned_fraction * float((self.prompts == 0).mean())
        return self.step_tokens * _TOKEN / teams + self.sequences * (_SEQUENCE + spans)

    @functools.cache  # noqa: B019  (a model lives as long as its command)
    def _dealt(self, ranks: int, budget: int, multiple: int) -> tuple[float, float]:
        """A rank's passes, and the busiest rank's work over the mean, from batches that the trainer's code deals."""
        if self.sequences > _DEALT_SEQUENCES * ranks:
            return multiple * math.ceil(self.work.kept * self.step_tokens / (ranks * multiple * budget)), 1
        count = math.ceil(self.sequences * min(1, _DEALT_RANKS / ranks))
        rng, dealt, objective = np.random.default_rng(0), [], self.objective
        for _ in range(_DEALT_STEPS):
            chosen, t = rng.integers(len(self.lengths), size=count), stratified_times(count, rng, objective.min_t)
            kept = np.ceil(objective.cost(self.lengths[chosen], 1 + self.prompts[chosen], t)[0]).astype(np.int64)
            costs = objective.architecture.layer_flops(kept)
            shares = balance(kept, costs, min(ranks, _DEALT_RANKS), budget, multiple)
            largest = max(sum(costs[members].sum() for members in share) for share in shares)
            dealt.append((len(shares[0]), largest / costs.mean() * ranks / self.sequences))
        passes, busiest = np.mean(dealt, 0).tolist()
        return passes, max(1, busiest)

    def _activations(self, recipe: Recipe, tokens: float) -> float:
        """A pack's seconds in messages on one rank, none of which is hidden."""
        parallel, network = recipe.parallel, self.network
        size = tokens * recipe.model.width * (2 if recipe.train.precision == "bf16" else 4)
        all_reduces = (4 + 2 * recipe.train.activation_checkpointing) * recipe.model.layers / parallel.pp
        hop = RankGroup(network, 2, self.gpus // parallel.pp).ring(2 * size / (parallel.tp if parallel.sequence else 1))
        hops = 2 * parallel.virtual_stages * (parallel.pp > 1)
        return 2 * all_reduces * RankGroup(network, parallel.tp).ring(size) + hops * hop

    def _muon(self, recipe: Recipe) -> float:
        """The seconds of the rank that is dealt the most, none of which are hidden."""
        if not isinstance(optimizer_for(recipe), Muon):
            return 0
        model, ranks = recipe.model, RankGroup(self.network, self.gpus // recipe.parallel.pp)
        queries, keys = model.heads * model.head_size, model.query_groups * model.head_size
        # Each matrix is as wide as the model. These are the heights of its parts.
        layer = [(queries, keys, keys), (queries,), *[(model.inner_width,)] * (2 + (model.style == "llama"))]
        sides = {str(index): parts for index, parts in enumerate(layer * (model.layers // recipe.parallel.pp))}
        places = deal({name: (sum(parts), model.width) for name, parts in sides.items()}, ranks.size)
        own = [side for name, (rank, _) in places.items() if rank == 0 for side in sides[name]]
        rounds = 1 + max(turn for _, turn in places.values())
        size = sum(own) * model.width * (2 if recipe.train.precision == "bf16" else 4)
        flops = sum(orthogonalizing_flops(side, model.width) for side in own)
        return flops / self.speed + 2 * rounds * ranks.all_to_all(size / rounds)

    def _buckets(self, recipe: Recipe, layers: float, head: float) -> list[_Bucket]:
        """Those of the first stage, which starts first and ends last, given a pack's seconds."""
        architecture, model, parallel = self.objective.architecture, recipe.model, recipe.parallel
        table = architecture.padded_vocab_size(parallel.tp) * model.width / parallel.tp
        own = model.layers // parallel.pp
        weights = own * (architecture.matrix_weights / parallel.tp + architecture.modulation_weights)
        count = math.ceil(own / math.ceil(own * SMALLEST_BUCKET / weights))
        forward = layers / (3 + recipe.train.activation_checkpointing)
        buckets = [_Bucket(table, 0, 0), _Bucket(0, 0, 0)]  # the embedding, and the vectors
        buckets += [_Bucket(weights / count, forward / count, (layers - forward) / count)] * count
        # The head takes its gradient in the forward pass.
        return buckets + [_Bucket(table * (not model.tied_embeddings), head, 0)] * (parallel.pp == 1)

    def _transfers(self, recipe: Recipe, traffic: Traffic, buckets: list[_Bucket]) -> tuple[float, float]:
        """The seconds that a step waits for its gradients, and for its weights."""
        parallel = recipe.parallel
        ranks = RankGroup(self.network, self.gpus // (parallel.tp * parallel.pp), parallel.tp)
        gathers = [ranks.ring(traffic.weights * bucket.weights) for bucket in buckets]
        if not traffic.hides_gradients:
            weights = sum(bucket.weights for bucket in buckets)
            offloading = parallel.offload * _OFFLOADED_WEIGHT * weights / ranks.size
            return ranks.ring(traffic.gradients * weights) + offloading, sum(gathers)
        reductions = [ranks.reduce_scatter(traffic.gradients * bucket.weights) for bucket in buckets]
        norm = RankGroup(self.network, self.gpus).ring(0)
        tail = exposed([bucket.backward for bucket in reversed(buckets)], reductions[::-1])
        # Run backwards in time, a gather before each layer is a transfer after it.
        forward = [bucket.forward * traffic.hides_weights for bucket in reversed(buckets)]
        return tail + norm, exposed(forward, gathers[::-1])


def exposed(computing: Sequence[float], sending: Sequence[float]) -> float:
    """How long transfers outlast the computation, if each may start when its part of that has ended."""
    behind = 0.0
    for work, transfer in zip(computing, sending, strict=True):
        behind = max(0, behind - work) + transfer
    return behind
