"""Code from outside: when it is imported, how its keys are typed, and what is refused."""

import json
import shutil
import sys

import pytest
import torch
import yaml

import did_megatron
from did_megatron.core.batch import ModelInput, Packing
from did_megatron.errors import InputError
from did_megatron.objectives import objective_for
from did_megatron.optim.base import check_optimizer
from did_megatron.recipes.loading import load_recipe
from did_megatron.recipes.schema import Recipe
from helpers import (
    CPU,
    UNSET,
    assert_near,
    curve,
    loss_and_gradients,
    random_corrupted,
    random_network,
    saved,
    slow,
    small_recipe,
    start_of,
    train,
    write_index,
)
from test_layouts import ALL

NEXT_TOKEN = {"objective.name": "outside:NextToken"}
STRANGER = """
from did_megatron.extend import DID as Objective
from did_megatron.optim.adamw import AdamW as Optimizer
from did_megatron.extend import Callback
"""


@pytest.fixture
def was_imported(tmp_path, monkeypatch):
    """Puts stranger.py in the working folder."""
    (tmp_path / "stranger.py").write_text(STRANGER)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder not in ("", ".")])
    yield lambda: bool(sys.modules.pop("stranger", None))
    sys.modules.pop("stranger", None)


@pytest.fixture
def strangers_run(run_copy):
    """A run that names stranger.py wherever it can."""

    def rename(recipe):
        recipe["objective"]["name"] = "stranger:Objective"
        recipe["optimizer"]["name"] = "stranger:Optimizer"
        recipe["train"]["callbacks"] = ["stranger:Callback"]
        return recipe

    for path in run_copy.glob("checkpoints/*/checkpoint.json"):
        content = json.loads(path.read_text())
        write_index(path, content | {"recipe": rename(content["recipe"])})
    resolved = run_copy / "resolved-recipe.yaml"
    resolved.write_text(yaml.safe_dump(rename(yaml.safe_load(resolved.read_text()))))
    return run_copy


def test_a_checkpoint_runs_nothing_unless_it_is_trusted(strangers_run, was_imported, did, data):
    for command in (("sample", strangers_run), ("export", strangers_run, "--out", "export")):
        assert "objective.name=stranger:Objective names code from outside" in did(*command, status=2).err
        assert not was_imported()
        did(*command, "--trust")
        assert was_imported()
    for model in (strangers_run, "export"):
        assert did_megatron.load(model, trust=True).generate(steps=2) and was_imported()
        with pytest.raises(ValueError, match="trust=True"):
            did_megatron.load(model)
    did("status", strangers_run)
    did("compare", strangers_run)
    did("prepare", data.with_suffix(".jsonl"), "--out", "shards", "--tokenizer", strangers_run, "--workers", 1)
    for keys in ({"run.dir": strangers_run}, {"run.branch_from": strangers_run}):
        with pytest.raises(InputError, match=r"objective\.name was stranger:Objective"):
            start_of("new", data, keys)
    assert start_of("new", data, {"run.init_from": "export", "objective.name": "masked"}).converts
    assert not was_imported()


def test_no_stored_recipe_can_declare_itself_trusted(was_imported):
    stored = small_recipe({"objective.name": "stranger:Objective"}).model_dump()
    assert was_imported()
    with pytest.raises(InputError, match="--trust"):
        objective_for(Recipe.model_validate(stored), 9, 0)
    with pytest.raises(ValueError, match="_is_trusted"):
        Recipe.model_validate(stored | {"_is_trusted": True})
    assert not was_imported()


@pytest.mark.parametrize(
    "line",
    [
        "objective.name: stranger:Objective",
        "optimizer.name: stranger:Optimizer",
        "train.callbacks: [wandb, 'stranger:Callback']",
    ],
)
def test_a_file_runs_nothing_unless_it_is_trusted(line, was_imported, did, data, tmp_path):
    (tmp_path / "base.yaml").write_text(f"extends: tiny\n{line}")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml")
    (tmp_path / "own.yaml").write_text(f"study.samples: 0\nruns:\n  a:\n    {line}")
    (tmp_path / "based.yaml").write_text("study: {recipe: mine.yaml, samples: 0}\nruns:\n  a:")
    assert "add --trust" in did("train", "mine.yaml", f"data.train={data}", status=2).err
    for command in (
        ("plan", "mine.yaml"),
        ("submit", "mine.yaml", "--dry-run"),
        ("study", "own.yaml", "--dry-run"),
        ("study", "based.yaml", "--dry-run"),
    ):
        assert "add --trust" in did(*command, f"data.train={data}", status=2).err
        assert not was_imported()
        if "wandb" not in line:  # which is slow to import
            did(*command, f"data.train={data}", "--trust")
            assert was_imported()


def test_what_the_user_typed_is_trusted_and_so_are_its_jobs(was_imported, did, data, tmp_path):
    def script(*keys):
        return did("submit", "tiny", f"data.train={data}", *keys, f"--eval=--data {data}", "--dry-run").out

    assert "--trust" not in script()
    assert script("objective.name=stranger:Objective").count(" --trust") == 2  # training and evaluation
    (tmp_path / "mine.yaml").write_text("extends: tiny\noptimizer.name: stranger:Optimizer")
    with pytest.raises(InputError, match=r"mine\.yaml, line 2: optimizer\.name=stranger:Optimizer names code"):
        load_recipe("mine.yaml", ["data.train=x", "objective.name=outside:NextToken"])


