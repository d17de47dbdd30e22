"""Loads weights into a network: its own kind's as they are, and another objective's or transformers' converted."""

import re
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from did_megatron.checkpoints.huggingface.reading import mapped_shards
from did_megatron.checkpoints.tensors import Read, fill_shards, stored_shards
from did_megatron.checkpoints.weights import PretrainedWeights, Weights
from did_megatron.core.config import Architecture
from did_megatron.core.layers import Modulation
from did_megatron.core.model import TimeEmbedding, Transformer
from did_megatron.initialization import initialize_weights
from did_megatron.tensor_shards import TensorShard, shards_of

FOLDED_NOISE = 0.5  # the level at which a source's adaLN is fixed, for a network that has no time input
_TABLES = ("embedding.weight", "token_head.weight")
_OPTIONAL = ("pins.weight", "right_token.weight", "norm.bias")  # the last stands for every norm's
_FOLDED = re.compile(r"(.+\.)?((?:norm|branch\.out)\.(?:weight|bias))")


def load_weights(weights: Weights, networks: Sequence[Transformer], converts: bool = False, seed: int = 0) -> None:
    """Checks the files, and fills networks whose weights are still zero."""
    weights.check_files()
    for network in networks:
        load_shards(weights, network, list(shards_of(network)), converts, seed)


def has_right_token(weights: Weights) -> bool:
    return _Source(weights).has("right_token.weight")


def load_shards(weights: Weights, network: Transformer, shards: list[TensorShard], converts: bool, seed: int) -> None:
    """Fills some shards of a network's weights, and reads no more. With `converts`, they are another objective's."""
    source = _Source(weights)
    if converts or isinstance(weights, PretrainedWeights):
        _convert(source, network, shards, seed)
    else:
        source.fill(shards)


class _Source:
    """Stored weights, of which only what is asked for is read."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self.ids = weights, weights.tokenizer.vocab_size
        self._read: Read = partial(stored_shards, weights.folder, weights.files)
        if isinstance(weights, PretrainedWeights):
            self._read = partial(mapped_shards, weights.tensors, weights.recipe.model)
            self.ids = min(self.ids, weights.family.vocab_size)

    def has(self, name: str) -> bool:
        return any(True for _ in self._read({name}))

    def fill(self, shards: list[TensorShard]) -> None:
        fill_shards(shards, self._read, self._weights.folder, f"{self._weights.kind} weights")

    def filled(self, module: nn.Module, prefix: str) -> nn.Module:
        named = module.requires_grad_(False).named_parameters()
        self.fill([TensorShard(prefix + name, 0, 0, weight.view(len(weight), -1)) for name, weight in named])
        return module

    def mean_row(self, name: str, width: int) -> Tensor:
        total = torch.zeros(width, dtype=torch.float64)
        for _, row, column, values in self._read({name}):
            for chunk in values[: max(0, self.ids - row)].split(4096):
                total[column : column + chunk.shape[1]] += chunk.double().sum(0)
        return total / self.ids


def _convert(source: _Source, network: Transformer, shards: list[TensorShard], seed: int) -> None:
    """Whatever the source lacks starts as a no-op, so that under the source's attention the logits are its own."""
    width, has_time, old = network.architecture.width, source.has("time.first.weight"), []
    lacking = tuple(name for name in _OPTIONAL if not source.has(name))
    for shard in shards:
        name, is_for_time = shard.name, shard.name.startswith("time.") or "modulation." in shard.name
        if name in _TABLES:
            known = max(0, source.ids - shard.row)
            old.append(shard._replace(values=shard.values[:known]))
            if len(shard.values) > known:  # MASK, or a separator that the tokenizer lacked
                shard.values[known:] = source.mean_row(name, width)[shard.column :][: shard.values.shape[1]]
        elif is_for_time and not has_time:
            if name.endswith(".modulation.bias"):
                shard.values[max(0, 2 * width - shard.row) :] = 1  # adaLN-zero's gates would silence every layer
        elif not name.startswith("rate_head.") and not name.endswith(lacking):
            old.append(shard)
    source.fill(old)
    if not has_time:  # all zero, the time embedding would get no gradient
        initialize_weights(network, seed, [shard for shard in shards if shard.name.startswith("time.")])
    elif not network.architecture.spec.time_input:
        _fold_time(source, network.architecture, shards)


def _fold_time(source: _Source, architecture: Architecture, shards: list[TensorShard]) -> None:
    """Writes adaLN at one noise level into the norms and output matrices."""
    assert architecture.has_norm_bias, "the shift would be lost"
    time = source.filled(TimeEmbedding(architecture.time_width), "time.")(torch.tensor([FOLDED_NOISE]))
    for shard in shards:
        if not (match := _FOLDED.fullmatch(shard.name)):
            continue
        prefix, leaf = match.groups("")
        modulation = source.filled(Modulation(architecture, gated=bool(prefix)), f"{prefix}modulation.")
        shift, scale, *gate = map(shard.part_of, modulation(time).view(-1, architecture.width))
        shard.values.mul_(1 + scale if leaf.startswith("norm.") else gate[0])
        if leaf == "norm.bias":
            shard.values.add_(shift)
