"""A few steps of a small model on a layout, set against the same steps in one process with plain AdamW."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from did_megatron.data_pipeline.sequences import Batch, Body
from did_megatron.model.architecture import Architecture
from did_megatron.model.network import Network
from did_megatron.objectives import objective_for
from did_megatron.objectives.interface import Corrupted, MicroBatch, Objective
from did_megatron.ops.kernels import Kernels
from did_megatron.parallel.engine import Engine
from did_megatron.parallel.layout import Layout
from did_megatron.parallel.pieces import Piece
from did_megatron.parallel.world import World
from did_megatron.recipes.schema import ObjectiveSettings, Recipe
from did_megatron.training.planning import Planner, corrupt_for_training

TOLERANCES = {"fp32": 1e-4, "bf16": 0.1}  # of a tensor's error, relative to its norm
_VOCAB_SIZE, _STEPS = 300, 2


class Reference(NamedTuple):
    start: dict[str, Piece]
    curve: list[float]  # each step's loss and gradient norm
    moments: dict[str, Piece]  # Adam's first, which shows a wrong gradient in any tensor


def random_batch(objective: Objective, lengths: np.ndarray, vocab_size: int, rng: np.random.Generator) -> Corrupted:
    """With pinned spans, and so few different tokens that a sequence aligns in many ways."""
    alphabet = rng.integers(0, vocab_size, 10)
    batch = Batch.after(0, [Body(rng.choice(alphabet, length - 1), 0) for length in lengths])
    return corrupt_for_training(objective, ObjectiveSettings(min_t=0.05, pinned_fraction=0.5), batch, rng)


def _batches(recipe: Recipe) -> Iterator[Corrupted]:
    rng = np.random.default_rng(0)
    for _ in range(_STEPS):
        lengths = rng.integers(2, recipe.data.seq_len + 1, recipe.train.batch_size or 0)
        yield random_batch(objective_for(recipe, _VOCAB_SIZE, 0), lengths, _VOCAB_SIZE, rng)


def train_alone(recipe: Recipe) -> Reference:
    """On the CPU, in fp32, with the plainest kernels and no engine."""
    network, objective = Network(Architecture.of(recipe, _VOCAB_SIZE), Kernels()), objective_for(recipe, _VOCAB_SIZE, 0)
    network.initialize(0)
    generator = torch.Generator().manual_seed(0)
    for piece in network.pieces():  # or adaLN's zeros would keep the gradient out of the layers
        piece.values.add_(0.03 * torch.randn(piece.values.shape, generator=generator))
    start = {piece.name: piece._replace(values=piece.values.clone()) for piece in network.pieces()}
    settings, curve = recipe.optimizer, []
    adam = torch.optim.AdamW(network.parameters(), settings.lr, (settings.beta1, settings.beta2), settings.eps, 0)
    for corrupted in _batches(recipe):
        batch = objective.micro_batch(network, corrupted, 1, torch.device("cpu"))
        loss = objective.loss(network, batch).total / int(corrupted.clean.free_counts.sum())
        adam.zero_grad()
        loss.backward()
        curve += [loss.item(), torch.nn.utils.clip_grad_norm_(network.parameters(), settings.clip_norm).item()]
        adam.step()
    moments = (place.pieces(adam.state[parameter]["exp_avg"].view(-1)) for parameter, place in network.places)
    return Reference(start, curve, {piece.name: piece for pieces in moments for piece in pieces})


def largest_error(reference: Reference, recipe: Recipe, kernels: Kernels, layout: Layout, world: World) -> float:
    """Relative, over the losses, the norms and each tensor's moment. All ranks must call it."""
    architecture, objective = Architecture.of(recipe, _VOCAB_SIZE), objective_for(recipe, _VOCAB_SIZE, 0)
    networks = [Network(architecture, kernels, part=part) for part in layout.parts]
    for network in networks:
        for piece in network.pieces():
            piece.take_overlap(reference.start[piece.name])
    engine, planner = (
        Engine(networks, recipe, layout, world.device),
        Planner(recipe, objective, networks[0], layout, world.device),
    )

    def step(corrupted: Corrupted) -> list[float]:
        total = torch.zeros(1, device=world.device)

        def loss_of(network: Network, batch: MicroBatch) -> Tensor:
            loss = objective.loss(network, batch).total / int(corrupted.clean.free_counts.sum())
            total.add_(loss.detach() * layout.reports)
            return loss

        batches = [planner.micro_batch(corrupted, members) for members in planner.deal(corrupted)[layout.dp_rank]]
        update = engine.step(batches, loss_of, recipe.optimizer.lr)
        return [float(world.gather(total).sum()), update.grad_norm]

    curve = [value for corrupted in _batches(recipe) for value in step(corrupted)]
    errors = [abs(value / expected - 1) for value, expected in zip(curve, reference.curve, strict=True)]
    for piece in engine.pieces("exp_avg", with_copies=True):
        expected, whole = piece._replace(values=torch.empty(piece.values.shape)), reference.moments[piece.name]
        expected.take_overlap(whole)
        errors.append(float((piece.values.cpu() - expected.values).norm() / whole.values.norm()))
    return float(world.gather(torch.tensor(errors).max()[None]).max())  # torch's max keeps a NaN
