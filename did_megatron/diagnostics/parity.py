"""Compares training on the engine, in any layout, with the same steps in a plain loop."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from did_megatron.core.batch import MicroBatch, NoisyBatch
from did_megatron.core.model import Transformer
from did_megatron.core.plain_kernels import PlainKernels
from did_megatron.data_pipeline.sequences import Batch, Body
from did_megatron.initialization import initialize_weights
from did_megatron.objectives import in_blocks, objective_for
from did_megatron.objectives.base import Objective
from did_megatron.ops.kernels import Kernels
from did_megatron.optim import WEIGHTS, build_optimizer, set_learning_rate
from did_megatron.optim.layer_matrices import LayerMatrices
from did_megatron.parallel.engine import Engine
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.model_stage import ModelStage
from did_megatron.parallel.world import World
from did_megatron.recipes.schema import Recipe
from did_megatron.tensor_shards import TensorShard, placements_of, shards_of
from did_megatron.training.batch_planner import BatchPlanner
from did_megatron.training.corruption import corrupt_for_training

TOLERANCES = {"fp32": 1e-4, "bf16": 0.1, "fp8": 0.3}  # of a tensor's error, relative to its norm
VOCAB_SIZE = 300
_NEGLIGIBLE = 1e-4  # a share of all tensors' norm. The error of a smaller tensor is measured against this share.


def random_batch(recipe: Recipe, lengths: np.ndarray, vocab_size: int, separator: int, seed: int) -> NoisyBatch:
    """A noisy batch with pinned spans, and so few different tokens that a sequence aligns in many ways."""
    recipe = recipe.changed(
        {"objective.pinned_fraction": 0.5} | ({} if in_blocks(recipe) else {"objective.min_t": 0.05})
    )
    rng = np.random.default_rng(seed)
    alphabet = rng.integers(0, vocab_size, 10)
    batch = Batch.after(0, [Body(rng.choice(alphabet, length - 1), 0) for length in lengths])
    return corrupt_for_training(objective_for(recipe, vocab_size, separator), batch, rng)


def relative_errors(world: World, shards: Iterable[tuple[str, Tensor, Tensor]]) -> dict[str, float]:
    """Each whole tensor's error, from each rank's (name, actual, expected) shards. All ranks must call this."""
    own = [(name, _square(actual - expected.to(actual)), _square(expected)) for name, actual, expected in shards]
    sums = defaultdict[str, np.ndarray](lambda: np.zeros(2))
    for name, *squares in (row for rows in world.share(own) for row in rows):
        sums[name] += squares
    floor = max(_NEGLIGIBLE**2 * sum(size for _, size in sums.values()), 1e-30)
    errors = {name: math.sqrt(difference / max(size, floor)) for name, (difference, size) in sums.items()}
    return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}


def _square(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dim=1).double().square().sum())


def _part(whole: Tensor, shard: TensorShard) -> Tensor:
    rows, columns = shard.values.shape
    return whole.view(len(whole), -1)[shard.row : shard.row + rows, shard.column : shard.column + columns]


class PlainTrainer:
    """Trains a new model in one process, with no engine."""

    def __init__(self, recipe: Recipe, objective: Objective, kernels: PlainKernels, device: torch.device) -> None:
        self._recipe = recipe
        self._objective = objective
        self.network = Transformer(objective.architecture, kernels, recipe.train.activation_checkpointing)
        initialize_weights(self.network, recipe.run.seed)
        # The master weights share the model's memory, unless the model is later cast to bf16.
        self.masters = {weight.detach(): placement for weight, placement in placements_of(self.network.to(device))}
        roles = {master: placement.role for master, placement in self.masters.items()}
        self._optimizer = build_optimizer(recipe, roles, LayerMatrices(self.masters.items(), torch.empty(0)))
        self.curve: list[float] = []  # each step's loss and gradient norm

    def backward(self, batches: Sequence[MicroBatch], tokens: int, autocast: bool = False) -> Tensor:
        """Computes the gradient of the loss for each token, and returns that loss."""
        self.network.zero_grad()
        total = torch.zeros((), device=self.network.device)
        for batch in batches:
            with torch.autocast(total.device.type, torch.bfloat16, enabled=autocast):
                loss = self._objective.forward(self.network, batch).total / max(1, tokens)
            loss.backward()
            total += loss.detach()
        return total

    def update(self, lr: float) -> None:
        set_learning_rate(self._optimizer, lr)
        for master, weight in zip(self.masters, self.network.parameters(), strict=True):
            master.grad = None if weight.grad is None else weight.grad.float()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def step(self, batches: Sequence[MicroBatch], tokens: int, lr: float) -> None:
        loss = self.backward(batches, tokens, autocast=self._recipe.train.precision == "bf16")
        norm = torch.nn.utils.clip_grad_norm_(self.network.parameters(), self._recipe.optimizer.clip_norm or math.inf)
        self.update(lr)
        self.curve += [loss.item(), norm.item()]

    def error_of(self, engine: Engine, curve: Sequence[float], world: World, by_tensor: bool = True) -> float:
        """The largest relative error in an engine's curve or first moments, which show any wrong gradient."""
        moments = {one.name: self._optimizer.state[master]["exp_avg"] for master, one in self.masters.items()}
        shards = (
            (shard.name if by_tensor else "all", shard.values, _part(moments[shard.name], shard))
            for shard in engine.state.shards("exp_avg", with_replicas=True)
        )
        in_curve = np.abs(np.subtract(curve, self.curve)) / np.maximum(self.curve, 1e-9)
        return float(np.max([*in_curve, *relative_errors(world, shards).values()]))  # NumPy's max keeps a NaN


