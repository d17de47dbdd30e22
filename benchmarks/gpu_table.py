"""Fills in the GPU table of docs/performance.md, on one H100 or H200: `python benchmarks/gpu_table.py [key=value]`.

Each row is one `did bench`, and any keys go to all of them. A row that fails says so, and the rest still run.
"""

import json
import subprocess
import sys

from did_megatron.ops.kernels import import_problem

SMALL = "train --recipe small-fixed train.batch_size=64 train.micro_batch_tokens=40000"
LLAMA = "train --recipe 1.1b train.batch_size=64 --no-baseline"
ROWS = {
    "small, 64 x 1,024": f"{SMALL} --bare --no-baseline",
    # In packs of the recipe's size, so that the baseline's logits fit.
    "small, beside the baseline and masked": "train --recipe small-fixed train.batch_size=64 --masked",
    "large, 64 x 1,024": "train --recipe large-fixed train.batch_size=64 train.micro_batch_tokens=12000 --no-baseline",
    "1.1B, 64 x 2,048": LLAMA,
    "N-ratio, 64 x 1,024": "n-ratio --recipe small-fixed train.batch_size=64",
    "sampling, small, 32 x 1,024": "sample --recipe small-fixed train.batch_size=32 --steps 64",
}


def attention_rows() -> dict[str, str]:
    """At both head sizes, for each kernel that is installed."""
    installed = [name for name in ("flash-attn", "flash-attn-3", "flash-attn-4") if not import_problem(name)]
    return {
        f"{model}, {kernel}": f"{command} kernels.attention={kernel}"
        for model, command in (("small", f"{SMALL} --no-baseline"), ("1.1B", LLAMA))
        for kernel in (["torch-flash", *installed] if installed else [])
    }


def cells(command: str, overrides: list[str]) -> list[str]:
    arguments = [sys.executable, "-m", "launchers.cli", "bench", *command.split(), *overrides, "--json"]
    finished = subprocess.run(arguments, stdout=subprocess.PIPE, text=True)
    if finished.returncode:
        return [f"FAILED with status {finished.returncode}"]
    report = json.loads(finished.stdout)
    ours = report["sides"].pop("ours")
    spread = (1000 * ours[key] for key in ("seconds", "fastest_seconds", "slowest_seconds"))
    return [
        "{:,.1f} ({:,.1f} to {:,.1f})".format(*spread),
        f"{ours['peak_memory_gib']:.1f}",
        f"{ours['mfu']:.0%}" if ours["mfu"] else "",
        ", ".join(f"{name} {side['seconds'] / ours['seconds']:.2f}x" for name, side in report["sides"].items()),
        "{hardware}; {kernels}".format(**report),
    ]


if __name__ == "__main__":
    print("| | ms | GiB | MFU | others' time over ours | on |\n|---|---|---|---|---|---|", flush=True)
    failed = False
    for name, command in (ROWS | attention_rows()).items():
        row = cells(command, ["run.device=cuda", *sys.argv[1:]])
        failed |= len(row) == 1
        print("|", " | ".join([name, *row]), "|", flush=True)
    sys.exit(failed)
