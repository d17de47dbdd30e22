"""The files in examples/ are plug-ins like any user's: nothing installs them, and they use only public names."""

import ast
import json
import math
import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from did_megatron import extend
from did_megatron.core.model import Outputs
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.pretrained import Model
from did_megatron.launchers.cli import main
from examples.lion import TorchLion
from helpers import (
    ROOT,
    assert_near,
    curve,
    evaluate,
    forked,
    metrics,
    objective_of,
    overrides,
    saved,
    saved_steps,
    slow,
    small_recipe,
    train,
)
from test_baselines import LENGTH, padded
from test_layouts import ALL, BASE, samples
from test_true_score import LANGUAGES, LETTERS, Oracle, fillings

UNIFORM = "examples.uniform_diffusion:UniformDiffusion"
KEYS = {key: value for key, value in BASE.items() if key != "optimizer.eps"} | {
    "objective.name": UNIFORM,
    "objective.power": 1.5,
    "optimizer.name": "examples.lion:Lion",
    "optimizer.momentum": 0.95,
    "optimizer.lr": 1e-4,
    "train.callbacks": "examples.keep_best:KeepBest",
    "checkpoint.keep": 2,
}


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_is_short_and_imports_only_public_names(path):
    text = path.read_text()
    assert len(text.splitlines()) < (80 if path.stem == "uniform_diffusion" else 60)
    ours = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    (node,) = (node for node in ours if "did_megatron" in ast.unparse(node))
    assert node.module == "did_megatron.extend"
    assert {alias.name for alias in node.names} <= set(extend.__all__)


def test_the_page_quotes_the_examples_and_names_all_that_is_public():
    page, sources = (ROOT / "docs/extending.md").read_text(), [path.read_text() for path in ROOT.glob("examples/*.py")]
    quoted = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "did_megatron.fit" not in block]
    assert len(quoted) > 4
    words = " ".join("".join(sources).split())  # the page is formatted on its own
    assert [block for block in quoted if " ".join(block.split()) not in words] == []
    assert [name for name in extend.__all__ if f"`{name}" not in page] == []


@pytest.fixture(scope="module")
def one_rank(data, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("examples") / "run", data, KEYS | {"data.valid": data})
    return folder


def assert_same_run(actual, expected):
    assert curve(actual) == pytest.approx(curve(expected), rel=1e-4)
    assert metrics(actual)[-1]["valid_bound"] == pytest.approx(metrics(expected)[-1]["valid_bound"], rel=1e-4)
    assert_near(saved(actual, "exp_avg"), saved(expected, "exp_avg"), 1e-3)
    assert samples(actual)[-1] == samples(expected)[-1]


@pytest.mark.parametrize("name", [name if name == "dp2" else slow(name) for name in ALL])
def test_several_ranks_train_as_one_does_and_one_resumes_their_run(name, one_rank, data, tmp_path):
    ranks, layout = ALL[name]
    train(tmp_path, data, KEYS | layout | {"data.valid": data}, ranks)
    assert_same_run(tmp_path, one_rank)
    shutil.rmtree(tmp_path / "checkpoints/step-00000004")
    assert "resuming from step 2" in train(tmp_path, data, KEYS | {"data.valid": data}).stderr
    assert_same_run(tmp_path, one_rank)


def test_a_checkpoint_holds_lions_state_and_the_best_one_is_kept(one_rank):
    kinds = {path.name.partition("-")[0] for path in one_rank.glob("checkpoints/step-00000004/*.safetensors")}
    assert kinds == {"weights", "ema", "exp_avg"}
    best = min((line for line in metrics(one_rank) if "valid_bound" in line), key=lambda line: line["valid_bound"])
    (folder,) = (one_rank / "best").iterdir()
    assert json.loads((folder / "checkpoint.json").read_text())["progress"]["step"] == best["step"]
    assert saved_steps(one_rank) == [2, 4]


def test_lion_takes_the_papers_step():
    weight = torch.tensor([1.0, 1.0])
    lion = TorchLion([{"params": [weight], "lr": 0.1, "weight_decay": 0.5}], {"interpolation": 0.9, "momentum": 0.99})
    lion.state[weight]["exp_avg"], weight.grad = torch.tensor([1.0, 1.0]), torch.tensor([-8.0, -10.0])
    lion.step()
    assert weight.tolist() == pytest.approx([0.85, 1.05])
    assert lion.state[weight]["exp_avg"].tolist() == pytest.approx([0.91, 0.89])


