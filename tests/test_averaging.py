"""`did export --average` against the mean of single exports."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import did_megatron
from helpers import QWEN, train


def assert_is_the_mean(did, model, checkpoints, out, *options):
    assert (
        "the mean of steps" in did("export", model, "--average", len(checkpoints), "--out", out / "mean", *options).out
    )
    for checkpoint in checkpoints:
        did("export", checkpoint, "--out", out / checkpoint.name, *options)
    singles = [load_file(out / checkpoint.name / "model.safetensors") for checkpoint in checkpoints]
    expected = {name: torch.stack([single[name].double() for single in singles]).mean(0) for name in singles[0]}
    actual = load_file(out / "mean/model.safetensors")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-7, check_dtype=False)
    assert (actual["embedding.weight"] - singles[-1]["embedding.weight"]).abs().max() > 1e-4


@pytest.mark.parametrize("kind", ["ema", "raw"])
def test_the_last_three_or_those_up_to_a_checkpoint(kind, finished_run, did, tmp_path):
    checkpoints = sorted((finished_run / "checkpoints").iterdir())
    assert_is_the_mean(did, finished_run, checkpoints, tmp_path / "last", "--weights", kind)
    assert_is_the_mean(did, checkpoints[1], checkpoints[:2], tmp_path / "earlier", "--weights", kind)
    assert json.loads((tmp_path / "last/mean/config.json").read_text())["averaged_steps"] == [2, 4, 6]
    assert f"| {kind}, the mean of steps 2, 4 and 6, in fp32 |" in (tmp_path / "last/mean/README.md").read_text()
    assert did_megatron.load(tmp_path / "last/mean").generate(steps=2, seed=0)


def test_checkpoints_of_different_layouts(data, did, tmp_path):
    keys = QWEN | {"checkpoint.every": 2, "eval.samples": 0, "model.base_width": 16}
    train(tmp_path / "run", data, keys | {"train.steps": 2, "parallel.tp": 2}, ranks=2)
    train(tmp_path / "run", data, keys | {"train.steps": 4})
    assert_is_the_mean(did, tmp_path / "run", sorted((tmp_path / "run/checkpoints").iterdir()), tmp_path)


def test_refusals(run_copy, did, tmp_path):
    def refusal(model, count):
        error = did("export", model, f"--average={count}", "--out", tmp_path / "out", status=2).err
        assert not (tmp_path / "out").exists()
        return error

    assert "the run has 3 up to step 6" in refusal(run_copy, 4)
    assert "must be at least 1" in refusal(run_copy, 0)
    assert "is none of those" in refusal(shutil.copytree(run_copy / "checkpoints/step-00000006", tmp_path / "moved"), 2)
    path = run_copy / "checkpoints/step-00000004/ema-0000.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert f"{path} is damaged" in refusal(run_copy, 2)
