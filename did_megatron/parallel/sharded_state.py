"""The fp32 training state that ZeRO shards over the ranks: master weights, the optimizer's state and the EMA."""

import contextlib
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from did_megatron.optim import EMA, WEIGHTS, optimizer_for
from did_megatron.parallel.model_stage import ModelStage, Stages
from did_megatron.parallel.zero import Zero
from did_megatron.recipes.schema import Recipe
from did_megatron.tensor_shards import TensorShard

_SWAPPED_AT_ONCE = 2**22  # elements; a third copy of a whole partition might not fit


class ShardedState:
    """This rank's flat partitions of each kind of state, which it shows as shards of the model's named tensors.

    All ranks must call the methods that change the live weights.
    """

    def __init__(self, stages: Stages, zero: Zero, optimizer: torch.optim.Optimizer, recipe: Recipe) -> None:
        self._stages = stages
        self._zero = zero
        self._optimizer = optimizer
        self._ema_decay = recipe.train.ema_decay or 0
        self._weights = {partition: partition.detach() for partition in zero.partitions}
        kind = optimizer_for(recipe)
        # An optimizer would create its state lazily, too late for a checkpoint to be loaded into it.
        names = dict.fromkeys(zero.partitions, kind.state_names)
        for parameter, placement in stages.placements.items():
            if own := zero.slice_of(parameter):
                names[own.partition] = kind.state_names_of(placement.role)
        for partition in zero.partitions:
            optimizer.state[partition] = {name: torch.zeros_like(partition) for name in names[partition]}
        self._ema = {partition: torch.zeros_like(partition) for partition in zero.partitions if self._ema_decay}
        self.kinds = (WEIGHTS, *kind.state_names, *([EMA] if self._ema else []))
        self.updates = 0

    def shards(
        self, kind: str, with_replicas: bool = False, network: ModelStage | None = None
    ) -> Iterator[TensorShard]:
        """Views of one kind of state, in one stage or all. Without replicas, the ranks cover each tensor once."""
        states = {partition: state[kind] for partition, state in self._optimizer.state.items() if kind in state}
        return self.shards_of({WEIGHTS: self._weights, EMA: self._ema}.get(kind, states), with_replicas, network)

    def shards_of(
        self, values: Mapping[Tensor, Tensor], with_replicas: bool, network: ModelStage | None = None
    ) -> Iterator[TensorShard]:
        """Views of `values`, which maps partitions of the master weights to tensors with the same layout."""
        for parameter, placement in network.placements if network else self._stages.placements.items():
            own = self._zero.slice_of(parameter)
            if own and own.partition in values and (with_replicas or not placement.is_replica):
                yield from placement.shards(values[own.partition][own.offset :][: own.size], own.start)

    def count_update(self) -> None:
        self.updates += 1
        decay = min(self._ema_decay, (1 + self.updates) / (10 + self.updates))
        for partition, average in self._ema.items():
            average.lerp_(self._weights[partition], 1 - decay)

    def start(self) -> None:
        """Begins a run from the weights that were written into the shards. They are rounded as the live ones are."""
        for partition, weights in self._weights.items():
            weights.copy_(weights.to(next(self._stages.parameters()).dtype))
            if self._ema:
                self._ema[partition].copy_(weights)
        self.continue_from(0)

    def continue_from(self, updates: int) -> None:
        """Continues a run from the state that was loaded into the shards."""
        self.updates = updates
        for partition in self._weights:
            self._optimizer.state[partition]["step"] = torch.tensor(float(updates), device=partition.device)
        self.refresh_live_weights()

    def refresh_live_weights(self) -> None:
        self._zero.refresh_live_weights()

    def swap_ema(self) -> None:
        """Exchanges the weights with their EMA, if there is one."""
        for partition, averages in self._ema.items():
            chunks = self._weights[partition].split(_SWAPPED_AT_ONCE)
            for weights, average in zip(chunks, averages.split(_SWAPPED_AT_ONCE), strict=True):
                held = weights.clone()
                weights.copy_(average)
                average.copy_(held)
        if self._ema:
            self.refresh_live_weights()

    @contextlib.contextmanager
    def restoring_weights(self) -> Iterator[None]:
        held = {weights: weights.to("cpu", copy=True) for weights in self._weights.values()}
        yield
        for weights, values in held.items():
            weights.copy_(values)
        self.refresh_live_weights()