def test_it_is_sampled_evaluated_exported_and_planned(one_rank, data, did, tmp_path):
    did("export", one_rank, "--out", tmp_path / "export", "--trust")
    first, second = (
        did("sample", model, "--trust", "--seed", 0, "--prompt", "The", "--json").out
        for model in (one_rank, tmp_path / "export")
    )
    assert first == second and first.count('{"text": "The') == 4
    card = (tmp_path / "export/README.md").read_text()
    assert all(part in card for part in ("# A uniform-noise", "- uniform-diffusion", UNIFORM, "trust=True"))
    report = evaluate(one_rank, "--trust", "--data", data, "--samples", 3, "--judge", "none").report
    assert report["nats_per_token"] == pytest.approx(metrics(one_rank)[-1]["valid_bound"], rel=0.5)
    assert report["samples"]["count"] == 3

    plan = json.loads(did("plan", one_rank / "resolved-recipe.yaml", "--trust", "--json").out)
    assert plan["parameters"] == sum(tensor.numel() for tensor in saved(one_rank, "weights").values())
    assert plan["checkpoint_gib"] * 2**30 == 3 * 4 * plan["parameters"]
    assert plan["flops"] == pytest.approx(metrics(one_rank)[-1]["flops"], rel=0.1)


@pytest.mark.slow
def test_it_runs_in_a_study(data, tmp_path):
    (study := tmp_path / "study.yaml").write_text(
        "study: {samples: 2, sample_steps: [2], judge: none}\n"
        f"runs:\n  did:\n  uniform: {{objective.name: '{UNIFORM}', objective.power: 2, equal_flops: did}}"
    )
    keys = overrides({"run.dir": tmp_path, "data.train": data, "data.valid": data})
    for _ in range(2):
        result = forked(
            main, ["study", str(study), *keys, "--trust", "--jobs", "2"], environment={"PYTHONPATH": str(ROOT)}
        )
        assert result.statuses == [0], result.stderr
        assert UNIFORM in result.stdout
    assert result.stderr.count("steps, done") == 2


class Posterior(Oracle):
    """For each token, the true chance that it is wrong and what it then was, from Bayes' rule over the language."""

    def __init__(self, objective):
        self.architecture, self.texts = objective.architecture, torch.tensor([padded(x) for x in LANGUAGES["variable"]])

    def outputs(self, tokens, roles, packing, noise):
        count = int((packing.lengths == LENGTH).sum())
        y, level = tokens[: count * LENGTH].view(count, 1, LENGTH), noise[:count, None, None].double()
        same = y == self.texts  # [sequences, texts, positions]
        chances = torch.where(roles[: count * LENGTH].view_as(y) == 0, level / 3 + (1 - level) * same, same.double())
        posterior = chances.prod(-1) * torch.tensor(list(LANGUAGES["variable"].values()))
        wrong = (posterior / posterior.sum(1, keepdim=True))[..., None] * ~same
        joint = torch.einsum("nxp,xpv->npv", wrong, torch.eye(3).double()[self.texts]) + 1e-300
        rows = torch.cat([joint, joint.sum(-1, keepdim=True) / level], -1).log().flatten(0, 1)
        rows = torch.cat([rows, rows.new_zeros(len(tokens) - len(rows), 4)])
        return Outputs(rows[:, :3], rows[:, 3:])


@pytest.mark.parametrize(("power", "prompt"), [slow(1, ""), (2, "b")])
def test_with_the_true_posterior_its_elbo_is_a_bound_and_its_sampler_finds_the_language(power, prompt):
    objective = objective_of(
        small_recipe({"objective.name": UNIFORM, "objective.power": power, "data.seq_len": LENGTH}), 3
    )
    model, wanted = Model(InferenceModel(Posterior(objective), objective, LETTERS)), fillings("variable", f"{prompt}_")
    entropy = -sum(chance * math.log(chance) for chance in wanted.values())
    scores = model.score([fill for (fill,) in wanted], prompt=prompt, draws=4000)
    assert entropy < -np.dot([score.log_prob for score in scores], list(wanted.values())) < entropy + 1
    seen = Counter(tuple(one.fills) for one in model.generate(3000, prompt=prompt, steps=200, seed=0))
    assert sum(abs(seen[fills] / 3000 - wanted.get(fills, 0)) for fills in {*seen, *wanted}) / 2 < 0.04
