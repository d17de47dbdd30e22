"""The part that times and profiles one row of the GPU table."""

import torch

from did_megatron.bench.benchmark import BenchRequest, run_benchmark
from did_megatron.launchers.doctor.acceptance.findings import Assignment
from did_megatron.ops.kernels import memory_of

_ON_A_CPU = (
    "model.layers=2 model.width=64 model.heads=2 model.mlp_width=128 data.seq_len=128 data.assumed_vocab_size=1000 "
    "train.batch_size=8"
)
_ROUNDS = 3


def time_row(assignment: Assignment) -> None:
    gib, variants, trace, what, recipe, *keys = assignment.arguments
    if assignment.on_gpu and memory_of(torch.device("cuda", 0)) < int(gib) * 2**30:
        assignment.skip(f"it needs a GPU with {gib} GiB")
        return
    overrides = [*assignment.overrides, *keys, *([] if assignment.on_gpu else _ON_A_CPU.split())]
    path = assignment.out / f"trace-{trace}.json.gz" if trace else None
    steps = 64 if assignment.on_gpu else 8
    metrics = run_benchmark(BenchRequest(what, recipe, overrides, variants.split(), _ROUNDS, steps, True, path))
    text = f"{1000 * metrics['sides']['ours']['seconds']:,.1f} ms{'' if assignment.on_gpu else ', at a small size'}"
    assignment.report(True, text, metrics)
