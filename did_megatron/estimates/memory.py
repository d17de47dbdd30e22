"""A run's peak memory on a GPU, and the size of its checkpoints."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from did_megatron.core.config import Architecture
from did_megatron.core.layers import ParameterRole
from did_megatron.core.model import CHUNK_LOGITS
from did_megatron.estimates.compute import TokenCost
from did_megatron.optim import optimizer_for
from did_megatron.recipes.schema import REDUCE_BUCKET, Recipe

_SPREAD = 0.05  # of a step's kept tokens around their mean
# What the allocator holds beyond the tensors, as a share of the working memory. Replays of its rules give 1% to 10%.
_FRAGMENTATION = 0.05


class Memory(NamedTuple):
    """Bytes on the fullest GPU."""

    state: float  # weights, gradients and the optimizer's
    working: float  # activations and buffers, at their peak

    @property
    def peak(self) -> float:
        return self.state + self.working

    @property
    def reserved(self) -> float:
        """What the allocator takes from the GPU, with expandable segments. This is what must fit."""
        return self.peak + _FRAGMENTATION * self.working


def checkpoint_bytes(recipe: Recipe, architecture: Architecture) -> int:
    return round(_optimizer_bytes(recipe, architecture.parameters, recipe.model.layers * architecture.matrix_weights))


def _optimizer_bytes(recipe: Recipe, weights: float, in_matrices: float) -> float:
    optimizer = optimizer_for(recipe)
    states = len(optimizer.state_names)
    spared = states - len(optimizer.state_names_of(ParameterRole(matrix_rows=(recipe.model.width,))))
    return 4 * ((1 + states + bool(recipe.train.ema_decay)) * weights - spared * in_matrices)


def peak_memory(recipe: Recipe, architecture: Architecture, work: TokenCost, step_tokens: float, ranks: int) -> Memory:
    parallel = recipe.parallel
    dp = ranks // (parallel.tp * parallel.pp)
    kept, budget = work.kept * step_tokens / dp, recipe.train.micro_batch_tokens
    packs = parallel.pp * math.ceil((1 - _SPREAD) * kept / (parallel.pp * budget))
    tokens = max(min(budget, (1 + _SPREAD) * kept / packs), recipe.data.seq_len)
    stages = (_Stage(recipe, architecture, dp, index) for index in {0, parallel.pp - 1})
    return max((stage.memory(tokens, tokens * work.head_rows / work.kept) for stage in stages), key=sum)


@dataclass(frozen=True)
class _Stage:
    """A rank of one pipeline stage. The bytes for each weight and token were counted in the tensors of real runs."""

    recipe: Recipe
    architecture: Architecture
    dp: int
    index: int

    def memory(self, tokens: float, head_rows: float) -> Memory:
        parallel, size, weights = self.recipe.parallel, self._value_bytes, self._weights
        bucket, shard = min(weights, REDUCE_BUCKET), weights / self.dp
        own_gradients = 0 if parallel.offload else 4 * shard
        in_pass = self._activations(tokens) + (self._head(tokens, head_rows) if self._is_last else 0)
        if parallel.zero == 3:
            live = size * shard if size == 2 or parallel.offload else 0  # in fp32, they are the master weights
            state, working = live + own_gradients + 4 * bucket, max(in_pass + size * weights / 8, 4 * bucket)
        elif parallel.zero == 2:
            state, working = size * weights + own_gradients, max(in_pass + 4 * bucket, 8 * bucket)
        elif parallel.overlaps:
            state = (size + 4) * weights - 4 * weights * (size == 4 and self.dp == 1)  # then live weights are masters
            # A bucket on its way out and in, and its sum.
            working = in_pass + 10 * weights / self.recipe.model.layers * parallel.pp * (self.dp > 1)
        else:
            state, working = (size + 4) * weights, in_pass + 4 * bucket
        if self.recipe.eval.samples and not (parallel.tp == parallel.pp == 1 and parallel.zero < 3):
            working = max(working, size * self.architecture.parameters)  # a whole model, to draw samples from
        matrices = self.recipe.model.layers * self.architecture.matrix_weights / (parallel.tp * parallel.pp * self.dp)
        return Memory(state + (0 if parallel.offload else _optimizer_bytes(self.recipe, shard, matrices)), working)

    @property
    def _is_last(self) -> bool:
        return self.index == self.recipe.parallel.pp - 1

    @property
    def _value_bytes(self) -> int:
        return 2 if self.recipe.train.precision == "bf16" else 4

    @property
    def _compiled(self) -> bool:
        return self.recipe.kernels.compile is not False

    @property
    def _vocabulary_rows(self) -> int:
        return self.architecture.padded_vocab_size(self.recipe.parallel.tp) // self.recipe.parallel.tp

    @property
    def _weights(self) -> float:
        model, parallel = self.recipe.model, self.recipe.parallel
        layer = self.architecture.matrix_weights / parallel.tp + self.architecture.modulation_weights
        tables = 1 if model.tied_embeddings and parallel.pp == 1 else (self.index == 0) + self._is_last
        rows = tables * self._vocabulary_rows + (self.index == 0) * (model.learned_positions or 0)
        return model.layers / parallel.pp * layer + rows * model.width

    def _activations(self, tokens: float) -> float:
        model, parallel, size = self.recipe.model, self.recipe.parallel, self._value_bytes
        timed, llama = self.architecture.spec.time_input, model.style == "llama"
        # Query, key and value before and after the rotation, attention's output, and the MLP's inner values.
        attention = (3 + model.qk_norm) * (self.architecture.attention_width + model.query_groups * model.head_size)
        # Compiled FP8 computes each product's input again in the backward pass, as it has to round it anyway.
        keeps_inputs = not (self.recipe.kernels.fp8 and self._compiled)
        split = size * (attention + (1 + keeps_inputs + llama + (llama and not self._compiled)) * model.inner_width)
        # Between the products: norms' inputs, dropout masks, and adaLN's gates, scales and operands.
        between = 2 * size + 2 * (model.dropout > 0) + timed * size
        if not self._compiled:
            between += 2 * (4 - size) + 8 * llama + timed * (16 + 3 * size)
        share = parallel.tp if parallel.sequence_parallel else 1
        # Of the branches, on every rank.
        inputs = 2 * size * (keeps_inputs + model.short_conv * (1 if self._compiled else 2))
        layer = split / parallel.tp + model.width * (inputs + between / share)
        # Under 1F1B a stage holds a pack for each stage from it to the last.
        packs = (
            parallel.pp - self.index
            if parallel.virtual_stages == 1
            else parallel.pp + (parallel.pp - 1 - 2 * self.index) / parallel.virtual_stages
        )
        held = size * model.width / share if self.recipe.train.activation_checkpointing else layer
        recomputed = layer if self.recipe.train.activation_checkpointing else 0
        return tokens * (packs * model.layers / parallel.pp * held + recomputed + layer / 4)

    def _head(self, tokens: float, rows: float) -> float:
        width, size = self.recipe.model.width, self._value_bytes
        logits = min(rows * self._vocabulary_rows, CHUNK_LOGITS["cuda"])
        last_norm = (18 if self.architecture.spec.time_input and not self._compiled else 10) * width * tokens
        is_one_product = logits < CHUNK_LOGITS["cuda"] and self.recipe.parallel.overlaps  # straight into the sum
        gradient = 0 if is_one_product else 6 * self._vocabulary_rows * width
        return last_norm + (2 * size if self._compiled else 8 + size) * logits + gradient