def test_a_plugins_keys_are_typed_and_survive_a_file(tmp_path):
    recipe = small_recipe(
        NEXT_TOKEN | {"objective.pinned_fraction": UNSET, "objective.sizes": "3, 3", "objective.dense": "no"}
    )
    expected = {"pinned_fraction": 0.25, "dense": False, "unused_ids": 0, "sizes": [3, 3], "label": None}
    assert dict(recipe.objective) == {"name": "outside:NextToken", "min_t": 0.001, "spans": None} | expected
    (tmp_path / "frozen.yaml").write_text(recipe.to_yaml())
    assert load_recipe(str(tmp_path / "frozen.yaml"), trust=True) == recipe


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("objective.name=diffusion", "should be did, masked, ilm, causal or module:Class"),
        ("objective.name=my/idea.py:Idea", "as in my_idea:MyClass for my_idea.py"),
        ("objective.name=absent.idea:Idea", "No module named 'absent'. Install it"),
        ("objective.name=outside:Absent", r"outside\.py has no Absent"),
        ("objective.name=outside:Recorder", r"is not a subclass of did_megatron\.extend\.Objective$"),
        ("objective.name=outside:Unfinished", "does not define loss, sample_step, targets"),
        ("objective.name=outside:Untyped", "needs Settings that are a subclass"),
        (
            "objective.name=outside:NextToken objective.dens=1",
            r"unknown key objective\.dens; the nearest is objective\.dense",
        ),
        ("objective.name=outside:NextToken objective.schedule=cosine", r"unknown key objective\.schedule"),
        (
            "objective.name=outside:NextToken objective.unused_ids=-1",
            r"unused_ids=-1: should be .* 0\. Changes the network",
        ),
        ("objective.power=2", r"unknown key objective\.power"),
        ("optimizer.name=outside:Needy", r"optimizer\.rank is required\. It has no default"),
        ("optimizer.name=outside:StockRmsProp optimizer.beta2=0.9", r"unknown key optimizer\.beta2"),
        ("optimizer.name=outside:Normalised", "does not update each element by itself"),
        ("optimizer.name=outside:Forgetful", "keeps state that its state_names do not list"),
        ("optimizer.name=outside:Undeclared", "KeyError: 'exp_avg'"),
        ("optimizer.name=outside:Clashing", "state_names may not hold '../weights'"),
        ("optimizer.name=outside:StockRmsProp kernels.optimizer=apex", "Apex has no kernel"),
        ("train.callbacks=mlflow", "should be tensorboard, wandb or module:Class"),
        ("callbacks.fails_in=on_log", r"unknown key callbacks\.fails_in"),
    ],
)
def test_a_mistake_is_refused_by_name(keys, message):
    with pytest.raises(InputError, match=message):
        check_optimizer(load_recipe("tiny", ["data.train=x", *keys.split()]))


def test_targets_that_the_head_would_misread_are_refused():
    recipe = small_recipe({"objective.name": "outside:Unordered"})
    with pytest.raises(InputError, match="in rising order"):
        loss_and_gradients(random_network(recipe, 7), recipe, random_corrupted(recipe, 7))


def test_a_causal_backbone_does_not_look_ahead():
    network = random_network(small_recipe(NEXT_TOKEN), 7)
    first, second = (
        network(ModelInput(tokens, torch.zeros(5), Packing.of(torch.tensor([5]), CPU), torch.zeros(1))).hidden
        for tokens in torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 6, 5]])
    )
    assert (first == second).all(1).tolist() == [True, True, True, False, False]


@pytest.fixture(scope="module")
def sparse_run(data, tmp_path_factory):
    keys = NEXT_TOKEN | {"optimizer.name": "outside:StockRmsProp", "train.steps": 3, "model.layers": 4}
    train(folder := tmp_path_factory.mktemp("sparse"), data, keys | {"objective.dense": False})
    return folder, keys


@pytest.mark.parametrize("name", ["tp2-sequence", slow("tp2-pp2"), slow("zero3"), slow("dp2-tp2-sequence-zero3")])
def test_a_loss_on_all_the_logits_equals_the_sparse_one_in_any_layout(name, sparse_run, data, tmp_path):
    (expected, keys) = sparse_run
    (ranks, layout) = ALL[name]
    train(tmp_path, data, keys | layout, ranks)
    assert curve(tmp_path) == pytest.approx(curve(expected), rel=1e-5)
    assert_near(saved(tmp_path, "square_avg"), saved(expected, "square_avg"), 1e-4)


def test_a_plugins_key_may_change_at_a_resume_unless_the_network_would(sparse_run, data, tmp_path):
    folder = shutil.copytree(sparse_run[0], tmp_path / "run")
    keys = sparse_run[1] | {"train.steps": 4}
    assert "objective.dense was false and is now true" in start_of(folder, data, keys).notes
    with pytest.raises(
        InputError, match=r"unused_ids was 0 and is now 2, for which the objective needs another network"
    ):
        start_of(folder, data, keys | {"objective.unused_ids": 2})
