"""A new model's weights."""

import itertools
from collections.abc import Iterable
from operator import attrgetter

import torch

from did_megatron.core.model import Transformer
from did_megatron.core.randomness import derive_seed
from did_megatron.tensor_shards import TensorShard, placements_of, shards_of


def initialize_weights(network: Transformer, seed: int, shards: Iterable[TensorShard] | None = None) -> None:
    """Sets a network's weights as their roles say, or only some shards of them.

    Each tensor is drawn whole, from the seed and its name, so that the layout does not change it.
    """
    with torch.device("meta"):
        whole_model = Transformer(network.architecture)
    placements = {placement.name: placement for _, placement in placements_of(whole_model)}
    for name, parts in itertools.groupby(shards_of(network) if shards is None else shards, attrgetter("name")):
        role = placements[name].role
        if not role.std:
            for shard in parts:
                shard.values.fill_(role.mean)
            continue
        generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
        whole = torch.randn(placements[name].shape, generator=generator).mul_(role.std).add_(role.mean)
        for shard in parts:
            shard.copy_overlap(TensorShard(name, 0, 0, whole))
