"""Times the N-ratio on a text, with one thread: `python benchmarks/n_ratio.py PREPARED_DIR [--device cuda]`."""

import argparse
import statistics
import time

import numpy as np
import torch

from data_pipeline.examples import Cutting
from data_pipeline.stream import Stream
from did_megatron import n_ratio
from did_megatron.objectives.did import DeletionInsertion
from did_megatron.recipes.schema import ObjectiveSettings
from did_megatron.training.planning import corrupt_for_training

BATCHES = 30


def time_batches(data: str, count: int, length: int, device: str) -> list[float]:
    """Seconds for each of several batches, corrupted as in training. Checks and allocation are included."""
    stream = Stream(data, Cutting("fixed", length), seed=0)
    objective = DeletionInsertion(ObjectiveSettings(), True)
    seconds = []
    for number in range(BATCHES + 1):
        clean, rng = stream.take(number * count, count), np.random.default_rng(number)
        batch = corrupt_for_training(objective, ObjectiveSettings(), clean, rng)
        arrays = (batch.clean.tokens, batch.clean.offsets, batch.noisy.tokens, batch.noisy.offsets)
        inputs = [torch.from_numpy(array).to(device) for array in arrays]
        start = time.perf_counter()
        total = n_ratio(*inputs)[2].sum().item()
        seconds.append(time.perf_counter() - start)
        np.testing.assert_allclose(total, len(batch.clean.tokens) - len(batch.noisy.tokens), rtol=1e-5)
    return seconds[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    print("batch         median ms   slowest ms   mean ns a token")
    for count, length in ((64, 128), (64, 1024), (4, 16_384), (64, 16_384)):
        seconds = time_batches(arguments.data, count, length, arguments.device)
        median, slowest, per_token = statistics.median(seconds), max(seconds), statistics.mean(seconds) / count / length
        print(f"{count:2} x {length:<8,} {median * 1e3:9.2f} {slowest * 1e3:12.2f} {per_token * 1e9:17.1f}")


if __name__ == "__main__":
    main()
