"""Sampling's memory and vocabulary rows as the vocabulary and the length grow: `python benchmarks/sampling.py`."""

import itertools

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from data_pipeline.sequences import Sequences
from did_megatron.generation.sampler import SamplerSettings, sample
from did_megatron.model.architecture import Architecture
from did_megatron.model.network import Network
from did_megatron.objectives import objective_for
from did_megatron.objectives.pinning import Marked
from did_megatron.ops.kernels import Kernels
from did_megatron.recipes.loading import load_recipe

VOCABULARIES, LENGTHS, SAMPLES, STEPS = (16_384, 65_536, 262_144), (256, 2048), 4, 16


class RowCounter(TorchFunctionMode):
    """Counts the rows that meet the output matrix, wherever that happens."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight, self.rows = weight, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.linear and args[1] is self.weight:
            self.rows += len(args[0])
        return function(*args, **(kwargs or {}))


def measure(vocabulary: int, length: int) -> None:
    """An untrained fixed-length `tiny`, on the CPU."""
    recipe = load_recipe("tiny", ["data.train=none", "data.mode=fixed", f"data.seq_len={length}"])
    network = Network(Architecture.of(recipe, vocabulary), Kernels()).eval()
    network.initialize(0)
    given, generator = Marked.after_prompts(Sequences.of([[0]] * SAMPLES)), torch.Generator().manual_seed(0)
    with RowCounter(network.token_head.weight) as counter, torch.profiler.profile(profile_memory=True) as profile:
        settings = SamplerSettings(STEPS, "adaptive")
        drafts = sample(
            network, objective_for(recipe, vocabulary, 0), given, given.lengths * length, settings, generator
        )
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    print(
        f"| {vocabulary:,} | {length:,} | {peak / 2**20:,.0f} | {SAMPLES * length * vocabulary * 8 / 2**20:,.0f} "
        f"| {counter.rows / (len(drafts.tokens) - SAMPLES):.3f} |",
        flush=True,
    )


if __name__ == "__main__":
    print("| vocabulary | length | peak MiB of tensors, beside the model | MiB of one float64 table | rows a token |")
    for case in itertools.product(VOCABULARIES, LENGTHS):
        measure(*case)
