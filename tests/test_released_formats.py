"""Files written by a release must open, and mean the same, in every later one. Never regenerate `released/`."""

import json
import shutil
from functools import partial

import pytest
import torch
import yaml

import did_megatron
from did_megatron.core.batch import ModelInput, Packing
from did_megatron.launchers.cli import main
from helpers import CPU, ROOT, forked, metrics, slow

V1 = ROOT / "tests" / "released" / "v1"
# Four ranks wrote this checkpoint, with tensor parallelism, Muon, a mix, skipped steps and a changed batch.
V2 = ROOT / "tests" / "released" / "v2"


def test_version_1_shards(did):
    assert did("inspect", V1 / "shards", "--dump").out == '{"text": "the cat sat"}\n{"text": "a caf\\u00e9"}\n'


def test_a_version_1_checkpoint_samples(did):
    assert did("sample", V1 / "checkpoint", "-n", 1, "--prompt", "the", "--json").out.startswith('{"text": "the')


@pytest.mark.parametrize("name", ["export", "checkpoint"])
def test_a_version_1_model_gives_the_score_that_its_release_gave(name):
    score = did_megatron.load(V1 / name, device="cpu").score("the cat sat", draws=16)
    assert (score.log_prob, score.stderr) == pytest.approx((-21.686585, 2.314171), rel=1e-4)


@pytest.mark.parametrize("name", ["export", "checkpoint"])
def test_a_version_1_model_is_still_sampled_on_the_uniform_grid(name):
    generate = partial(did_megatron.load(V1 / name, device="cpu").generate, 4, steps=3, seed=0)
    assert generate() == generate(grid="uniform") != generate(grid="adaptive")


def test_a_version_1_checkpoint_resumes_as_its_unbroken_run_went_on(tmp_path):
    shutil.copytree(V1 / "checkpoint", tmp_path / "checkpoints" / "step-00000040")
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(yaml.safe_dump(json.loads((V1 / "checkpoint" / "checkpoint.json").read_text())["recipe"]))
    paths = [f"run.dir={tmp_path}", f"data.train={V1 / 'shards'}", f"data.valid={V1 / 'shards'}"]
    result = forked(main, ["train", str(recipe), *paths, "parallel.processes=1", "parallel.tp=1"])
    assert result.statuses == [0], result.stderr
    assert [line["loss"] for line in metrics(tmp_path)] == pytest.approx([2.341408, 1.651350], rel=1e-4)
    assert metrics(tmp_path)[-1]["valid_bound"] == pytest.approx(2.782856, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "token", "expected"),
    [
        ("export", 256, [2.409827, 0.335520]),
        ("export-masked", 257, [3.445856]),
        ("export-ilm", 256, [3.453747, -0.395873, -2.541918]),
    ],
)
def test_a_version_1_export_gives_the_same_outputs(name, token, expected):
    network = did_megatron.load(V1 / name, device="cpu")._inference.network
    tokens, roles = torch.tensor([[256, 116, token, 101], [1, 0, 0, 0]])
    hidden, logits = network(ModelInput(tokens, roles, Packing.of(torch.tensor([4]), CPU), torch.full((1,), 0.5)))
    assert [(hidden[2] @ network.token_head.weight[104]).item(), *logits[2].tolist()] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize(
    ("name", "weights", "expected"),
    [
        ("export", "auto", (-13.731856, 0.938153)),
        ("checkpoint", "ema", (-13.731856, 0.938153)),
        ("checkpoint", "raw", (-13.107220, 1.051338)),
    ],
)
def test_a_version_2_model_gives_the_score_that_its_release_gave(name, weights, expected):
    score = did_megatron.load(V2 / name, device="cpu", weights=weights).score("The cat sees 1 hat.", draws=16)
    assert (score.log_prob, score.stderr) == pytest.approx(expected, rel=1e-4)


def test_a_version_2_model_writes_what_its_release_wrote():
    model = did_megatron.load(V2 / "checkpoint", device="cpu")
    samples = [*model.generate(3, steps=8, seed=0), *model.infill("The ___ sees ___.", 2, steps=8, seed=0, top_p=0.9)]
    assert [sample.text for sample in samples] == [
        "The 2o sees o o",
        "TheThe   ",
        " bells bellsTheThells oe",
        "The  sees .",
        "The TheThe sees 2 2 has mislaid.",
    ]


@pytest.mark.parametrize("ranks", [1, slow(2)])
def test_a_version_2_checkpoint_resumes_as_its_unbroken_run_went_on(ranks, tmp_path):
    shutil.copytree(V2 / "checkpoint", tmp_path / "checkpoints" / "step-00000040")
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(yaml.safe_dump(json.loads((V2 / "checkpoint" / "checkpoint.json").read_text())["recipe"]))
    paths = [f"run.dir={tmp_path}", f"data.train=0.7:{V2 / 'cats'},0.3:{V2 / 'dogs'}", f"data.valid={V2 / 'dogs'}"]
    result = forked(main, ["train", str(recipe), *paths, "parallel.processes=1", "parallel.tp=1"], ranks=ranks)
    assert result.statuses == [0] * ranks, result.stderr
    assert [line["loss"] for line in metrics(tmp_path)] == pytest.approx([2.821990, 2.546751], rel=1e-4)
    assert metrics(tmp_path)[-1]["clean_tokens"] == 5317
    assert metrics(tmp_path)[-1]["valid_bound"] == pytest.approx(2.898636, rel=1e-4)
    assert json.loads((tmp_path / "checkpoints/step-00000042/checkpoint.json").read_text())["kept"] == [20, 40]
