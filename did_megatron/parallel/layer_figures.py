"""Measures each layer in one step. The ranks' sums and maxima are combined, so no figure depends on the layout."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from did_megatron.core.batch import Attend, ModelInput, Sight, upload
from did_megatron.core.model import Context
from did_megatron.core.plain_kernels import tiles_of
from did_megatron.optim import WEIGHTS
from did_megatron.parallel.model_stage import ModelStage
from did_megatron.parallel.sharded_state import ShardedState
from did_megatron.parallel.world import World
from did_megatron.tensor_shards import TensorShard

_TILE_ROWS = 128  # whose attention logits exist at once
_CHUNK = 2**22  # elements, so that no whole copy of a tensor is made on the device
# The columns of a rank's table. All are sums of squares or counts, but the last.
_GRADIENT, _HAS_GRADIENT, _BAD_GRADIENT, _WEIGHT, _UPDATE, _ACTIVATION, _ELEMENTS, _LOGIT = range(8)


class LayerFigures:
    """One rank's share of the figures of the embedding, of each layer and of the head, in that order."""

    def __init__(self, networks: Iterable[ModelStage], state: ShardedState, device: torch.device) -> None:
        self._networks = list(networks)
        self._state = state
        self._layers = self._networks[0].architecture.layers
        self._table = torch.zeros(self._layers + 2, _LOGIT + 1, dtype=torch.float64, device=device)
        self._table[:, _LOGIT] = -math.inf

    @contextlib.contextmanager
    def around_step(self) -> Iterator[None]:
        """Measures the weights after a step, and their change. The step must call `add_gradients`."""
        before = [shard.values.to("cpu", copy=True) for shard in self._state.shards(WEIGHTS)]
        with contextlib.ExitStack() as hooks:
            for parameter, placement in (pair for network in self._networks for pair in network.placements):
                hooks.enter_context(parameter.register_hook(partial(self._check_gradient, placement.name)))
            yield
        for shard, old in zip(self._state.shards(WEIGHTS), before, strict=True):
            row = self._table[self._row_of(shard.name)]
            for now, then in zip(_chunks(shard.values), _chunks(old), strict=True):
                row[_WEIGHT] += _squares(now).to(row.device)
                row[_UPDATE] += _squares(now - then.to(now.device)).to(row.device)

    def add_gradients(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """Takes the reduced gradients of some partitions of the master weights."""
        for shard in self._state.shards_of(gradients, with_replicas=False):
            self._add_gradient(shard)

    @contextlib.contextmanager
    def around_pass(self, network: ModelStage, pack: ModelInput) -> Iterator[None]:
        """Measures the activations and attention logits of a forward pass, which must not be compiled."""
        real = len(pack.tokens) - int(pack.packing.lengths[-1])  # the rest is filler
        sight = _sight_of(pack, network.architecture.spec.causal)

        def add_output(row: int, _: Any, __: Any, output: Tensor) -> None:
            self._add_activations(row, network, real, output)

        def watch_attention(row: int, _: Any, inputs: tuple[Tensor], options: dict[str, Any]) -> Any:
            if row == 1:
                self._add_activations(0, network, real, inputs[0])
            context: Context = options["context"]
            attend = partial(self._attend, row, context.attend, sight, real)
            return inputs, options | {"context": context._replace(attend=attend)}

        with contextlib.ExitStack() as hooks:
            for index, block in network.block["layers"].named_children():
                row = int(index) + 1
                hooks.enter_context(block.register_forward_pre_hook(partial(watch_attention, row), with_kwargs=True))
                hooks.enter_context(block.register_forward_hook(partial(add_output, row)))
            if network.stage.is_last:
                hooks.enter_context(network.norm.register_forward_hook(partial(add_output, self._layers + 1)))
            yield

    def combined(self, world: World, norm: float) -> dict[str, float]:
        """The figures, by the names of their metrics. `norm` is the whole gradient's. All ranks must call this."""
        tables = world.gather(self._table)
        table = tables.sum(0)
        table[:, _LOGIT] = tables[..., _LOGIT].amax(0)
        if math.isfinite(norm) and (total := table[:, _GRADIENT].sum()):  # DeepSpeed has clipped them already
            table[:, _GRADIENT] *= norm**2 / total
        figures = {}
        parts = ["embedding", *(f"layer-{index}" for index in range(self._layers)), "head"]
        for part, row in zip(parts, table.tolist(), strict=True):
            if row[_HAS_GRADIENT] or row[_BAD_GRADIENT]:
                figures[f"gradient_norm/{part}"] = math.nan if row[_BAD_GRADIENT] else math.sqrt(row[_GRADIENT])
            figures[f"weight_norm/{part}"] = math.sqrt(row[_WEIGHT])
            figures[f"update_norm/{part}"] = math.sqrt(row[_UPDATE])
            if row[_ELEMENTS]:
                figures[f"activation_rms/{part}"] = math.sqrt(row[_ACTIVATION] / row[_ELEMENTS])
            if row[_LOGIT] != -math.inf:
                figures[f"attention_logit/{part}"] = row[_LOGIT]
        return figures

    def _row_of(self, name: str) -> int:
        """The row of the part that holds a stored tensor."""
        module, *path = name.split(".")
        if module == "block":
            return int(path[1]) + 1
        return 0 if module in ("embedding", "positions", "pins", "length_embedding", "time") else self._layers + 1

    def _add_gradient(self, shard: TensorShard) -> None:
        row = self._table[self._row_of(shard.name)]
        row[_HAS_GRADIENT] += 1
        row[_GRADIENT] += _squares(shard.values).to(row.device)

    def _check_gradient(self, name: str, gradient: Tensor | None) -> None:
        """Looks before the reduction, since DeepSpeed drops a reduced gradient that is not finite."""
        if gradient is not None:
            self._table[self._row_of(name), _BAD_GRADIENT] += ~gradient.sum(dtype=torch.float32).isfinite()

    def _add_activations(self, row: int, network: ModelStage, real: int, x: Tensor) -> None:
        """Tensor-parallel ranks that hold the same tokens add alike to both sums, which leaves their ratio."""
        own = x[: max(0, real - network.sharding.first_token(len(x)))]
        self._table[row, _ACTIVATION] += _squares(own)
        self._table[row, _ELEMENTS] += own.numel()

    def _attend(self, row: int, attend: Attend, sight: Sight, real: int, *inputs: Tensor) -> Tensor:
        query, key, _ = inputs
        if real:
            largest = _largest_logit(query, key, Sight(sight.ranges[:real]))
            self._table[row, _LOGIT] = torch.maximum(self._table[row, _LOGIT], largest)
        return attend(*inputs)


def _chunks(values: Tensor) -> tuple[Tensor, ...]:
    return values.reshape(-1).split(_CHUNK)


def _squares(values: Tensor) -> Tensor:
    norms = [torch.linalg.vector_norm(chunk, dtype=torch.float64) for chunk in _chunks(values)]
    return torch.stack(norms).square().sum()


def _sight_of(pack: ModelInput, causal: bool) -> Sight:
    """The rows that each row of a pack attends to."""
    if isinstance(pack.attention, Sight):
        return pack.attention
    lengths = pack.packing.lengths.numpy()
    ends = lengths.cumsum().repeat(lengths)
    starts = ends - lengths.repeat(lengths)
    return Sight(np.stack([starts, starts, starts, np.arange(len(ends)) + 1 if causal else ends], 1))


def _largest_logit(query: Tensor, key: Tensor, sight: Sight) -> Tensor:
    """The largest scaled product of a query [tokens, heads, size] and a key [tokens, groups, size] that it sees."""
    grouped = query.unflatten(1, (key.shape[1], -1))
    largest = []
    for rows, seen, mask in tiles_of(sight.tiles(_TILE_ROWS).tolist(), upload(sight.ranges, query.device)):
        logits = torch.einsum("qghd,kgd->ghqk", grouped[rows].float(), key[seen].float())
        largest.append(logits.amax((0, 1)).where(mask, -math.inf).amax())
    return torch.stack(largest).amax() / math.sqrt(query.shape[-1])
