"""A model, not a measurement, of where a step's time goes on many GPUs. docs/performance.md states it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from did_megatron.core.process import stratified_times
from did_megatron.estimates.memory import Memory, peak_memory, value_bytes
from did_megatron.estimates.token_cost import TokenCost
from did_megatron.objectives.base import Objective
from did_megatron.optim import optimizer_for
from did_megatron.optim.layer_matrices import assign_matrices
from did_megatron.optim.muon import Muon, orthogonalizing_flops
from did_megatron.parallel.load_balancing import balance, count_groups
from did_megatron.parallel.zero import SMALLEST_BUCKET, wire_type
from did_megatron.recipes.schema import Recipe

# Costs in seconds.
_LATENCY = 100e-6  # of a collective between nodes
_PLAN_TOKEN = 30e-9  # for each token of a group's share
_PLAN_SEQUENCE = 4e-6  # for each sequence of the global batch
_PLAN_SPANS = 30e-6  # more for each that has pinned spans
_OFFLOADED_WEIGHT = 1e-9  # for a gradient to reach the host, its update there, and the weight's way back


class Hardware(NamedTuple):
    """The GPUs that an estimate assumes. Each field is a flag of `did plan`, or comes from a cluster's profile."""

    gpus: int
    gpu_memory: float = 79  # GiB
    tflops: float = 989
    mfu: float = 0.4
    within_node: float = 300  # a ring's GB/s
    between_nodes: float = 100  # the same, for all of a node's GPUs together
    node_gpus: int = 8


class StepTime(NamedTuple):
    """A step's seconds. Only what is not hidden behind the computation counts."""

    compute: float  # of the mean GPU
    waiting: float  # for the busiest rank, and in a pipeline's bubble
    activations: float  # sent for tensor and pipeline parallelism
    gradients: float
    weights: float
    muon: float  # orthogonalising the matrices, and sending them to their ranks and back
    planning: float


