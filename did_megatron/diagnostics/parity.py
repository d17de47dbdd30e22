"""A few steps of a small model on a layout, set against the same steps in one process with no engine."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from did_megatron.core.batch import MicroBatch, NoisyBatch
from did_megatron.core.model import Transformer
from did_megatron.data_pipeline.sequences import Batch, Body
from did_megatron.initialization import initialize_weights
from did_megatron.objectives import objective_for
from did_megatron.ops.kernels import Kernels
from did_megatron.optim import WEIGHTS, build_optimizer, optimizer_for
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
_VOCAB_SIZE, _STEPS = 300, 2


class Reference(NamedTuple):
    """The start and the results of the steps in one process."""

    start: dict[str, TensorShard]
    curve: list[float]  # each step's loss and gradient norm
    moments: dict[str, TensorShard]  # Adam's first, which shows a wrong gradient in any tensor


def random_batch(
    recipe: Recipe, lengths: np.ndarray, vocab_size: int, separator: int, rng: np.random.Generator
) -> NoisyBatch:
    """A noisy batch with pinned spans, and so few different tokens that a sequence aligns in many ways."""
    recipe = recipe.changed({"objective.min_t": 0.05, "objective.pinned_fraction": 0.5})
    alphabet = rng.integers(0, vocab_size, 10)
    batch = Batch.after(0, [Body(rng.choice(alphabet, length - 1), 0) for length in lengths])
    return corrupt_for_training(objective_for(recipe, vocab_size, separator), batch, rng)


def _batches(recipe: Recipe) -> Iterator[NoisyBatch]:
    rng = np.random.default_rng(0)
    for _ in range(_STEPS):
        lengths = rng.integers(2, recipe.data.seq_len + 1, recipe.train.batch_size or 0)
        yield random_batch(recipe, lengths, _VOCAB_SIZE, 0, rng)


def train_alone(recipe: Recipe) -> Reference:
    """Takes the steps on the CPU, in fp32, with the plainest kernels and no engine."""
    objective = objective_for(recipe, _VOCAB_SIZE, 0)
    network = Transformer(objective.architecture, Kernels())
    initialize_weights(network, 0)
    generator = torch.Generator().manual_seed(0)
    for shard in shards_of(network):  # or adaLN's zeros would keep the gradient out of the layers
        shard.values.add_(0.03 * torch.randn(shard.values.shape, generator=generator))
    start = {shard.name: shard._replace(values=shard.values.clone()) for shard in shards_of(network)}
    settings, curve = optimizer_for(recipe).settings, []
    betas = settings.beta1, settings.beta2
    adam: torch.optim.Optimizer = torch.optim.AdamW(network.parameters(), settings.lr, betas, settings.eps, 0)
    if recipe.optimizer.name != "adamw":
        roles = {weight: placement.role for weight, placement in placements_of(network)}
        adam = build_optimizer(recipe, roles, LayerMatrices(placements_of(network), torch.empty(0)))
    for corrupted in _batches(recipe):
        batch = objective.micro_batch(network, corrupted, 1, torch.device("cpu"))
        loss = objective.forward(network, batch).total / int(corrupted.clean.free_counts.sum())
        adam.zero_grad()
        loss.backward()
        curve += [loss.item(), torch.nn.utils.clip_grad_norm_(network.parameters(), settings.clip_norm).item()]
        adam.step()
    moments = (
        placement.shards(adam.state[parameter]["exp_avg"].view(-1)) for parameter, placement in placements_of(network)
    )
    return Reference(start, curve, {shard.name: shard for shards in moments for shard in shards})


def largest_error(reference: Reference, recipe: Recipe, kernels: Kernels, mesh: Mesh, world: World) -> float:
    """The largest relative error in a loss, a norm or a tensor's first moment. All ranks must call it."""
    objective = objective_for(recipe, _VOCAB_SIZE, 0)
    networks = [ModelStage(objective.architecture, kernels, stage, allocated=False) for stage in mesh.stages]
    engine = Engine(networks, recipe, mesh, world.device)
    for shard in engine.state.shards(WEIGHTS, with_replicas=True):
        shard.copy_overlap(reference.start[shard.name])
    engine.state.start()
    planner = BatchPlanner(recipe, objective, networks[0], mesh, world.device)

    def step(corrupted: NoisyBatch) -> list[float]:
        total = torch.zeros(1, device=world.device)

        def loss_of(network: Transformer, batch: MicroBatch) -> Tensor:
            loss = objective.forward(network, batch).total / int(corrupted.clean.free_counts.sum())
            total.add_(loss.detach() * mesh.reports)
            return loss

        batches = [planner.micro_batch(corrupted, members) for members in planner.balance(corrupted)[mesh.dp_rank]]
        update = engine.step(batches, loss_of, recipe.optimizer.lr)
        return [float(world.gather(total).sum()), update.grad_norm]

    curve = [value for corrupted in _batches(recipe) for value in step(corrupted)]
    engine.finish_transfers()
    errors = [abs(value / expected - 1) for value, expected in zip(curve, reference.curve, strict=True)]
    for shard in engine.state.shards("exp_avg", with_replicas=True):
        expected, whole = shard._replace(values=torch.empty(shard.values.shape)), reference.moments[shard.name]
        expected.copy_overlap(whole)
        errors.append(float((shard.values.cpu() - expected.values).norm() / whole.values.norm()))
    return float(world.gather(torch.tensor(errors).max()[None]).max())  # torch's max keeps a NaN