def small_engine(recipe: Recipe, kernels: Kernels, mesh: Mesh, world: World) -> Engine:
    """An engine in the recipe's layout, for a model with VOCAB_SIZE ids. All ranks must call this."""
    architecture = objective_for(recipe, VOCAB_SIZE, 0).architecture
    networks = [ModelStage(architecture, kernels, stage, allocated=False) for stage in mesh.stages]
    return Engine(networks, recipe, mesh, world.device)


class Reference:
    """Two steps of a small model in plain torch, in fp32 on the CPU."""

    def __init__(self, recipe: Recipe) -> None:
        recipe = recipe.changed({"kernels.fp8": False, "kernels.optimizer": "torch", "train.precision": "fp32"})
        self._objective = objective_for(recipe, VOCAB_SIZE, 0)
        self._trainer = PlainTrainer(recipe, self._objective, PlainKernels(), torch.device("cpu"))
        network = self._trainer.network
        generator = torch.Generator().manual_seed(0)
        for shard in shards_of(network):  # adaLN starts at zero, which would keep the gradient out of the layers
            shard.values.add_(0.03 * torch.randn(shard.values.shape, generator=generator))
        self._start = {placement.name: master.clone() for master, placement in self._trainer.masters.items()}
        lengths = np.random.default_rng(0).integers(2, recipe.data.seq_len + 1, (2, recipe.train.batch_size or 0))
        self._batches = [random_batch(recipe, lengths[step], VOCAB_SIZE, 0, seed=step) for step in range(2)]
        for noisy in self._batches:
            pack = self._objective.micro_batch(network, noisy, 1, network.device)
            self._trainer.step([pack], int(noisy.clean.free_counts.sum()), recipe.optimizer.lr)

    def error_of(self, recipe: Recipe, kernels: Kernels, world: World) -> float:
        """The error of the same steps on the engine, in this recipe's layout. All ranks must call this."""
        mesh = Mesh.start(recipe.parallel, world)
        engine = small_engine(recipe, kernels, mesh, world)
        for shard in engine.state.shards(WEIGHTS, with_replicas=True):
            shard.values.copy_(_part(self._start[shard.name], shard))
        engine.state.start()
        planner = BatchPlanner(recipe, self._objective, engine.networks[0], mesh, world.device)

        def step(noisy: NoisyBatch) -> list[float]:
            total = torch.zeros(1, device=world.device)

            def loss_of(network: Transformer, pack: MicroBatch) -> Tensor:
                loss = self._objective.forward(network, pack).total / int(noisy.clean.free_counts.sum())
                total.add_(loss.detach() * mesh.reports)
                return loss

            packs = [planner.micro_batch(noisy, members) for members in planner.balance(noisy)[mesh.dp_rank]]
            update = engine.step(packs, loss_of, recipe.optimizer.lr)
            return [float(world.gather(total).sum()), update.grad_norm]

        curve = [value for noisy in self._batches for value in step(noisy)]
        engine.finish_transfers()
        return self._trainer.error_of(engine, curve, world)
