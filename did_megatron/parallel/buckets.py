"""ZeRO-1's partition: buckets of whole parameters, each cut evenly among the data-parallel ranks.

A bucket's gradients leave as the last backward pass ends them, and its new weights arrive behind the next forward pass.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from did_megatron.core.model import Transformer
from did_megatron.errors import InputError
from did_megatron.ops.gradient_sums import GradientSum, attach_sum
from did_megatron.recipes.schema import Recipe
from did_megatron.tensor_shards import PartitionSlice
from did_megatron.threads import side_thread

# A bucket is a layer, or as many as have this many weights. Smaller messages would be all latency.
SMALLEST_BUCKET = 2**19
_ALIGNMENT = 128  # of each parameter and of a rank's part, in elements. cuBLAS and Inductor want 16 bytes or more.
_ROW = 1024  # squares are summed in rows, as a CPU's long sums lose digits


@dataclass(frozen=True)
class DataGroups:
    """The ranks that hold the same weights. Their numbers in `everyone` run through one node, and then the next."""

    everyone: dist.ProcessGroup
    levels: tuple[dist.ProcessGroup, ...]  # those of this node, and one from each node; or just everyone


def reduce_scatter(gradients: Tensor, groups: DataGroups, wire: torch.dtype) -> None:
    """Leaves in this rank's part of `gradients` its sum over the ranks.

    A node adds up its own first, or eight times as much would cross the network as in a ring.
    """
    total = gradients
    for group in groups.levels:
        parts = total.view(-1, group.size(), len(gradients) // groups.everyone.size()).transpose(0, 1)
        message = parts.contiguous() if parts.dtype == wire else parts.new_empty(parts.shape, dtype=wire).copy_(parts)
        received = torch.empty_like(message)
        dist.all_to_all_single(received, message, group=group)
        total = received.sum(0, dtype=torch.float32)
    gradients.view(groups.everyone.size(), -1)[groups.everyone.rank()].copy_(total[0])


def wire_type(recipe: Recipe) -> torch.dtype:
    """The type in which gradients travel. DeepSpeed's own reductions sum in that type, so they always get fp32."""
    is_halved = recipe.parallel.overlaps and recipe.parallel.reduce_precision == recipe.train.precision == "bf16"
    return torch.bfloat16 if is_halved else torch.float32


