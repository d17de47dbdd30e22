"""ZeRO-1 on buckets of whole parameters, each cut evenly among the data-parallel ranks.

A bucket's gradients are sent during the last backward pass. Its new weights arrive during the next forward pass.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from did_megatron.errors import InputError
from did_megatron.ops.gradient_sums import GradientSum, attach_sum
from did_megatron.parallel.compat.deepspeed import start_engine
from did_megatron.parallel.mesh import DataGroups, Mesh
from did_megatron.parallel.model_stage import Stages
from did_megatron.parallel.zero import SMALLEST_BUCKET, Zero, deepspeed_config, wire_type
from did_megatron.recipes.schema import Recipe
from did_megatron.tensor_shards import PartitionSlice
from did_megatron.threads import side_thread

_ALIGNMENT = 128  # of each parameter and of a rank's part, in elements. cuBLAS and Inductor want 16 bytes or more.
_ROW = 1024  # squares are summed in rows, since a CPU's long sums lose digits


def reduce_scatter(gradients: Tensor, groups: DataGroups, wire: torch.dtype) -> None:
    """Replaces this rank's part of `gradients` with its sum over the ranks. It sends `wire` and sums in fp32.

    Each node sums first. Otherwise eight times as much would cross the network as in a ring.
    """
    total = gradients
    for group in groups.levels:
        parts = total.view(-1, group.size(), len(gradients) // groups.everyone.size()).transpose(0, 1)
        message = parts.contiguous() if parts.dtype == wire else parts.new_empty(parts.shape, dtype=wire).copy_(parts)
        received = torch.empty_like(message)
        dist.all_to_all_single(received, message, group=group)
        total = received.sum(0, dtype=torch.float32)
    gradients.view(groups.everyone.size(), -1)[groups.everyone.rank()].copy_(total[0])


class _Bucket:
    """Parameters laid end to end: their live weights, their gradients' sums, and this rank's master weights."""

    def __init__(self, parameters: list[Tensor], group: dist.ProcessGroup, like: Tensor) -> None:
        *starts, size = accumulate((_aligned(parameter.numel()) for parameter in parameters), initial=0)
        share = _aligned(math.ceil(size / group.size()))
        self.starts = dict(zip(parameters, starts, strict=True))
        self.own = slice(share * group.rank(), share * (group.rank() + 1))
        self.weights = like.new_zeros(share * group.size())
        self.gradients = torch.zeros_like(self.weights, dtype=torch.float32)
        # On one rank in fp32, the live weights can be the master weights, since no transfer writes to them.
        is_master = group.size() == 1 and like.dtype == torch.float32
        self.master = self.weights if is_master else self.gradients.new_zeros(share)
        self.missing = 0  # how many gradients the step's passes have yet to give
        self.sums = {}
        for parameter, start in self.starts.items():
            parameter.data = self.weights.narrow(0, start, parameter.numel()).view(parameter.shape)
            self.sums[parameter] = GradientSum(self.gradients.narrow(0, start, parameter.numel()).view(parameter.shape))


class BucketedZero(Zero):
    """ZeRO-1 whose transfers overlap the passes. The buckets are in the order in which a forward pass needs them."""

    def __init__(self, stages: Stages, optimizer: Optimizer, recipe: Recipe, mesh: Mesh, like: Tensor) -> None:
        from did_megatron.parallel.compat.zero1 import Zero1Engine

        assert mesh.data is not None
        self._ranks = mesh.data
        self._is_sharded = mesh.dp_size > 1
        self._wire = wire_type(recipe)
        self._placements = stages.placements
        self._buckets = [_Bucket(members, mesh.data.everyone, like) for members in _grouped(stages, optimizer)]
        self._bucket_of = {parameter: bucket for bucket in self._buckets for parameter in bucket.starts}
        self._unsent = list[_Bucket]()
        self._transfers = _TransferQueue(like.device)
        # A node's hook runs even if a product has written to the sum, and left autograd no gradient.
        self._nodes = {parameter: get_gradient_edge(parameter).node for parameter in self._bucket_of}
        for parameter, node in self._nodes.items():
            node.register_hook(partial(self._take_gradient, parameter))
            # Tensor-parallel ranks must first agree on the gradient of a weight that each holds whole.
            if mesh.tp.size == 1 or self._placements[parameter].role.split is not None:
                attach_sum(parameter, self._bucket_of[parameter].sums[parameter])
        if self._is_sharded:
            for module in _called_modules(stages):
                module.register_forward_pre_hook(partial(self._await_weights, self._buckets_after(module)))
            for network in stages.networks:
                network.register_forward_hook(partial(self._await_weights, self._buckets_after(network)))
        for group in optimizer.param_groups:
            group["params"] = list(dict.fromkeys(self._bucket_of[parameter].master for parameter in group["params"]))
        config = deepspeed_config(recipe, sum(map(Tensor.numel, self._placements)))
        self.engine = start_engine(Zero1Engine, stages, optimizer, mesh, config)
        self.partitions = [bucket.master for bucket in self._buckets]
        self.run_pass = stages

    def slice_of(self, parameter: Tensor) -> PartitionSlice | None:
        bucket = self._bucket_of[parameter]
        start = bucket.starts[parameter]
        first = max(start, bucket.own.start)
        size = min(start + parameter.numel(), bucket.own.stop) - first
        return PartitionSlice(bucket.master, first - bucket.own.start, size, first - start) if size > 0 else None

    def begin_step(self, passes: int) -> None:
        self._unsent = list(self._buckets) if self._is_sharded else []
        for bucket in self._buckets:
            bucket.missing = passes * len(bucket.sums)
            for total in bucket.sums.values():
                total.is_empty = True

    def _take_gradient(self, parameter: Tensor, *_: object) -> None:
        """Runs when a backward pass is done with a parameter. All ranks send their buckets in reverse order."""
        bucket = self._bucket_of[parameter]
        if parameter.grad is not None:
            bucket.sums[parameter].add(parameter.grad)
            parameter.grad = None
        bucket.missing -= 1
        while self._unsent and not self._unsent[-1].missing:
            self._transfers.start(partial(reduce_scatter, self._unsent.pop().gradients, self._ranks, self._wire))

    def end_passes(self) -> None:
        if any(bucket.missing for bucket in self._buckets):
            raise RuntimeError("a parameter got no gradient: the loss must use the token head and every extra logit")
        # The backward pass reached the weight and wrote nothing, as when a compiler drops a product.
        if any(total.is_empty for bucket in self._buckets for total in bucket.sums.values()):
            raise InputError(
                "a matrix got no gradient from its product, so no step was taken. Set kernels.compile=false or "
                f"kernels.products=torch, or try another version of torch than {torch.__version__}"
            )
        self._transfers.wait()
        for bucket in self._buckets:
            bucket.master.grad = bucket.gradients[bucket.own]

    def table_gradient(self, table: Tensor) -> Tensor:
        bucket = self._bucket_of[table]  # a table has a bucket to itself, so its two copies are cut alike
        return bucket.gradients[bucket.own]

    def squared_norm(self) -> Tensor:
        norms = [self.partitions[0].new_zeros(1)]
        for bucket in self._buckets:
            parts = [bucket.gradients[bucket.own]]
            counted = [parameter for parameter in bucket.starts if not self._placements[parameter].is_replica]
            if len(counted) < len(bucket.starts):
                parts = [parts[0].narrow(0, one.offset, one.size) for one in map(self.slice_of, counted) if one]
            for part in parts:
                rows, rest = part.tensor_split([len(part) // _ROW * _ROW])
                norms += [torch.linalg.vector_norm(some, dim=1) for some in (rows.view(-1, _ROW), rest[None])]
        return torch.cat(norms).double().square().sum()

    def update(self, squared_norm: float, clip_norm: float, may_step: Callable[[float], bool]) -> float:
        norm = math.sqrt(squared_norm) if math.isfinite(squared_norm) else math.nan
        if may_step(norm):
            self.engine.optimizer.clip(norm, clip_norm)
            self.engine.step()
            self.start_gather()
        return norm

    def start_gather(self) -> None:
        """Sends out the master weights. Each module waits for its own when it is next called."""
        for bucket in self._buckets:
            own = bucket.weights[bucket.own]
            if bucket.master is not bucket.weights:
                own.copy_(bucket.master)
            if self._is_sharded:
                self._transfers.start(partial(dist.all_gather_into_tensor, bucket.weights, own, self._ranks.everyone))

    def finish_transfers(self) -> None:
        self._transfers.wait()

    def refresh_live_weights(self) -> None:
        self._transfers.wait()
        self.start_gather()
        self._transfers.wait()

    def _buckets_after(self, module: nn.Module) -> int:
        """How many buckets come after the last that a module needs."""
        last = max(self._buckets.index(self._bucket_of[parameter]) for parameter in module.parameters())
        return len(self._buckets) - 1 - last

    def _await_weights(self, later_buckets: int, *_: object) -> None:
        self._transfers.wait(except_last=later_buckets)


class _TransferQueue:
    """Runs transfers in order, beside the computation: on a CUDA stream of their own, or else in a thread."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._thread = None if self._stream else side_thread("transfers")
        self._waits = deque[Callable[[], object]]()

    def start(self, transfer: Callable[[], object]) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                transfer()
            self._waits.append(self._stream.record_event().wait)  # blocks the device, but not the host
        elif self._thread:
            self._waits.append(self._thread.submit(transfer).result)

    def wait(self, except_last: int = 0) -> None:
        while len(self._waits) > except_last:
            self._waits.popleft()()


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def _called_modules(stages: Stages) -> Iterator[nn.Module]:
    """The modules that a forward pass calls, with each block as one."""
    for network in stages.networks:
        for child in network.children():
            yield from network.blocks if child is network.block else [child]


def _grouped(stages: Stages, optimizer: Optimizer) -> list[list[Tensor]]:
    """Each bucket's parameters. A bucket never mixes the optimizer's groups, and ends only where a module does."""
    group_of = {weight: number for number, group in enumerate(optimizer.param_groups) for weight in group["params"]}
    buckets = list[list[Tensor]]()
    filling = dict[int, list[Tensor]]()  # each group's last bucket, while it is too small
    for module in _called_modules(stages):
        for parameter in filter(group_of.__contains__, module.parameters()):  # a tied table comes twice
            group = group_of.pop(parameter)
            if stages.placements[parameter].role.real_rows is not None:  # a table of the vocabulary
                buckets.append([parameter])
            elif group in filling:
                filling[group].append(parameter)
            else:
                buckets.append(filling.setdefault(group, [parameter]))
        filling = {group: own for group, own in filling.items() if sum(map(Tensor.numel, own)) < SMALLEST_BUCKET}
    return buckets
