"""The fp32 training state that ZeRO shards over the ranks: master weights, the optimizer's state and the EMA."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from did_megatron.optim import EMA, WEIGHTS
from did_megatron.optim.base import Optimizer, zero_state
from did_megatron.optim.ema import Ema
from did_megatron.parallel.buckets import Buckets
from did_megatron.parallel.compat.deepspeed import FlatPartitions, WeightPartitions
from did_megatron.parallel.model_stage import ModelStage
from did_megatron.tensor_shards import TensorShard


class ShardedState:
    """This rank's flat partitions of each kind of state, which it shows as shards of the model's named tensors."""

    def __init__(
        self,
        networks: Sequence[ModelStage],
        partitions: Buckets | FlatPartitions | WeightPartitions,
        optimizer: torch.optim.Optimizer,
        kind: Optimizer,
        ema_decay: float | None,
    ) -> None:
        self._networks, self._partitions, self._optimizer = networks, partitions, optimizer
        self.master_weights = partitions.tensors
        self.kinds = (WEIGHTS, *kind.state_names, *([EMA] if ema_decay else []))
        # An optimizer would create its state lazily, too late for a checkpoint to be loaded into it.
        names = dict.fromkeys(self.master_weights, kind.state_names)
        for parameter, placement in (pair for network in networks for pair in network.placements):
            if own := partitions.slice_of(parameter):
                names[own.partition] = kind.state_names_of(placement.role)
        for partition in self.master_weights:
            optimizer.state[partition] = zero_state(partition, names[partition])
        self._ema = Ema(self.master_weights, ema_decay) if ema_decay else None
        self.updates = 0

    def shards(
        self, kind: str, with_replicas: bool = False, network: ModelStage | None = None
    ) -> Iterator[TensorShard]:
        """Views of one kind of state, perhaps of one stage. Without replicas, all ranks' cover each tensor once."""

        def values_of(partition: Tensor) -> Tensor | None:
            if kind == EMA and self._ema:
                return self._ema.averages[partition]
            return partition.detach() if kind == WEIGHTS else self._optimizer.state[partition].get(kind)

        return self.shards_of(values_of, with_replicas, network)

    def shards_of(
        self, values_of: Callable[[Tensor], Tensor | None], with_replicas: bool, only: ModelStage | None = None
    ) -> Iterator[TensorShard]:
        """Views of any values that are laid out as the partitions of the master weights are."""
        for network in [only] if only else self._networks:
            for parameter, placement in network.placements:
                own = self._partitions.slice_of(parameter) if with_replicas or not placement.is_replica else None
                if own and (values := values_of(own.partition)) is not None:
                    yield from placement.shards(values[own.offset :][: own.size], own.start)

    def count_update(self) -> None:
        self.updates += 1
        if self._ema:
            self._ema.update(self.updates)

    def start(self) -> None:
        """Puts to use the weights written into the shards, rounded as the live ones are. All ranks must call it."""
        for partition in self.master_weights:
            weights = partition.detach()
            weights.copy_(weights.to(next(self._networks[0].parameters()).dtype))
            if self._ema:
                self._ema.averages[partition].copy_(weights)
        self.continue_from(0)

    def continue_from(self, updates: int) -> None:
        """Puts to use a state that was loaded into the shards. All ranks must call it."""
        self.updates = updates
        for partition in self.master_weights:
            self._optimizer.state[partition]["step"] = torch.tensor(float(updates), device=partition.device)
        self.refresh_live_weights()

    def refresh_live_weights(self) -> None:
        """Copies the master weights into the model. All ranks must call it."""
        self._partitions.refresh_live_weights()

    def swap_ema(self) -> None:
        """Exchanges the weights with their EMA, if there is one. All ranks must call it."""
        if self._ema:
            self._ema.swap()
            self.refresh_live_weights()

    @contextlib.contextmanager
    def restoring_weights(self) -> Iterator[None]:
        held = [partition.detach().to("cpu", copy=True) for partition in self.master_weights]
        yield
        for partition, values in zip(self.master_weights, held, strict=True):
            partition.detach().copy_(values)
        self.refresh_live_weights()
