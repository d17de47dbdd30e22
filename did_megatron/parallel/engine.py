"""One optimizer step: Megatron's schedule accumulates the gradient, and ZeRO reduces and applies it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from did_megatron.core.batch import MicroBatch
from did_megatron.optim import build_optimizer, optimizer_for
from did_megatron.optim.layer_matrices import LayerMatrices
from did_megatron.parallel.compat.deepspeed import without_clipping
from did_megatron.parallel.compat.megatron import schedules
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.model_stage import ModelStage
from did_megatron.parallel.sharded_state import ShardedState
from did_megatron.parallel.zero import Zero
from did_megatron.recipes.schema import Recipe
from did_megatron.tensor_shards import TensorShard

LossOf = Callable[[ModelStage, MicroBatch], Tensor]


class Update(NamedTuple):
    """What a step did."""

    grad_norm: float  # before clipping; NaN if the loss or the gradient was not finite
    applied: bool
    notes: np.ndarray  # [ranks, notes]


class _Stages(nn.ModuleList):
    """A rank's stages as one module, since ZeRO 2 and 3 work only on passes that start in its `forward`."""

    def forward(self, work: LossOf, network: ModelStage, pack: MicroBatch) -> Tensor:
        return work(network, pack)


class _GatedOptimizer(torch.optim.Optimizer):
    """Wraps an optimizer, and steps it only if `may_step` agrees.

    DeepSpeed computes the gradient's norm and steps the optimizer in one call. This is the only place between the two.
    """

    def __init__(self, inner: torch.optim.Optimizer, may_step: Callable[[], bool]) -> None:
        vars(self).update(_inner=inner, _may_step=may_step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._inner, name, value)  # DeepSpeed replaces `param_groups`

    def step(self) -> None:  # type: ignore[override]
        if self._may_step():
            self._inner.step()


