"""Loads weights into a network: its own kind's as they are, and another objective's or transformers' converted."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from did_megatron.checkpoints.huggingface.reading import mapped_shards
from did_megatron.checkpoints.tensors import Read, fill_shards, stored_shards
from did_megatron.checkpoints.weights import PretrainedWeights, Weights
from did_megatron.model.block import Modulation
from did_megatron.model.embeddings import TimeEmbedding
from did_megatron.model.initialization import initialize_weights
from did_megatron.model.shards import TensorShard
from did_megatron.model.transformer import Transformer

FOLDED_NOISE = 0.5  # the level at which a source's adaLN is fixed, for a network that has no time input
_TABLES = ("embedding.weight", "token_head.weight")


def load_weights(weights: Weights, networks: Sequence[Transformer], converts: bool = False, seed: int = 0) -> None:
    """Fills networks whose weights are still zero. With `converts`, the weights are another objective's."""
    source = _Source(weights)
    if not (converts or isinstance(weights, PretrainedWeights)):
        source.fill([shard for network in networks for shard in network.shards()])
        return
    for network in networks:
        _convert(source, network, seed)


class _Source:
    """Stored weights, of which only what is asked for is read."""

    def __init__(self, weights: Weights) -> None:
        self._weights, self.ids = weights, weights.tokenizer.vocab_size
        self._read: Read = partial(stored_shards, weights.folder, weights.files)
        self.has_pins = not isinstance(weights, PretrainedWeights)
        if isinstance(weights, PretrainedWeights):
            self._read = partial(mapped_shards, weights.tensors, weights.recipe.model)
            self.ids = min(self.ids, weights.family.vocab_size)
        for stored in weights.files:
            stored.intact_in(weights.folder)

    @property
    def has_time(self) -> bool:
        return any(True for _ in self._read({"time.first.weight"}))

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


def _convert(source: _Source, network: Transformer, seed: int) -> None:
    """Whatever the source lacks starts as a no-op, so that under the source's attention the logits are its own."""
    width, has_time, old = network.architecture.settings.width, source.has_time, []
    for shard in network.shards():
        name, is_for_time = shard.name, shard.name.startswith("time.") or "modulation." in shard.name
        if name in _TABLES:
            known = max(0, source.ids - shard.row)
            old.append(shard._replace(values=shard.values[:known]))
            if len(shard.values) > known:  # MASK, or a separator that the tokenizer lacked
                shard.values[known:] = source.mean_row(name, width)
        elif is_for_time and not has_time:
            if name.endswith(".modulation.bias"):
                shard.values[2 * width :] = 1  # adaLN-zero's gates would silence every layer
        elif not name.startswith(("rate_head.", "right_token.")) and (source.has_pins or name != "pins.weight"):
            old.append(shard)
    source.fill(old)
    if not has_time:
        initialize_weights(network, seed, prefix="time.")  # all zero, it would get no gradient
    elif not network.architecture.spec.time_input:
        _fold_time(source, network)


def _fold_time(source: _Source, network: Transformer) -> None:
    """Writes adaLN at one noise level into the norms and output matrices. RMSNorm has no bias for the shift."""
    architecture, shards = network.architecture, {shard.name: shard.values for shard in network.shards()}
    time = source.filled(TimeEmbedding(architecture.settings.time_width), "time.")(torch.tensor([FOLDED_NOISE]))
    for prefix in (name.removesuffix("norm.weight") for name in shards if f".{name}".endswith(".norm.weight")):
        modulation = source.filled(Modulation(architecture, gated=bool(prefix)), f"{prefix}modulation.")
        shift, scale, *gate = modulation(time).view(-1, architecture.settings.width, 1)
        shards[f"{prefix}norm.weight"].mul_(1 + scale)
        if (bias := shards.get(f"{prefix}norm.bias")) is not None:
            bias.mul_(1 + scale).add_(shift)
        for name in filter(shards.__contains__, (f"{prefix}branch.out.weight", f"{prefix}branch.out.bias")):
            shards[name].mul_(gate[0])
