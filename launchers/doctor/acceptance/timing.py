"""The part that times and profiles one row of the GPU table."""

import torch

from did_megatron.bench import OURS
from did_megatron.bench.benchmark import BenchRequest, run_benchmark
from did_megatron.devices import memory_of
from did_megatron.launchers.doctor.acceptance.findings import Assignment
from did_megatron.launchers.doctor.acceptance.kernels import fp8_obstacle
from did_megatron.launchers.doctor.acceptance.slow_paths import MOST_RESERVED

_ON_A_CPU = (
    "model.layers=2 model.width=64 model.heads=2 model.mlp_width=128 data.seq_len=128 data.assumed_vocab_size=1000 "
    "train.batch_size=8"
)
_ROUNDS = 3


def time_row(assignment: Assignment) -> None:
    gib, variants, trace, what, recipe, *keys = assignment.arguments
    device = torch.device("cuda", 0) if assignment.on_gpu else torch.device("cpu")
    if assignment.on_gpu and memory_of(device) < int(gib) * 2**30:
        assignment.skip(f"it needs a GPU with {gib} GiB")
        return
    if "kernels.fp8=true" in keys and (obstacle := fp8_obstacle(device)):
        assignment.skip(obstacle)
        return
    overrides = [*assignment.overrides, *keys, *([] if assignment.on_gpu else _ON_A_CPU.split())]
    path = assignment.out / f"trace-{trace}.json.gz" if trace else None
    steps = 64 if assignment.on_gpu else 8
    metrics = run_benchmark(BenchRequest(what, recipe, overrides, variants.split(), _ROUNDS, steps, True, path))
    text = f"{1000 * metrics['sides']['ours']['seconds']:,.1f} ms{'' if assignment.on_gpu else ', at a small size'}"
    assignment.report(True, text, metrics)
    if assignment.on_gpu and what == "train" and variants == OURS:  # another variant's memory would count too
        live, reserved = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        assignment.report(
            reserved <= MOST_RESERVED * live, f"{reserved / 2**30:.1f} GiB are reserved for {live / 2**30:.1f} in use"
        )