class Engine:
    """Trains this rank's stages of the model. All ranks must call each method.

    The weights are zero until they are written into `state`, and that is started or continued.
    """

    def __init__(self, networks: Sequence[ModelStage], recipe: Recipe, mesh: Mesh, device: torch.device) -> None:
        self.networks = list(networks)
        self._stages = _Stages(networks)
        self._mesh = mesh
        self._device = device
        self._is_apex = recipe.kernels.optimizer == "apex"
        self._norm_limit = math.inf
        self._recorded: dict[Tensor, Tensor] | None = None  # gradients by partition, during `gradients`
        like = torch.empty(
            0, device=device, dtype=torch.bfloat16 if recipe.train.precision == "bf16" else torch.float32
        )
        placements = [pair for network in networks for pair in network.placements]
        matrices = LayerMatrices(placements, like, lambda weight: partitions.slice_of(weight), mesh.stage_ranks)
        self._optimizer = build_optimizer(recipe, {weight: one.role for weight, one in placements}, matrices)
        self._zero = Zero.start(self._stages, _GatedOptimizer(self._optimizer, self._may_step), recipe, mesh, like)
        partitions = self._zero.partitions
        self.state = ShardedState(networks, partitions, self._optimizer, optimizer_for(recipe), recipe.train.ema_decay)

    def step(
        self,
        packs: Sequence[MicroBatch],
        loss_of: LossOf,
        lr: float,
        norm_limit: float = math.inf,
        notes: Callable[[], Sequence[float]] = tuple,
        before_waiting: Callable[[], object] = tuple,
    ) -> Update:
        """Updates on the sum of all ranks' losses, unless the gradient's norm is over the limit or not finite.

        `notes` is called after the last pass. Its numbers reach all ranks with the norm, so they cost no extra wait.
        `before_waiting` is called when the host has nothing more to launch until it knows the norm.
        """

        def scaled_loss(network: ModelStage, pack: MicroBatch) -> Tensor:
            loss = loss_of(network, pack)
            # The 0 turns a loss that is not finite into such a gradient, which all ranks see.
            return loss * (self._zero.loss_scale + 0 * loss.detach())

        self._zero.begin_step(len(packs))
        run_schedule(self.networks, packs, scaled_loss, self._zero.run_pass)
        own_notes = notes()
        self._zero.end_passes()
        for network in self.networks:
            if network.tied_weight is not None:  # both copies take the same step
                dist.all_reduce(self._zero.table_gradient(network.tied_weight), group=self._mesh.pipeline_ends)
        table = self._row_from_each_rank([*own_notes, self._zero.squared_norm()])
        before_waiting()
        shared = np.array(table.tolist())  # the step's one wait for its device
        self._norm_limit = norm_limit
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._zero.update(shared[:, -1].sum())
        norm = self._zero.gradient_norm if self._zero.engine.was_step_applied() else math.nan
        if applied := norm <= norm_limit:
            self.state.count_update()
        return Update(norm, applied, shared[:, :-1])

    def gradients(self, packs: Sequence[MicroBatch], loss_of: LossOf) -> list[TensorShard]:
        """Returns this rank's shards of a step's gradient, unclipped and on the host. Nothing is updated."""
        found = self._recorded = {}
        try:
            with without_clipping(self._zero.engine.optimizer):
                self.step(packs, loss_of, 0, norm_limit=-math.inf)
        finally:
            self._recorded = None
        for partition in set(self.state.master_weights) - set(found):  # DeepSpeed drops a gradient that is not finite
            found[partition] = torch.full(partition.shape, torch.nan)
        return list(self.state.shards_of(found.__getitem__, with_replicas=True))

    @torch.no_grad()
    def forward_only(self, packs: Sequence[MicroBatch], loss_of: LossOf) -> None:
        run_schedule(self.networks, packs, loss_of, self._zero.run_pass)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Sets the model up as inference will see it: with the EMA weights if there are any, and no dropout."""
        self.finish_transfers()
        self.state.swap_ema()
        self._stages.eval()
        yield
        self._stages.train()
        self.state.swap_ema()

    def finish_transfers(self) -> None:
        self._zero.finish_transfers()

    def close(self) -> None:
        """Removes DeepSpeed's hooks. They tie the model into cycles that Python's collector cannot see."""
        self._zero.engine.destroy()

    def _row_from_each_rank(self, values: Sequence[Tensor | float]) -> Tensor:
        table = torch.zeros(dist.get_world_size(), len(values), dtype=torch.float64, device=self._device)
        for column, value in enumerate(values):
            table[dist.get_rank(), column].fill_(value)  # a copy from the host would wait for the device
        if len(table) > 1:
            dist.all_reduce(table)  # this goes in a tree, where an all-gather would pass through every rank in turn
        return table

    def _may_step(self) -> bool:
        for group in self._optimizer.param_groups:
            if self._is_apex:
                group["step"] = self.state.updates  # Apex counts calls, and DeepSpeed may make several in a step
            if self._recorded is not None:
                self._recorded |= {partition: partition.grad.to("cpu", copy=True) for partition in group["params"]}
        return self._zero.gradient_norm <= self._norm_limit


def run_schedule(
    networks: Sequence[ModelStage], packs: Sequence[MicroBatch], loss_of: LossOf, call: Callable[..., Tensor]
) -> None:
    """Accumulates the gradient of the packs' summed loss, if gradients are on. Each pass goes through `call`."""
    # Every stage plans the same packs, so all know the largest message. Padding the others to its size spares
    # Megatron's exchange of shapes, which stalls the GPU before each one. No stage computes on the padding.
    rows = max(networks[0].message_rows(pack) for pack in packs)
    no_tokens, failures = torch.zeros((), dtype=torch.int), list[Exception]()

    def relay(network: ModelStage, pack: MicroBatch) -> Tensor:
        message = network(pack)
        return F.pad(message, (0, 0, 0, rows - len(message)))[:, None]

    def forward_step(remaining: Iterator[MicroBatch], network: ModelStage) -> tuple[Tensor, Callable[[Tensor], Any]]:
        try:
            output = call(loss_of if network.stage.is_last else relay, network, next(remaining))
        except Exception as error:
            if torch.is_grad_enabled():
                raise
            # The schedule runs to its end, or the other stages would wait for good.
            failures.append(error.with_traceback(None))
            shape = () if network.stage.is_last else (rows, 1, network.config.hidden_size)
            output = next(network.parameters()).new_zeros(shape)
        return output, lambda loss: (loss, no_tokens, None)

    for network in networks:
        network.config.pipeline_dtype = next(network.parameters()).dtype
    schedules.get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(packs) for _ in networks],
        model=list(networks),
        num_microbatches=len(packs),
        seq_length=rows,
        micro_batch_size=1,
        forward_only=not torch.is_grad_enabled(),
    )
    if failures:
        raise failures[0]