class _Ranks:
    """`size` ranks, each `stride` after the last. The methods give the seconds of a collective on so many bytes."""

    def __init__(self, hardware: Hardware, size: int, stride: int = 1) -> None:
        self.size = size
        on_a_node = max(1, hardware.node_gpus // stride)
        self._local = size if size <= on_a_node else math.gcd(size, on_a_node)
        self._nodes = size // self._local
        self._within = 1e9 * hardware.within_node
        self._between = 1e9 * hardware.between_nodes / min(stride, hardware.node_gpus)  # the other groups send too

    def ring(self, size: float) -> float:
        """One trip round a ring: an all-gather, or half of an all-reduce."""
        sent = size * (1 - 1 / self.size)
        return sent / self._within if self._nodes == 1 else sent / self._between + _LATENCY

    def reduce_scatter(self, size: float) -> float:
        """Ours: an all-to-all within each node, and then one between them."""
        between = size * (1 - 1 / self._nodes) / self._between + _LATENCY * (self._nodes > 1)
        return size * (1 - 1 / self._local) / self._within + between

    def all_to_all(self, size: float) -> float:
        """Straight to every rank, so that all of a node's ranks send their bytes over its links."""
        return self.ring(size if self._nodes == 1 else size * self._local)


@dataclass(frozen=True, eq=False)
class ScalingModel:
    """A job whose time and memory can be estimated under any layout."""

    objective: Objective
    lengths: np.ndarray  # of some typical clean sequences
    prompts: np.ndarray
    step_tokens: float
    hardware: Hardware

    @functools.cached_property
    def cost(self) -> TokenCost:
        return TokenCost.of(self.objective, self.lengths, self.prompts)

    @property
    def sequences(self) -> int:
        return max(1, round(self.step_tokens / self.lengths.mean()))

    def memory(self, recipe: Recipe) -> Memory:
        return peak_memory(recipe, self.objective.architecture, self.cost, self.step_tokens, self.hardware.gpus)

    def step_time(self, recipe: Recipe) -> StepTime:
        parallel = recipe.parallel
        dp = self.hardware.gpus // (parallel.tp * parallel.pp)
        speed = 1e12 * self.hardware.tflops * self.hardware.mfu
        passes, busiest = self._balance(dp, recipe.train.micro_batch_tokens, parallel.pp)
        # The mean data-parallel rank's seconds, in the head and in one stage's layers.
        seconds_a_flop = self.step_tokens / (dp * parallel.tp * speed)
        head = seconds_a_flop * self.objective.architecture.head_flops(self.cost.head_rows)
        recomputing = 1 + recipe.train.activation_checkpointing / 3
        layers = (seconds_a_flop * self.cost.flops - head) * recomputing / parallel.pp
        compute = layers + head / parallel.pp
        bubble = (parallel.pp - 1) / parallel.virtual_stages / passes
        waiting = busiest * (layers * (1 + bubble) + head) - compute

        pack_tokens = busiest * self.cost.kept * self.step_tokens / (dp * passes)
        activations = self._activations(recipe, pack_tokens) * passes * (1 + bubble)
        gradients, weights = self._transfers(recipe, dp, passes, busiest * layers / passes, busiest * head / passes)
        busy = (compute, waiting, activations, gradients, weights, self._muon(recipe, speed))
        # A step is planned during the step before.
        planning = self.step_tokens * _PLAN_TOKEN / count_groups(recipe, self.objective, self.step_tokens, dp)
        with_spans = self.objective.settings.pinned_fraction * float((self.prompts == 0).mean())
        planning += self.sequences * (_PLAN_SEQUENCE + _PLAN_SPANS * with_spans)
        return StepTime(*busy, max(0, planning - sum(busy)))

    @functools.cache  # noqa: B019  (a model lives as long as its command)
    def _balance(self, ranks: int, budget: int, multiple: int) -> tuple[float, float]:
        """A rank's passes, and the busiest rank's work over the mean. The trainer's code balances four batches."""
        if self.sequences > 32 * ranks:  # enough for even shares
            return multiple * math.ceil(self.cost.kept * self.step_tokens / (ranks * multiple * budget)), 1
        simulated_ranks = min(ranks, 128)
        count = math.ceil(self.sequences * simulated_ranks / ranks)
        rng = np.random.default_rng(0)
        results = []
        for _ in range(4):
            chosen = rng.integers(len(self.lengths), size=count)
            t = stratified_times(count, rng, self.objective.min_t)
            kept = np.ceil(self.objective.cost(self.lengths[chosen], 1 + self.prompts[chosen], t)[0]).astype(np.int64)
            costs = self.objective.architecture.layer_flops(kept)
            shares = balance(kept, costs, simulated_ranks, budget, multiple)
            largest = max(sum(costs[members].sum() for members in share) for share in shares)
            results.append((len(shares[0]), largest / costs.mean() * ranks / self.sequences))
        passes, busiest = np.mean(results, 0).tolist()
        return passes, max(1, busiest)

    def _activations(self, recipe: Recipe, tokens: float) -> float:
        """The seconds that one rank spends on a pack's messages, none of which is hidden."""
        parallel = recipe.parallel
        size = tokens * recipe.model.width * value_bytes(recipe)
        all_reduces = (4 + 2 * recipe.train.activation_checkpointing) * recipe.model.layers / parallel.pp
        neighbours = _Ranks(self.hardware, 2, self.hardware.gpus // parallel.pp)
        hop = neighbours.ring(2 * size / (parallel.tp if parallel.sequence else 1))
        hops = 2 * parallel.virtual_stages * (parallel.pp > 1)
        return 2 * all_reduces * _Ranks(self.hardware, parallel.tp).ring(size) + hops * hop

    def _muon(self, recipe: Recipe, speed: float) -> float:
        """The seconds of the rank with the largest matrices, none of which are hidden."""
        if not isinstance(optimizer_for(recipe), Muon):
            return 0
        model = self.objective.architecture
        ranks = _Ranks(self.hardware, self.hardware.gpus // recipe.parallel.pp)
        # Each matrix is as wide as the model. These are the heights of the parts that are orthogonalised apart.
        keys = model.query_groups * model.head_size
        layer = [(model.attention_width, keys, keys), (model.attention_width,)]
        layer += [(model.inner_width,)] * (3 if model.style == "llama" else 2)
        heights = {str(index): parts for index, parts in enumerate(layer * (model.layers // recipe.parallel.pp))}
        rounds = assign_matrices({name: sum(parts) * model.width for name, parts in heights.items()}, ranks.size)
        own = [height for by_rank in rounds for name in by_rank[0] for height in heights[name]]
        sending = 2 * len(rounds) * ranks.all_to_all(sum(own) * model.width * value_bytes(recipe) / len(rounds))
        return sending + sum(orthogonalizing_flops(height, model.width) for height in own) / speed

    def _transfers(self, recipe: Recipe, dp: int, passes: float, layers: float, head: float) -> tuple[float, float]:
        """The seconds that a step waits for its gradients, and for its weights, given a pack's seconds of compute."""
        model = self.objective.architecture
        parallel = recipe.parallel
        ranks = _Ranks(self.hardware, dp, parallel.tp)
        table = model.padded_vocab_size(parallel.tp) * model.width / parallel.tp
        layer = model.matrix_weights / parallel.tp + model.modulation_weights
        count = math.ceil(model.layers // parallel.pp / math.ceil(SMALLEST_BUCKET / layer))
        forward = layers / (3 + recipe.train.activation_checkpointing)
        # The first stage starts first and ends last. Each of its buckets has a size, forward and backward seconds.
        # In reverse order they are the head, whose gradient is in the forward pass, layers, vectors and the embedding.
        buckets = [(table * (not model.tied_embeddings), head, 0.0)] * (parallel.pp == 1)
        buckets += [(layer * model.layers / parallel.pp / count, forward / count, (layers - forward) / count)] * count
        sizes, forwards, backwards = zip(*buckets, (0, 0, 0), (table, 0, 0), strict=True)
        gradient_bytes, weight_bytes = bytes_a_weight(recipe, passes)
        gathers = [ranks.ring(weight_bytes * size) for size in sizes]
        if not parallel.overlaps:
            offloading = parallel.offload * _OFFLOADED_WEIGHT * sum(sizes) / ranks.size
            return ranks.ring(gradient_bytes * sum(sizes)) + offloading, sum(gathers)
        reductions = [ranks.reduce_scatter(gradient_bytes * size) for size in sizes]
        norm = _Ranks(self.hardware, self.hardware.gpus).ring(0)
        # With time reversed, a gather before each layer is a transfer after it.
        return exposed(backwards, reductions) + norm, exposed(forwards, gathers)


def bytes_a_weight(recipe: Recipe, passes: float) -> tuple[float, float]:
    """What a data-parallel rank sends in a step, of gradients and of weights, before the factor 1 - 1 / ranks."""
    wire = wire_type(recipe).itemsize
    if recipe.parallel.overlaps:
        return wire, value_bytes(recipe)
    if recipe.parallel.zero == 3:  # a pass gathers the weights twice
        return wire * passes, 2 * value_bytes(recipe) * passes
    return 2 * wire * (passes if recipe.parallel.zero == 2 else 1), value_bytes(recipe)  # DeepSpeed all-reduces


def exposed(computing: Sequence[float], sending: Sequence[float]) -> float:
    """How long transfers outlast a computation, if each may start when its part of the computation has ended."""
    behind = 0.0
    for work, transfer in zip(computing, sending, strict=True):
        behind = max(0, behind - work) + transfer
    return behind
