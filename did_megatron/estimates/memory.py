"""A run's peak memory on a GPU, and the size of its checkpoints. The constants were counted in real runs' tensors."""

import math
from typing import NamedTuple

from did_megatron.core.config import Architecture
from did_megatron.core.model import CHUNK_LOGITS, ParameterRole
from did_megatron.estimates.token_cost import TokenCost
from did_megatron.optim import optimizer_for
from did_megatron.recipes.schema import REDUCE_BUCKET, Recipe

_SPREAD = 0.05  # of a step's kept tokens around their mean
# What the allocator holds beyond the tensors, as a share of the working memory. Replays of its rules give 1% to 10%.
_FRAGMENTATION = 0.05


class Memory(NamedTuple):
    """Bytes on one GPU."""

    peak: float  # of the tensors
    state: float  # the part of the peak that is weights, gradients and the optimizer's state
    reserved: float  # what the allocator takes from the GPU, with expandable segments. This is what must fit


def value_bytes(recipe: Recipe) -> int:
    """The size of a live weight or of an activation."""
    return 2 if recipe.train.precision == "bf16" else 4


def checkpoint_bytes(recipe: Recipe, architecture: Architecture) -> int:
    return round(_master_bytes(recipe, architecture.parameters, architecture.layers * architecture.matrix_weights))


def _master_bytes(recipe: Recipe, weights: float, in_matrices: float) -> float:
    """The bytes of the master weights, their EMA and the optimizer's state, which may be smaller for matrices."""
    optimizer = optimizer_for(recipe)
    states = len(optimizer.state_names)
    spared = states - len(optimizer.state_names_of(ParameterRole(matrix_rows=(recipe.model.width,))))
    return 4 * ((1 + states + bool(recipe.train.ema_decay)) * weights - spared * in_matrices)


def peak_memory(recipe: Recipe, model: Architecture, cost: TokenCost, step_tokens: float, ranks: int) -> Memory:
    """The memory of the fullest GPU, which is at one of the pipeline's ends."""
    parallel = recipe.parallel
    dp = ranks // (parallel.tp * parallel.pp)
    kept = cost.kept * step_tokens / dp
    packs = parallel.pp * math.ceil((1 - _SPREAD) * kept / (parallel.pp * recipe.train.micro_batch_tokens))
    tokens = max(min(recipe.train.micro_batch_tokens, (1 + _SPREAD) * kept / packs), recipe.data.seq_len)
    head = _head_bytes(recipe, model, tokens, tokens * cost.head_rows / cost.kept)
    ends = []
    for stage in {0, parallel.pp - 1}:
        activations = tokens * _activation_bytes(recipe, model, stage) + head * (stage == parallel.pp - 1)
        ends.append(_stage_memory(recipe, model, stage, dp, activations))
    return max(ends)


def _stage_memory(recipe: Recipe, model: Architecture, stage: int, dp: int, activations: float) -> Memory:
    parallel = recipe.parallel
    size = value_bytes(recipe)
    layers = model.layers / parallel.pp
    matrices = layers * model.matrix_weights / parallel.tp
    tables = 2 if parallel.pp == 1 and not model.tied_embeddings else 1
    rows = tables * model.padded_vocab_size(parallel.tp) // parallel.tp + (stage == 0) * (model.learned_positions or 0)
    weights = matrices + layers * model.modulation_weights + rows * model.width
    bucket = min(weights, REDUCE_BUCKET)
    gradient_shard = 0 if parallel.offload else 4 * weights / dp
    if parallel.zero == 3:
        live = size * weights / dp if size == 2 or parallel.offload else 0  # in fp32, they are the master weights
        state = live + gradient_shard + 4 * bucket
        working = max(activations + size * weights / 8, 4 * bucket)
    elif parallel.zero == 2:
        state = size * weights + gradient_shard
        working = max(activations + 4 * bucket, 8 * bucket)
    elif parallel.overlaps:
        live = size * weights if size == 2 or dp > 1 else 0  # on one rank in fp32, they are the master weights
        state = live + 4 * weights
        working = activations + 10 * weights / layers * (dp > 1)  # a bucket as sent, as received and as summed
    else:
        state = (size + 4) * weights
        working = activations + 4 * bucket
    if recipe.eval.samples and not (parallel.tp == parallel.pp == 1 and parallel.zero < 3):
        working = max(working, size * model.parameters)  # a whole model, to draw samples from
    if not parallel.offload:
        state += _master_bytes(recipe, weights / dp, matrices / dp)
    return Memory(state + working, state, state + (1 + _FRAGMENTATION) * working)


def _activation_bytes(recipe: Recipe, model: Architecture, stage: int) -> float:
    """What a pipeline stage's layers keep for the backward pass, for each token of a pack."""
    parallel = recipe.parallel
    size = value_bytes(recipe)
    is_eager = recipe.kernels.compile is False
    is_llama = model.style == "llama"
    # Query, key and value before and after the rotation, attention's output, and the MLP's inner values.
    attention = (3 + model.qk_norm) * (model.attention_width + model.query_groups * model.head_size)
    # Compiled FP8 computes each product's input again in the backward pass, since it has to round it anyway.
    keeps_inputs = is_eager or not recipe.kernels.fp8
    split = size * (attention + (1 + keeps_inputs + is_llama * (1 + is_eager)) * model.inner_width)
    # Between the products: norms' inputs, dropout masks, and adaLN's gates, scales and operands.
    between = 2 * size + 2 * (model.dropout > 0) + model.spec.time_input * size
    if is_eager:
        between += 2 * (4 - size) + 8 * is_llama + model.spec.time_input * (16 + 3 * size)
    branch_inputs = 2 * size * (keeps_inputs + model.short_conv * (1 + is_eager))  # whole on every rank
    token_shares = parallel.tp if parallel.sequence_parallel else 1
    layer = split / parallel.tp + model.width * (branch_inputs + between / token_shares)
    packs: float = parallel.pp - stage  # under 1F1B, a stage holds one for itself and for each later stage
    if parallel.virtual_stages > 1:
        packs = parallel.pp + (parallel.pp - 1 - 2 * stage) / parallel.virtual_stages
    held_layers = packs * model.layers / parallel.pp
    if recipe.train.activation_checkpointing:
        return held_layers * size * model.width / token_shares + 1.25 * layer
    return (held_layers + 0.25) * layer


def _head_bytes(recipe: Recipe, model: Architecture, tokens: float, rows: float) -> float:
    """The last norm's activations, a chunk of logits, and the output matrix's gradient."""
    size = value_bytes(recipe)
    is_eager = recipe.kernels.compile is False
    vocabulary = model.padded_vocab_size(recipe.parallel.tp) // recipe.parallel.tp
    logits = min(rows * vocabulary, CHUNK_LOGITS["cuda"])
    last_norm = (18 if model.spec.time_input and is_eager else 10) * model.width * tokens
    is_one_product = logits < CHUNK_LOGITS["cuda"] and recipe.parallel.overlaps  # it writes straight into the sum
    gradient = 0 if is_one_product else 6 * vocabulary * model.width
    return last_norm + (8 + size if is_eager else 2 * size) * logits + gradient
