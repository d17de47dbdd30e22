"""One optimizer step: Megatron's schedule accumulates the gradient, and ZeRO reduces and applies it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from did_megatron.core.batch import MicroBatch
from did_megatron.devices import DTYPES
from did_megatron.optim import build_optimizer, set_learning_rate
from did_megatron.optim.layer_matrices import LayerMatrices
from did_megatron.parallel.buckets import BucketedZero
from did_megatron.parallel.compat import deepspeed as compat
from did_megatron.parallel.compat.megatron import schedules
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.model_stage import ModelStage, Stages
from did_megatron.parallel.sharded_state import ShardedState
from did_megatron.parallel.zero import Zero
from did_megatron.recipes.schema import Recipe
from did_megatron.tensor_shards import TensorShard

LossOf = Callable[[ModelStage, MicroBatch], Tensor]  # runs the last stage on a micro-batch
AroundPass = Callable[[ModelStage, MicroBatch], contextlib.AbstractContextManager[None]]


class Update(NamedTuple):
    """What a step did."""

    grad_norm: float  # before clipping; NaN if the loss or the gradient was not finite
    applied: bool
    notes: np.ndarray  # [ranks, notes]


class Engine:
    """Trains this rank's stages of the model. All ranks must call each method.

    The weights are zero at first. Write them into `state`, and then call its `start` or `continue_from`.
    """

    def __init__(self, networks: Sequence[ModelStage], recipe: Recipe, mesh: Mesh, device: torch.device) -> None:
        deepspeed = compat.import_deepspeed(device)
        deepspeed.init_distributed(deepspeed.get_accelerator().communication_backend_name())
        self.networks = list(networks)
        self._stages = Stages(networks)
        self._recipe = recipe
        self._mesh = mesh
        self._device = device
        dtype = DTYPES[recipe.train.precision]
        like = torch.empty(0, device=device, dtype=dtype)  # has the live weights' device and type
        placements = self._stages.placements
        matrices = LayerMatrices(placements.items(), like, lambda weight: self._zero.slice_of(weight), mesh.stage_ranks)
        self._optimizer = build_optimizer(recipe, {weight: one.role for weight, one in placements.items()}, matrices)
        deepspeeds = compat.DeepSpeedZero3 if recipe.parallel.zero == 3 else compat.DeepSpeedZero
        back_end = BucketedZero if recipe.parallel.overlaps else deepspeeds
        self._zero: Zero = back_end(self._stages, self._optimizer, recipe, mesh, like)
        self.state = ShardedState(self._stages, self._zero, self._optimizer, recipe)

    def step(
        self,
        packs: Sequence[MicroBatch],
        loss_of: LossOf,
        lr: float,
        norm_limit: float = math.inf,
        notes: Callable[[], Sequence[float]] = tuple,
        before_waiting: Callable[[], object] = tuple,
        show_gradients: Callable[[dict[Tensor, Tensor]], None] | None = None,
    ) -> Update:
        """Updates on the sum of all ranks' losses, unless the gradient's norm is over the limit or not finite.

        `notes` is called after the last pass. Its numbers reach all ranks with the norm, so they cost no extra wait.
        `before_waiting` is called when the host has nothing more to launch until it knows the norm.
        `show_gradients` gets the gradient of each partition, perhaps clipped, in one call or several.
        """

        def may_step(norm: float) -> bool:
            if show_gradients:
                show_gradients(self._reduced_gradients())
            if self._recipe.kernels.optimizer == "apex":  # it counts calls, and DeepSpeed may make several in a step
                for group in self._optimizer.param_groups:
                    group["step"] = self.state.updates
            return norm <= norm_limit

        table = self._run_passes(packs, loss_of, notes)
        before_waiting()
        rows = np.array(table.tolist())  # the step's one wait for its device
        set_learning_rate(self._optimizer, lr)
        norm = self._zero.update(rows[:, -1].sum(), self._recipe.optimizer.clip_norm, may_step)
        if applied := norm <= norm_limit:
            self.state.count_update()
        return Update(norm, applied, rows[:, :-1])

    def gradients(self, packs: Sequence[MicroBatch], loss_of: LossOf) -> list[TensorShard]:
        """Returns this rank's shards of a step's gradient, unclipped and on the host. Nothing is updated."""
        found = {}

        def record(_: float) -> bool:
            found.update({partition: own.to("cpu", copy=True) for partition, own in self._reduced_gradients().items()})
            return False

        table = self._run_passes(packs, loss_of, tuple)
        self._zero.update(float(table.sum()), 0, record)
        for partition in set(self._zero.partitions) - set(found):  # DeepSpeed drops a gradient that is not finite
            found[partition] = torch.full(partition.shape, torch.nan)
        return list(self.state.shards_of(found, with_replicas=True))

    @torch.no_grad()
    def forward_only(self, packs: Sequence[MicroBatch], loss_of: LossOf) -> None:
        run_schedule(self.networks, packs, loss_of, self._zero.run_pass)

    @torch.no_grad()
    def read_once_more(self, packs: Sequence[MicroBatch], around: AroundPass) -> None:
        """Runs the network on the packs, with no loss, dropout or compiled layer. Each pass is inside `around`."""

        def run_pass(work: LossOf, network: ModelStage, pack: MicroBatch) -> Tensor:
            with around(network, pack):
                return self._zero.run_pass(work, network, pack)

        self.finish_transfers()
        self._stages.eval()
        run_schedule(self.networks, packs, lambda network, pack: network(pack).hidden.new_zeros(()), run_pass)
        self._stages.train()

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

    def _reduced_gradients(self) -> dict[Tensor, Tensor]:
        """By partition. During an update, DeepSpeed shows the optimizer only some partitions at a time."""
        return {partition: partition.grad for group in self._optimizer.param_groups for partition in group["params"]}

    def _run_passes(self, packs: Sequence[MicroBatch], loss_of: LossOf, notes: Callable[[], Sequence[float]]) -> Tensor:
        """Computes the gradient. Returns a row for each rank: its notes, and then its share of the squared norm."""

        def scaled_loss(network: ModelStage, pack: MicroBatch) -> Tensor:
            loss = loss_of(network, pack)
            # The 0 turns a loss that is not finite into such a gradient, which all ranks see.
            return loss * (self._zero.loss_scale + 0 * loss.detach())

        self._zero.begin_step(len(packs))
        run_schedule(self.networks, packs, scaled_loss, self._zero.run_pass)
        own_notes = notes()
        self._zero.end_passes()
        for network in self.networks:
            if network.tied_weight is not None:  # both copies must take the same step
                dist.all_reduce(self._zero.table_gradient(network.tied_weight), group=self._mesh.pipeline_ends)
        row: list[Tensor | float] = [*own_notes, self._zero.squared_norm()]
        table = torch.zeros(dist.get_world_size(), len(row), dtype=torch.float64, device=self._device)
        for column, value in enumerate(row):
            table[dist.get_rank(), column].fill_(value)  # a copy from the host would wait for the device
        if len(table) > 1:
            dist.all_reduce(table)  # this goes in a tree, where an all-gather would pass through every rank in turn
        return table


def run_schedule(
    networks: Sequence[ModelStage], packs: Sequence[MicroBatch], loss_of: LossOf, run_pass: Callable[..., Tensor]
) -> None:
    """Runs the packs through Megatron's schedule: gradient accumulation, 1F1B or interleaved."""
    # Every stage plans the same packs, so all know the largest message. Padding the others to its size spares
    # Megatron's exchange of shapes, which stalls the GPU before each one. No stage computes on the padding.
    rows = max(networks[0].message_rows(pack) for pack in packs)
    no_tokens = torch.zeros((), dtype=torch.int)
    failures = list[Exception]()

    def padded_message(network: ModelStage, pack: MicroBatch) -> Tensor:
        message = network(pack)
        return F.pad(message, (0, 0, 0, rows - len(message)))[:, None]

    def forward_step(remaining: Iterator[MicroBatch], network: ModelStage) -> tuple[Tensor, Callable[[Tensor], Any]]:
        try:
            output = run_pass(loss_of if network.stage.is_last else padded_message, network, next(remaining))
        except Exception as error:
            if torch.is_grad_enabled():
                raise
            # A failed validation still runs the schedule to its end, or the other stages would wait forever.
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
