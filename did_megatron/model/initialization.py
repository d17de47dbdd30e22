"""A new model's weights."""

import itertools
import math
from collections.abc import Iterable
from operator import attrgetter

import torch

from did_megatron.model.architecture import Architecture
from did_megatron.model.shards import Placement, TensorShard
from did_megatron.model.transformer import Transformer
from did_megatron.seeds import derive_seed

_ZERO = ("modulation.weight", "conv.weight", "pins.weight", "right_token.weight")


def initialize_weights(network: Transformer, seed: int, shards: Iterable[TensorShard] | None = None) -> None:
    """Sets a network's weights, or some shards of them, which must be zero.

    Each tensor is drawn whole, from the seed and its name, so that no layout changes it.
    """
    placements = {placement.name: placement for _, placement in network.placements}
    for name, parts in itertools.groupby(network.shards() if shards is None else shards, attrgetter("name")):
        if name.endswith("norm.weight"):
            for shard in parts:
                shard.values.fill_(1)
        # adaLN-zero: the modulations stay zero, so each block starts as the identity.
        elif name.endswith("weight") and not name.endswith(_ZERO):
            generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
            whole = torch.randn(placements[name].shape, generator=generator)
            whole.mul_(_std(placements[name], network.architecture))
            for shard in parts:
                shard.copy_overlap(TensorShard(name, 0, 0, whole))


def _std(placement: Placement, architecture: Architecture) -> float:
    std = math.sqrt(0.4 / placement.shape[1])  # near GPT-2's 0.02 at its width
    # Without adaLN's gates, the residual stream would grow with depth from the start.
    if placement.name.endswith("out.weight") and not architecture.spec.time_input:
        return std / math.sqrt(architecture.settings.layers)
    return std
