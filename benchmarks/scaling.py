"""A model, not a measurement, of a data-parallel step on many GPUs: `python benchmarks/scaling.py RECIPE [key=value]`.

docs/performance.md states the model. The batches are drawn and balanced by the trainer's own code.
"""

import argparse

import numpy as np

from did_megatron.data_pipeline.sequences import Batch
from did_megatron.estimates.compute import TokenCost
from did_megatron.objectives import objective_for
from did_megatron.objectives.base import Objective
from did_megatron.recipes.loading import load_recipe
from did_megatron.recipes.schema import Recipe
from did_megatron.training.batch_planner import corrupt_for_training
from did_megatron.training.load_balancing import balance

STEPS, GPUS_A_NODE = 20, 8


def pack_flops(recipe: Recipe, objective: Objective, gpus: int, seed: int) -> np.ndarray:
    """By rank and micro-batch, for one step of full-length sequences."""
    length = recipe.data.seq_len
    count = recipe.train.batch_size or max(1, (recipe.train.batch_tokens or 0) // length)
    clean = Batch(np.ones(count * length, np.int64), np.arange(count + 1) * length, np.zeros(count, np.int64))
    architecture = objective.architecture
    kept = corrupt_for_training(objective, clean, np.random.default_rng(seed)).noisy.lengths
    costs, work = architecture.layer_flops(kept), TokenCost.of(objective, clean.lengths)
    assignments = balance(kept, costs, gpus, recipe.train.micro_batch_tokens)
    flops = costs + architecture.head_flops(work.head_rows / work.kept) * kept
    return np.array([[flops[members].sum() for members in micro_batches] for micro_batches in assignments])


def milliseconds(recipe: Recipe, gpus: int, assumed: argparse.Namespace, seed: int) -> list[float]:
    """The mean rank's compute, its wait for the busiest, the reduction that is not hidden, and sharing the weights."""
    objective = objective_for(recipe, recipe.data.assumed_vocab_size, 0)
    architecture = objective.architecture
    packs = pack_flops(recipe, objective, gpus, seed) / (assumed.tflops * 1e12)
    compute = packs.sum(1)
    bandwidth = 1e9 * (assumed.within_node if gpus <= GPUS_A_NODE else assumed.between_nodes)
    ring = (gpus - 1) / gpus * architecture.parameters / bandwidth  # one trip, with a byte for each weight
    reduction = 2 * ring * (2 if recipe.parallel.reduce_precision == "bf16" else 4)
    embedding_share = architecture.input_vocab_size * recipe.model.width / architecture.parameters  # it is ready last
    hidden = min(2 / 3 * packs[compute.argmax(), -1], (1 - embedding_share) * reduction)
    return [1000 * part for part in (compute.mean(), compute.max() - compute.mean(), reduction - hidden, 2 * ring)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--gpus", type=int, nargs="+", default=[8, 64, 512], help="a row for each")
    parser.add_argument("--tflops", type=float, default=400, help="useful work of one GPU alone")
    parser.add_argument("--within-node", type=float, default=300, help="bus bandwidth in GB/s")
    parser.add_argument("--between-nodes", type=float, default=100, help="bus bandwidth in GB/s")
    assumed = parser.parse_args()
    recipe = load_recipe(assumed.recipe, ["data.train=none", *assumed.overrides])
    if not recipe.parallel.overlaps or recipe.parallel.tp * recipe.parallel.pp > 1:
        parser.error("the model covers data parallelism under ZeRO-1, with no offload")
    print("| GPUs | compute ms | waiting | reducing | sharing weights | step ms | efficiency |")
    for gpus in assumed.gpus:
        parts = np.mean([milliseconds(recipe, gpus, assumed, seed) for seed in range(STEPS)], 0)
        print(f"| {gpus} |", *(f"{part:,.0f} |" for part in (*parts, parts.sum())), f"{parts[0] / parts.sum():.0%} |")
