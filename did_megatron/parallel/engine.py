"""One optimizer step: Megatron's schedule accumulates the gradient, and DeepSpeed's ZeRO reduces and applies it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from did_megatron.core.batch import MicroBatch
from did_megatron.optim import build_optimizer, optimizer_for
from did_megatron.optim.layer_matrices import LayerMatrices
from did_megatron.parallel.buckets import Buckets
from did_megatron.parallel.compat.deepspeed import (
    FlatPartitions,
    WeightPartitions,
    counts_in_norm,
    gradient_norm,
    leave_out_of_norm,
    whole_gradient,
    without_clipping,
)
from did_megatron.parallel.compat.megatron import split_dimension
from did_megatron.parallel.layout import Layout
from did_megatron.parallel.model_stage import ModelStage
from did_megatron.parallel.pipeline import LossOf, run_schedule
from did_megatron.parallel.reduction import wire_type
from did_megatron.parallel.sharded_state import ShardedState
from did_megatron.parallel.zero import zero_engine
from did_megatron.recipes.schema import Recipe
from did_megatron.tensor_shards import TensorShard

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Update(NamedTuple):
    """What a step did."""

    grad_norm: float  # before clipping; NaN if the loss or the gradient was not finite
    applied: bool
    notes: np.ndarray  # [ranks, notes]


class _Stages(nn.ModuleList):
    """A rank's stages as one module, since ZeRO 2 and 3 work only on passes that start in its `forward`."""

    def forward(self, work: LossOf, network: ModelStage, pack: MicroBatch) -> Tensor:
        return work(network, pack)


