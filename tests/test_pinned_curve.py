"""Tuning for speed must not change what a run learns. A change that is meant to do so renews pinned_curves.json."""

import json
from pathlib import Path

import numpy as np
import pytest

from helpers import curve, prepared, train

PINNED = Path(__file__).with_name("pinned_curves.json")
# Not the demo's text, which changes with Python's version.
TEXTS = [
    f"The {animal} {verb} {count} {thing}{'s' * (count > 1)}."
    for animal in ("cat", "heron", "old tortoise")
    for verb in ("sees", "has mislaid")
    for count, thing in enumerate(("hat", "ladder", "bell", "map"), 1)
]
BASE = {"train.steps": 40, "log.every": 4, "train.micro_batch_tokens": 64, "optimizer.eps": 1e-5, "eval.samples": 0}
RUNS = {
    "variable": {"model.style": "llama"},
    "fixed": {"data.mode": "fixed"},
    "masked": {"objective.name": "masked"},
    "ilm": {"objective.name": "ilm"},
}


def curve_of(name, folder, settings):
    train(folder / "run", prepared(folder / "data", TEXTS), BASE | RUNS[name] | settings)
    return curve(folder / "run", ("loss", "grad_norm"))


@pytest.mark.parametrize(
    ("name", "precision", "tolerance"), [*((name, "fp32", 2e-4) for name in RUNS), ("fixed", "bf16", 0.05)]
)
def test_the_loss_and_the_gradients_norm_follow_the_pinned_curve(name, precision, tolerance, tmp_path):
    pinned = np.array(json.loads(PINNED.read_text())[name])
    assert curve_of(name, tmp_path, {"train.precision": precision}) == pytest.approx(pinned, rel=tolerance)
