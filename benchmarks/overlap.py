"""Times two CPU ranks over a slowed link, beside the scaling model: `python benchmarks/overlap.py [key=value]`.

The link is the loopback of a network namespace of its own, so it needs Linux, root, `ip`, `tc` and two idle
cores. The baseline all-reduces each bucket during the backward pass, and gathers the weights before the next step.
Each `key=value` adds a row.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

RECIPE = (
    "model.layers=16 model.width=256 model.heads=4 data.mode=fixed data.seq_len=32 train.batch_size=160 "
    "train.precision=bf16 train.ema_decay=null train.steps=6 log.every=100 log.mlflow=false eval.samples=0 "
    "run.device=cpu"
)
WARM_UP = 2  # steps
CLONE_NEWNET = 0x40000000


class Measured(NamedTuple):
    """Means over steps."""

    step: float
    compute: float  # the seconds for which the training thread ran
    displaced: float  # the seconds for which it could have run, but the transfers were using its core
    exposed: float  # the rest: it waited
    sent: float  # bytes, by both ranks


def enter_own_network() -> None:
    """Leaves the machine's interfaces behind, for this thread and what it starts."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        sys.exit(f"no network namespace: {os.strerror(ctypes.get_errno())}. Start this under `unshare -r`")


def run_rank(baseline: bool, folder: Path, keys: list[str]) -> None:
    import torch.distributed as dist

    from did_megatron.launchers.cli import main
    from did_megatron.parallel import buckets
    from did_megatron.training import loop

    take_step = loop.take_step
    start_gather = buckets.BucketedZero.start_gather
    marks = []

    def timed(*arguments: Any) -> Any:
        sent = int(Path("/proc/net/dev").read_text().partition("lo:")[2].split()[0])
        queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
        marks.append((time.perf_counter(), time.thread_time(), queued, sent))
        return take_step(*arguments)

    def gather_at_once(self: buckets.BucketedZero) -> None:
        start_gather(self)
        self.finish_transfers()

    changes: list[tuple[object, str, object]] = [(loop, "take_step", timed)]
    if baseline:
        changes += [
            (buckets, "reduce_scatter", lambda sums, ranks, _: dist.all_reduce(sums, group=ranks.everyone)),
            (buckets.BucketedZero, "start_gather", gather_at_once),
        ]
    for change in changes:
        setattr(*change)
    if status := main(["train", "tiny", *keys, f"run.dir={folder}"]):
        sys.exit(status)
    (folder / f"marks-{os.environ['RANK']}.json").write_text(json.dumps(marks))


def measure(baseline: bool, keys: list[str]) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        shared = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
        command = [sys.executable, __file__, "--rank", "baseline" * baseline, folder, *keys]
        shared |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with (Path(folder) / "output").open("w") as log:
            ranks = [subprocess.Popen(command, env=shared | {"RANK": rank}, stdout=log, stderr=log) for rank in "01"]
        if max(abs(rank.wait()) for rank in ranks):
            sys.exit((Path(folder) / "output").read_text())
        marks = [json.loads(path.read_text())[WARM_UP:] for path in Path(folder).glob("marks-*")]
    step, compute, queued, sent = np.diff(marks, axis=1).T  # each [steps, ranks]
    # The other rank also waits for the busier one, which is no fault of the link.
    busier = np.arange(len(step)), (compute + queued).argmax(1)
    return Measured(*(float(x[busier].mean()) for x in (step, compute, queued, step - compute - queued, sent)))


def compare(data: Path, overrides: list[str]) -> None:
    from did_megatron.estimates.scaling import Hardware
    from did_megatron.launchers.cli import main
    from did_megatron.launchers.demo_text import sentences
    from did_megatron.recipes.loading import load_recipe
    from did_megatron.training.forecast import model_of

    data.with_suffix(".txt").write_text("\n\n".join(sentences()))
    main(["prepare", str(data.with_suffix(".txt")), "--out", str(data), "--tokenizer", "bytes"])
    keys = [*RECIPE.split(), f"data.train={data}"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    free = measure(True, keys)
    rate = free.sent / free.compute  # at which the baseline's bytes take as long as its compute
    limit = f"tc qdisc add dev lo root tbf rate {rate:.0f}bps burst 256kb limit 16mb"
    subprocess.run(limit.split(), check=True)

    print(f"The two ranks share {rate / 1e6:.0f} MB/s.")
    print("| | bytes a weight | compute, ms | displaced | exposed | a step | the model's exposed | its step |")
    for name, own in {"baseline": [], "ours": [], **{key: [key] for key in overrides}}.items():
        found = measure(name == "baseline", keys + own)
        recipe = load_recipe("tiny", keys + own)
        hardware = Hardware(2, tflops=1, within_node=rate / 2e9)
        model = model_of(recipe, hardware)[0]
        # The model is given the measured speed of the compute, and predicts the rest.
        hardware = hardware._replace(tflops=model.step_time(recipe).compute / found.compute)
        step = model_of(recipe, hardware)[0].step_time(recipe)
        times = [found.compute, found.displaced, found.exposed, found.step]
        if name != "baseline":  # which the model does not cover
            times += [sum(step) - step.compute, sum(step)]
        weights = model.objective.architecture.parameters
        print(f"| {name} | {found.sent / weights:.2f} |", *(f"{1000 * x:,.0f} |" for x in times), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        run_rank(bool(sys.argv[2]), Path(sys.argv[3]), sys.argv[4:])
    else:
        if len(os.sched_getaffinity(0)) < 2:
            sys.exit("this process may use only one core, so the ranks would take turns")
        enter_own_network()
        with tempfile.TemporaryDirectory() as work:
            compare(Path(work) / "data", sys.argv[1:])