class Engine:
    """Trains this rank's stages of the model. All ranks must call each method.

    The weights are zero until they are written into `state`, and it is started or continued.
    """

    def __init__(self, networks: Sequence[ModelStage], recipe: Recipe, layout: Layout, device: torch.device) -> None:
        self.networks, self._module = list(networks), _Stages(networks)
        self._zero, self._device = recipe.parallel.zero, device
        self._loss_scale = 1 if recipe.parallel.overlaps else layout.dp_size  # DeepSpeed's own reduction is an average
        self._is_apex, self._norm_limit = recipe.kernels.optimizer == "apex", math.inf
        self._layout, self._tied = layout, [one.tied_weight for one in networks if one.tied_weight is not None]
        if self._tied and networks[-1].stage.is_last:
            leave_out_of_norm(self._tied[0])
        like = torch.empty(0, device=device, dtype=_TYPES[recipe.train.precision])
        placements = [pair for network in networks for pair in network.placements]
        matrices = LayerMatrices(placements, like, lambda weight: partitions.slice_of(weight), layout.stage_ranks)
        roles = {weight: placement.role for weight, placement in placements}
        optimizer = self._optimizer = build_optimizer(recipe, roles, matrices)
        self._buckets = self._make_buckets(recipe, like) if recipe.parallel.overlaps else None
        self._engine = zero_engine(self._module, optimizer, recipe, like, self._buckets)
        partitions = self._buckets or (WeightPartitions if self._zero == 3 else FlatPartitions)(self._engine.optimizer)
        self.state = ShardedState(self.networks, partitions, optimizer, optimizer_for(recipe), recipe.train.ema_decay)
        # DeepSpeed learns the norm and steps the optimizer in one go, so a step can be skipped only from in between.
        self._optimizer_step, optimizer.step = optimizer.step, self._step_if_allowed  # type: ignore[method-assign, assignment]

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

        `notes` is called after the last pass. Its numbers reach all ranks with the norm, and cost no wait of their own.
        `before_waiting` is called when the host has nothing more to launch until it knows the norm.
        """

        def scaled_loss(network: ModelStage, pack: MicroBatch) -> Tensor:
            loss = loss_of(network, pack)
            # The 0 turns a bad loss into a bad gradient, which all ranks see.
            return loss * (self._loss_scale + 0 * loss.detach())

        if self._buckets:
            self._buckets.expect(len(packs))
        self._run(packs, scaled_loss)
        table = self._share(notes(), self._finish_gradients())
        before_waiting()
        shared = np.array(table.tolist())  # the step's one wait for its device
        if self._buckets:
            self._engine.optimizer.take_norm(math.sqrt(shared[:, -1].sum()))
        self._norm_limit = norm_limit
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._engine.step()
        norm = gradient_norm(self._engine.optimizer) if self._engine.was_step_applied() else math.nan
        if applied := norm <= norm_limit:
            self.state.count_update()
        return Update(norm, applied, shared[:, :-1])

    def gradients(self, packs: Sequence[MicroBatch], loss_of: LossOf) -> list[TensorShard]:
        """Returns this rank's shards of a step's gradient, unclipped and on the host. Nothing is updated."""
        found: dict[Tensor, Tensor] = {}

        def record() -> None:
            for partition in (one for group in self._optimizer.param_groups for one in group["params"]):
                found[partition] = partition.grad.to("cpu", copy=True)

        self._optimizer.step = record  # type: ignore[method-assign, assignment]
        try:
            with without_clipping(self._engine.optimizer):
                self.step(packs, loss_of, 0, norm_limit=-math.inf)
        finally:
            self._optimizer.step = self._step_if_allowed  # type: ignore[method-assign, assignment]
        for partition in set(self.state.master_weights) - set(found):  # DeepSpeed hands on nothing that is not finite
            found[partition] = torch.full(partition.shape, torch.nan)
        return list(self.state.shards_of(found.__getitem__, with_replicas=True))

    @torch.no_grad()
    def forward_only(self, packs: Sequence[MicroBatch], loss_of: LossOf) -> None:
        self._run(packs, loss_of)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Sets the model up as inference will see it: with the EMA weights if there are any, and no dropout."""
        self.finish_transfers()
        self.state.swap_ema()
        self._module.eval()
        yield
        self._module.train()
        self.state.swap_ema()

    def finish_transfers(self) -> None:
        """Waits for the last step's weights, which a forward pass would otherwise do layer by layer."""
        if self._buckets:
            self._buckets.finish_gather()

    def close(self) -> None:
        """Removes DeepSpeed's hooks. They tie the model into cycles that Python's collector cannot see."""
        self._engine.destroy()

    def _make_buckets(self, recipe: Recipe, like: Tensor) -> Buckets:
        ranks = self._layout.data
        assert ranks is not None

        def is_final(weight: Tensor) -> bool:
            """Tensor-parallel ranks must first agree on the gradient of a weight that each holds whole."""
            return self._layout.tp.size == 1 or split_dimension(weight) is not None

        return Buckets(self.networks, self._optimizer.param_groups, ranks, like, wire_type(recipe), is_final)

    def _finish_gradients(self) -> Tensor | float:
        """Returns this rank's share of their squared norm, unless DeepSpeed is to work that out."""
        buckets, counts_copies = self._buckets, self._layout.tp.rank == 0
        if buckets:
            buckets.finish_reduction()
        for weight in self._tied:  # both copies take the same step
            gradient = buckets.own_gradient(weight) if buckets else whole_gradient(self._engine.optimizer, weight)
            dist.all_reduce(gradient, group=self._layout.pipeline_ends)
        if not buckets:
            return 0
        return buckets.squared_norm(
            lambda one: counts_in_norm(one) and (counts_copies or split_dimension(one) is not None)
        )

    def _share(self, notes: Sequence[float], squares: Tensor | float) -> Tensor:
        """A row from each rank."""
        table = torch.zeros(dist.get_world_size(), len(notes) + 1, dtype=torch.float64, device=self._device)
        for column, value in enumerate([*notes, squares]):
            table[dist.get_rank(), column].fill_(value)  # a copy from the host would wait too
        if len(table) > 1:
            dist.all_reduce(table)  # in a tree, where an all-gather would pass through every rank in turn
        return table

    def _step_if_allowed(self) -> None:
        if gradient_norm(self._engine.optimizer) <= self._norm_limit:
            for group in self._optimizer.param_groups if self._is_apex else []:
                group["step"] = self.state.updates  # Apex counts calls, and DeepSpeed may make several
            self._optimizer_step()

    def _run(self, packs: Sequence[MicroBatch], loss_of: LossOf) -> None:
        run_schedule(self.networks, packs, loss_of, self._engine if self._zero > 1 else self._module)