class Bucket:
    """Parameters laid end to end: their live weights, their gradients' sums, and this rank's master weights."""

    def __init__(self, parameters: list[Tensor], group: dist.ProcessGroup, like: Tensor) -> None:
        self.parameters = parameters
        self.awaited = 0
        *starts, size = accumulate((_aligned(parameter.numel()) for parameter in parameters), initial=0)
        share = _aligned(-(-size // group.size()))
        self.starts = dict(zip(parameters, starts, strict=True))
        self.own = slice(share * group.rank(), share * (group.rank() + 1))
        self.weights = like.new_zeros(share * group.size())
        self.gradients = torch.zeros_like(self.weights, dtype=torch.float32)
        # Alone and in fp32, the live weights can be the master weights: no transfer ever writes to them.
        is_master = group.size() == 1 and like.dtype == torch.float32
        self.master = self.weights if is_master else self.gradients.new_zeros(share)
        for parameter in parameters:
            parameter.data = self.view_of(parameter, self.weights)
        self.sums = {parameter: GradientSum(self.view_of(parameter, self.gradients)) for parameter in parameters}

    def view_of(self, parameter: Tensor, flat: Tensor) -> Tensor:
        return flat.narrow(0, self.starts[parameter], parameter.numel()).view(parameter.shape)

    def slice_of(self, parameter: Tensor) -> PartitionSlice | None:
        start = self.starts[parameter]
        first, end = max(start, self.own.start), min(start + parameter.numel(), self.own.stop)
        return PartitionSlice(self.master, first - self.own.start, end - first, first - start) if first < end else None


class Buckets:
    """All of a rank's buckets, in the order in which a forward pass needs them. Their weights start at zero."""

    def __init__(
        self,
        networks: Sequence[Transformer],
        optimizer_groups: Sequence[dict[str, Any]],
        ranks: DataGroups,
        like: Tensor,
        wire: torch.dtype,
        is_final: Callable[[Tensor], bool],
    ) -> None:
        """`like` has the live weights' device and type.

        `is_final` says of a parameter whether its gradient needs nothing more once a product has computed it.
        """
        self._ranks, self._wire, self._is_shared = ranks, wire, ranks.everyone.size() > 1
        self._buckets = [Bucket(members, ranks.everyone, like) for members in _grouped(networks, optimizer_groups)]
        self._bucket_of = {parameter: bucket for bucket in self._buckets for parameter in bucket.parameters}
        self.tensors = [bucket.master for bucket in self._buckets]
        self._unsent = list[Bucket]()
        # A node's hook runs even if a product has written to the sum, and left autograd no gradient.
        self._nodes = {parameter: get_gradient_edge(parameter).node for parameter in self._bucket_of}
        for parameter, node in self._nodes.items():
            node.register_hook(partial(self._end_pass, parameter))
            if is_final(parameter):
                attach_sum(parameter, self._bucket_of[parameter].sums[parameter])
        self._link = _Link(like.device)
        for network in networks if self._is_shared else []:
            for module in _modules(network):
                module.register_forward_pre_hook(partial(self._await_weights, self._buckets_after(module)))
            network.register_forward_hook(partial(self._await_weights, self._buckets_after(network)))

    def masters_of(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        return list(dict.fromkeys(self._bucket_of[parameter].master for parameter in parameters))

    def slice_of(self, parameter: Tensor) -> PartitionSlice | None:
        return self._bucket_of[parameter].slice_of(parameter)

    # Gradients.

    def expect(self, passes: int) -> None:
        """Says how many backward passes the step has. Each must give each parameter one gradient."""
        self._unsent = list(self._buckets) if self._is_shared else []
        for bucket in self._buckets:
            bucket.awaited = passes * len(bucket.parameters)
            for total in bucket.sums.values():
                total.is_empty = True

    def _end_pass(self, parameter: Tensor, *_: object) -> None:
        """Runs when a backward pass has done with a parameter."""
        bucket = self._bucket_of[parameter]
        if parameter.grad is not None:
            bucket.sums[parameter].add(parameter.grad)
            parameter.grad = None
        bucket.awaited -= 1
        while self._unsent and not self._unsent[-1].awaited:  # in an order that all ranks share
            self._link.start(partial(reduce_scatter, self._unsent.pop().gradients, self._ranks, self._wire))

    def finish_reduction(self) -> None:
        """Gives each master weight its gradient."""
        if any(bucket.awaited for bucket in self._buckets):
            raise RuntimeError("a parameter got no gradient: the loss must use the token head and every extra logit")
        # The backward pass reached the weight and wrote nothing, as when a compiler drops a product.
        if any(total.is_empty for bucket in self._buckets for total in bucket.sums.values()):
            raise InputError(
                "a matrix got no gradient from its product, so no step was taken. Set kernels.compile=false or "
                f"kernels.products=torch, or try another version of torch than {torch.__version__}"
            )
        self._link.wait()
        for bucket in self._buckets:
            bucket.master.grad = bucket.gradients[bucket.own]

    def own_gradient(self, table: Tensor) -> Tensor:
        """This rank's part of a table's gradient. A table is a bucket by itself, so its copies are cut alike."""
        bucket = self._bucket_of[table]
        return bucket.gradients[bucket.own]

    def squared_norm(self, counts: Callable[[Tensor], bool]) -> Tensor:
        """Of this rank's parts of the gradients of the parameters that count."""
        norms = [self.tensors[0].new_zeros(1)]
        for bucket in self._buckets:
            own, counted = bucket.gradients[bucket.own], list(filter(counts, bucket.parameters))
            slices = filter(None, map(bucket.slice_of, counted))
            for part in (
                [own] if len(counted) == len(bucket.parameters) else [own[s.offset :][: s.size] for s in slices]
            ):
                rows, rest = part.tensor_split([len(part) // _ROW * _ROW])
                norms += [torch.linalg.vector_norm(some, dim=1) for some in (rows.view(-1, _ROW), rest[None])]
        return torch.cat(norms).double().square().sum()

    # Weights.

    def start_gather(self) -> None:
        """Sends out the master weights. A module waits for its own when it is next called."""
        for bucket in self._buckets:
            own = bucket.weights[bucket.own]
            if bucket.master is not bucket.weights:
                own.copy_(bucket.master)
            if self._is_shared:
                self._link.start(partial(dist.all_gather_into_tensor, bucket.weights, own, self._ranks.everyone))

    def finish_gather(self) -> None:
        self._link.wait()

    def refresh_live_weights(self) -> None:
        self.finish_gather()
        self.start_gather()
        self.finish_gather()

    def _buckets_after(self, module: nn.Module) -> int:
        """How many buckets come after the last that a module needs."""
        last = max(self._buckets.index(self._bucket_of[parameter]) for parameter in module.parameters())
        return len(self._buckets) - 1 - last

    def _await_weights(self, later: int, *_: object) -> None:
        self._link.wait(but_for=later)


class _Link:
    """Runs transfers in turn, beside the computation: on a CUDA stream of their own, or in a thread."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._thread = None if self._stream else side_thread("link")
        self._waits = deque[Callable[[], object]]()

    def start(self, transfer: Callable[[], object]) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                transfer()
            self._waits.append(self._stream.record_event().wait)  # which holds up the device, and not the host
        elif self._thread:
            self._waits.append(self._thread.submit(transfer).result)

    def wait(self, but_for: int = 0) -> None:
        """Waits for all transfers but the last few."""
        while len(self._waits) > but_for:
            self._waits.popleft()()


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _modules(network: Transformer) -> Iterator[nn.Module]:
    """The modules that a network calls, with each layer as one."""
    for child in network.children():
        yield from network.blocks if child is network.block else [child]


def _grouped(networks: Sequence[Transformer], optimizer_groups: Sequence[dict[str, Any]]) -> list[list[Tensor]]:
    """Each bucket's parameters, which are of one of the optimizer's groups."""
    group_of = {parameter: number for number, group in enumerate(optimizer_groups) for parameter in group["params"]}
    buckets, filling = list[list[Tensor]](), dict[int, list[Tensor]]()
    for network in networks:
        tables = [getattr(network, name, None) for name in ("embedding", "token_head")]
        for module in _modules(network):
            for parameter in filter(group_of.__contains__, module.parameters()):  # a tied table comes twice
                group = group_of.pop(parameter)
                if module in tables:
                    buckets.append([parameter])
                elif group in filling:
                    filling[group].append(parameter)
                else:
                    buckets.append(filling.setdefault(group, [parameter]))
            filling = {group: own for group, own in filling.items() if sum(map(Tensor.numel, own)) < SMALLEST_BUCKET}
    return buckets
