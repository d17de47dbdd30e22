"""Loads stored weights into a network. Weights of another objective, or of a transformers model, are converted."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from did_megatron.checkpoints.tensors import fill_shards
from did_megatron.checkpoints.weights import PretrainedWeights, Weights
from did_megatron.core.config import Architecture
from did_megatron.core.model import Modulation, TimeEmbedding, Transformer
from did_megatron.initialization import initialize_weights
from did_megatron.objectives import in_blocks
from did_megatron.tensor_shards import TensorShard, shards_of

FOLDED_NOISE = 0.5  # the noise level at which a source's adaLN is fixed, for a network that has no time input
# Stored tensors' names are part of the file format, so a conversion may go by them.
_TABLES = ("embedding.weight", "token_head.weight")
_LENGTHS = ("length_embedding.weight", "length_head.weight", "length_head.bias")
_SIDES = ("right_token.weight", "neighbour_gates.weight", "neighbour_gates.bias")
_OPTIONAL = (*_LENGTHS, *_SIDES, "pins.weight", "norm.bias")  # the last stands for every norm's bias
_FOLDED = re.compile(r"(.+\.)?((?:norm|branch\.out)\.(?:weight|bias))")


def load_weights(weights: Weights, networks: Sequence[Transformer], converts: bool = False, seed: int = 0) -> None:
    """Checks the files, and fills networks whose weights are still zero."""
    weights.check_files()
    for network in networks:
        load_shards(weights, network, list(shards_of(network)), converts, seed)


def load_shards(weights: Weights, network: Transformer, shards: list[TensorShard], converts: bool, seed: int) -> None:
    """Fills some shards of a network, and reads no more. `converts` says that the weights are another objective's."""
    if converts or isinstance(weights, PretrainedWeights):
        _convert(weights, network, shards, seed)
    else:  # a model may start to learn lengths at any time, since their tensors start at zero
        has_lengths = dict(weights.recipe.objective).get("length_fraction") or in_blocks(weights.recipe)
        _fill(weights, [shard for shard in shards if has_lengths or shard.name not in _LENGTHS])


def has_tensor(weights: Weights, name: str) -> bool:
    return any(weights.read({name}))


def _fill(weights: Weights, shards: list[TensorShard]) -> None:
    stored = (shard for shard in shards if not shard.name.endswith(weights.absent))
    fill_shards(stored, weights.read, weights.folder, f"{weights.kind} weights")


def _convert(source: Weights, network: Transformer, shards: list[TensorShard], seed: int) -> None:
    """What the source lacks starts as a no-op, so that under the source's attention the logits are the source's."""
    width = network.architecture.width
    has_time = has_tensor(source, "time.first.weight")
    lacking = tuple(name for name in _OPTIONAL if not has_tensor(source, name))
    copied = []
    for shard in shards:
        if shard.name in _TABLES:
            known = max(0, source.known_ids - shard.row)
            copied.append(shard._replace(values=shard.values[:known]))
            if len(shard.values) > known:  # MASK, or a separator that the tokenizer lacked
                shard.values[known:] = _mean_row(source, shard.name, width)[shard.column :][: shard.values.shape[1]]
        elif not has_time and (shard.name.startswith("time.") or "modulation." in shard.name):
            if shard.name.endswith(".modulation.bias"):
                shard.values[max(0, 2 * width - shard.row) :] = 1  # adaLN-zero's gates would silence every layer
        elif not shard.name.startswith("rate_head.") and not shard.name.endswith(lacking):
            copied.append(shard)
    _fill(source, copied)
    takes_time = network.architecture.spec.time_input
    if takes_time and not has_time:  # a time embedding of zeros would get no gradient
        initialize_weights(network, seed, [shard for shard in shards if shard.name.startswith("time.")])
    elif has_time and not takes_time:
        _fold_time(source, network.architecture, shards)


def _mean_row(source: Weights, name: str, width: int) -> Tensor:
    total = torch.zeros(width, dtype=torch.float64)
    for _, row, column, values in source.read({name}):
        for chunk in values[: max(0, source.known_ids - row)].split(4096):
            total[column : column + chunk.shape[1]] += chunk.double().sum(0)
    return total / source.known_ids


def _fold_time(source: Weights, architecture: Architecture, shards: list[TensorShard]) -> None:
    """Writes adaLN at one noise level into the norms and output matrices."""
    assert architecture.has_norm_bias, "the shift would be lost"
    time = _loaded(source, TimeEmbedding(architecture.time_width), "time.")(torch.tensor([FOLDED_NOISE]))
    for shard in shards:
        if match := _FOLDED.fullmatch(shard.name):
            prefix, leaf = match.groups("")
            modulation = _loaded(source, Modulation(architecture, gated=bool(prefix)), f"{prefix}modulation.")
            shift, scale, *gate = map(shard.part_of, modulation(time).view(-1, architecture.width))
            shard.values.mul_(1 + scale if leaf.startswith("norm.") else gate[0])
            if leaf == "norm.bias":
                shard.values.add_(shift)


def _loaded(source: Weights, module: nn.Module, prefix: str) -> nn.Module:
    named = module.requires_grad_(False).named_parameters()
    _fill(source, [TensorShard(prefix + name, 0, 0, weight.view(len(weight), -1)) for name, weight in named])
    return module
