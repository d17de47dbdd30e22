"""Whether a learning rate transfers across widths: `python benchmarks/transfer.py TRAIN VALID RUNS [key=value ...]`.

It trains `tiny-fast` on a grid of rates at each width, with and without `model.base_width`, and prints the bounds.
The runs stay in the folder RUNS, so the same command resumes.
"""

import sys
from pathlib import Path

import did_megatron
from did_megatron.training.run_folder import read_metrics

BASE_WIDTH = 32
HEAD_SIZE = 16
RATES = [2.0**-power for power in range(9, 2, -1)]
MODELS = [(32, BASE_WIDTH), (256, BASE_WIDTH), (256, None), (64, BASE_WIDTH), (128, BASE_WIDTH)]
SETTINGS = {
    "data.seq_len": 128,
    "model.layers": 2,
    "train.steps": 400,
    "train.batch_size": 16,
    "eval.sequences": 1024,
    "eval.samples": 0,
    "checkpoint.keep": 1,
    "log.mlflow": False,
}


def bound(folder: Path, keys: dict[str, object]) -> float:
    try:
        did_megatron.fit("tiny-fast", run={"dir": folder}, trust=False, **keys)
    except ValueError as error:  # a run that diverges stops
        print(error, file=sys.stderr)
    return read_metrics(folder)[-1].get("valid_bound") or float("nan")


def main(train: str, valid: str, runs: str, *overrides: str) -> None:
    shared = SETTINGS | {"data.train": train, "data.valid": valid}
    typed = dict(override.split("=", 1) for override in overrides)
    rows = [["optimizer", "width", "base width", *(f"{rate:.3g}" for rate in RATES)]]
    for width, base in MODELS:
        for optimizer in ("adamw", "muon"):
            model = {"model.width": width, "model.base_width": base, "model.heads": width // HEAD_SIZE}
            keys = shared | model | {"optimizer.name": optimizer} | typed
            name = f"{optimizer}-{width}-{base}"
            bounds = [bound(Path(runs, f"{name}-{rate}"), keys | {"optimizer.lr": rate}) for rate in RATES]
            best = min(value for value in bounds if value == value)
            cells = (f"**{value:.3f}**" if value == best else f"{value:.3f}" for value in bounds)
            rows.append([optimizer, str(width), str(base or "none"), *cells])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
