"""`did study`: its file, what it plans, and a whole one on this machine."""

import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch

from did_megatron.checkpoints.huggingface.config import parse_config
from did_megatron.errors import InputError
from did_megatron.launchers.cli import main
from did_megatron.launchers.studies import pool
from did_megatron.launchers.studies.members import members_of
from did_megatron.launchers.studies.reading import load_study
from did_megatron.recipes.loading import load_recipe
from did_megatron.recipes.yaml_files import SHIPPED, shipped_names
from helpers import assert_identical_runs, forked, metrics, overrides, saved_steps, train, wait_until
from test_launchers import run_module

SPEEDRUNS = ("speedrun", "speedrun-5m", "speedrun-bpe")
TWO_RUNS = """
study: {samples: 3, sample_steps: [2, 5], judge: none, target: masked}
runs:
  masked: {objective.name: masked}
  did: {equal_flops: masked}
"""


@pytest.fixture
def planned(data, tmp_path):
    def plan(text, *changes):
        (tmp_path / "mine.yaml").write_text(text)
        name = text if text in shipped_names("studies") else str(tmp_path / "mine.yaml")
        study = load_study(name, [f"data.train={data}", f"data.valid={data}", f"run.dir={tmp_path}", *changes])
        return {member.folder.name: member for member in members_of(study)}

    return plan


def test_the_pretrained_study_trains_distilgpt2s_network_from_scratch(planned):
    scratch = planned("pretrained", "run.init_from=null")["scratch-seed0"].inputs.recipe
    assert scratch.model == parse_config(b'{"model_type": "gpt2", "n_layer": 6}', "distilgpt2").model


@pytest.mark.parametrize("name", SPEEDRUNS)
def test_a_speedrun_gives_both_sides_the_same_trials(planned, name):
    members = planned(name, "data.seq_len=16", "study.seeds=1")
    recipes = {run.removesuffix("-seed0"): member.inputs.recipe.flat() for run, member in members.items()}

    def differing(*runs):
        return {key for key in recipes[runs[0]] if len({recipes[run][key] for run in runs}) > 1} - {"run.dir"}

    paper, fast = ([run for run in recipes if run.startswith(side)] for side in ("paper-", "fast-"))
    for side in (paper, fast):
        assert differing(*side) == {"optimizer.lr"}
        rates = [recipes[run]["optimizer.lr"] for run in side]
        assert rates == pytest.approx([rates[0], 2 * rates[0], 4 * rates[0]])
    assert differing(*paper, *fast) == {
        *("optimizer.name", "model.short_conv", "objective.weighting"),
        *("optimizer.lr", "train.steps", "eval.every"),
    }
    assert differing(fast[1], "no-conv") == {"model.short_conv"}
    assert differing(fast[1], "no-soft") == {"objective.weighting"}


@pytest.mark.parametrize("name", [name for name in shipped_names("studies") if name not in ("pretrained", *SPEEDRUNS)])
def test_in_a_shipped_study_only_the_objective_and_the_length_differ(name, planned):
    recipes = [member.inputs.recipe.flat() for member in planned(name, "data.seq_len=16").values()]
    differing = {key for key in recipes[0] if len({recipe[key] for recipe in recipes}) > 1}
    allowed = {"run.dir", "run.seed", "objective.name", "train.steps", "train.flops"}
    allowed |= {"slimpajama": {"data.mode", "model.mlp_width"}}.get(name, set())
    assert "objective.name" in differing <= allowed


def test_equal_flops_are_twice_the_steps_at_fixed_length_and_count_padding_otherwise(planned):
    steps = {name: member.inputs.steps for name, member in planned("openwebtext", "data.seq_len=16").items()}
    assert steps == {"radd-seed0": 400_000, "did-s-seed0": 400_000, "did-f-seed0": 800_000}
    did = planned(TWO_RUNS, "train.steps=100", "data.seq_len=1000")["did-seed0"].inputs
    # A layer of `tiny` has 12 x 64 x 64 weights, and a quarter as many again with adaLN.
    assert did.steps == pytest.approx(100 * 1000 / (did.train.mean_length / 2) / 1.25, abs=1)


def test_a_runs_keys_beat_the_studys_and_the_command_line_beats_both(planned, tmp_path):
    (tmp_path / "base.yaml").write_text("extends: tiny\nmodel:\n  layers: 3\n")
    text = "study.seeds: 2\nrun:\n  seed: 7\ntrain:\n  steps: 5\nruns:\n  1e3:\n  b:\n    recipe: base.yaml\n"
    members = planned(
        text + "    train: {tokens: 1, batch_size: 2}\n", "train.batch_size=9", "study.sample_steps=8, 4,8"
    )
    assert list(members) == ["1e3-seed7", "b-seed7", "1e3-seed8", "b-seed8"]
    figures = [
        (one.inputs.steps, one.inputs.recipe.model.layers, one.inputs.recipe.train.batch_size)
        for one in members.values()
    ]
    assert figures == [(5, 4, 9), (1, 3, 9)] * 2
    requests = [(one.sampling["steps"], bool(one.data), one.seed) for one in members["b-seed8"].requests]
    assert requests == [(4, True, 8), (8, False, 8)]


def test_a_study_extends_another_whose_recipes_are_found_beside_it(tmp_path):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/deep.yaml").write_text("extends: tiny\nmodel.layers: 3")
    (tmp_path / "lab/deeper.yaml").write_text("extends: tiny\nmodel.layers: 5")
    base = "study: {recipe: deep.yaml, seeds: 2, draws: 3}\ntrain.steps: 5\nruns:\n  a:\n  b: {recipe: deeper.yaml}"
    (tmp_path / "lab/base.yaml").write_text(base)
    (path := tmp_path / "mine.yaml").write_text("extends: lab/base.yaml\nstudy.seeds: 4\ntrain.tokens: 900")
    settings, entries = load_study(str(path), ["data.train=x"])
    assert (settings.seeds, settings.draws) == (4, 3)
    assert {name: entry.recipe.model.layers for name, entry in entries.items()} == {"a": 3, "b": 5}
    recipe = entries["a"].recipe
    assert (recipe.run.dir, recipe.train.steps, recipe.train.tokens) == ("runs/mine", None, 900)

    path.write_text("extends: lab/base.yaml\nruns:\n  c:")
    assert list(load_study(str(path), ["data.train=x"]).entries) == ["c"]


def test_outside_code_in_an_extended_study_needs_trust(tmp_path):
    (tmp_path / "base.yaml").write_text("train.callbacks: outside:Recorder\nruns:\n  a:")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml")
    with pytest.raises(InputError, match=r"base\.yaml, line 1: .*--trust"):
        load_study(str(tmp_path / "mine.yaml"), ["data.train=x"])


SPEEDRUN_KEYS = """study.recipe=tiny study.draws=1 study.samples=0 study.judge=none study.target=paper-* eval.samples=0
data.seq_len=128 data.long_documents=truncate train.batch_size=16
optimizer.schedule=wsd optimizer.decay_fraction=0.5 optimizer.final_lr_ratio=0"""
# Every shared key of the shipped studies that extend another. The results in docs/ were measured with these.
PUBLISHED = {
    "speedrun-5m": f"""{SPEEDRUN_KEYS} data.mode=fixed model.layers=6 model.width=256 train.steps=1500
    checkpoint.every=500 eval.every=500 eval.sequences=512""",
    "speedrun-bpe": f"""{SPEEDRUN_KEYS} study.seeds=3 data.mode=variable model.width=96 train.steps=3000
    checkpoint.every=1000 eval.every=1000 eval.sequences=1024""",
    "cpu-stories": """study.recipe=tiny-fast study.seeds=2 study.draws=4 study.samples=128 study.sample_steps=4,16,64
    study.judge=openai-community/gpt2 data.seq_len=128 data.long_documents=truncate model.width=96 train.steps=800
    train.batch_size=32 eval.every=400 eval.sequences=512 eval.samples=0""",
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_shipped_study_that_extends_another_keeps_its_published_settings(name, tmp_path):
    runs = (SHIPPED / "studies" / f"{name}.yaml").read_text().partition("\nruns:")[2]
    keys = "\n".join(PUBLISHED[name].split()).replace("=", ": ")
    (tmp_path / f"{name}.yaml").write_text(f"{keys}\nruns:{runs}")
    data = ["data.train=x", "data.valid=y"]
    assert load_study(name, data) == load_study(str(tmp_path / f"{name}.yaml"), data)


@pytest.mark.parametrize(
    ("text", "change", "message"),
    [
        ("train.steps: 3", "", "is not a study"),
        ("extends: tiny", "", "no study 'tiny'"),
        ("extends: mine.yaml", "", "extends itself"),
        ("extends: laptop\nruns:", "", "is not a study"),
        ("runs: [a]", "", "is not a study"),
        ("runs:\n  ../a:", "", "line 2: a run's name"),
        ("runs:\n  a:\n  A:", "", "two runs are called A"),
        ("runs:\n  a: masked", "", "takes recipe keys"),
        ("runs:\n  a: {objective.nam: ilm}", "", "line 2: unknown key objective.nam; the nearest is objective.name"),
        ("runs:\n  a: {run.dir: x}", "", "cannot have its own"),
        ("runs:\n  a: {equal_flops: a}", "", "a length of its own"),
        ("runs:\n  a: {recipe: absent}", "", "no recipe '.*/absent'"),
        ("study: {seed: 2}\nruns:\n  a:", "", "the nearest is .*seed"),
        ("runs:\n  a:", "study.sample_steps=4,x", "study.sample_steps.1=x"),
        ("runs:\n  a:", "study.draws=99999", "draws must be"),
        ("runs:\n  a:", "study.target=b*", "names no run"),
        ("runs:\n  a:", "study.target=a data.valid=null", "names no run that has data.valid"),
        ("runs:\n  a: {objective.name: ilm}\n  b:", "study.target=a", "names no run"),
        ("runs:\n  a:\n  b:", "study.seeds=501", "the limit is 1,000"),
    ],
)
def test_refusals(text, change, message, planned):
    with pytest.raises(InputError, match=message):
        planned(text, *change.split())


def test_a_dry_run_writes_nothing_and_a_bad_judge_is_refused_before_any_training(did, data, tmp_path):
    command = ["study", "laptop", f"data.train={data}", f"run.dir={tmp_path / 'study'}"]
    assert did(*command, "--dry-run").err.count("600 steps, to train") == 6
    assert "#SBATCH --array=0-5" in did(*command, "--dry-run", "--cluster", "cpu").out
    assert "did not open as a causal" in did(*command, f"study.judge={tmp_path}", status=2).err
    assert "goes with --cluster" in did(*command, "cluster.nodes=2", status=2).err
    assert not (tmp_path / "study").exists()


def test_a_run_is_made_longer_only_if_its_rates_so_far_were_the_longer_runs(did, data, tmp_path):
    keys = {"optimizer.schedule": "wsd", "optimizer.decay_fraction": 0.5, "study.samples": 0, "train.steps": 6}
    command = [*command_for("runs:\n  a:", data, tmp_path / "study", keys), "--dry-run"]
    own = {"optimizer.schedule": "wsd", "optimizer.decay_fraction": 0.5, "data.mode": "fixed", "checkpoint.every": 3}
    train(tmp_path / "study/a-seed0", data, own)
    assert "kernels.fp8 was false" in did(*command, "kernels.fp8=true", "train.precision=bf16", status=2).err
    assert "the schedule of another length" in did(*command, "train.steps=20", status=2).err
    shutil.rmtree(tmp_path / "study/a-seed0/checkpoints/step-00000006")
    assert "20 steps, to train" in did(*command, "train.steps=20").err


def test_jobs_get_gpus_of_their_own(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3,5,7")
    recipes = [load_recipe("tiny", ["data.train=x", "parallel.processes=2"])]
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in pool._slots(2, recipes)] == ["1,3", "5,7"]
    with pytest.raises(InputError, match="needs 6 GPUs"):
        pool._slots(3, recipes)


def command_for(text, data, folder, settings=None):
    (path := folder.with_suffix(".yaml")).write_text(text)
    keys = {"run.dir": folder, "data.train": data, "data.valid": data, "data.mode": "fixed", "train.steps": 3}
    return ["study", str(path), *overrides(keys | (settings or {}))]


def _fork_and_wait(command, variables, output):
    """Stands in for `start`. A forked process does not have to import torch."""
    result = forked(run_module, *command, environment=variables)
    output.write(result.stderr.encode())
    return SimpleNamespace(poll=lambda: result.statuses[0], wait=lambda: result.statuses[0])


STARTS = [pytest.param(_fork_and_wait, id="forked"), pytest.param(pool.start, id="real", marks=pytest.mark.slow)]


@pytest.mark.parametrize("start", STARTS)
def test_a_study_trains_evaluates_and_compares_and_then_has_nothing_to_do(start, did, data, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "start", start)
    command = [*command_for(TWO_RUNS, data, folder := tmp_path / "a b$c"), "--jobs", "2"]
    first = did(*command)
    again = did(*command)
    assert (again.out, again.err.count("steps, done")) == (first.out, 2)
    assert (folder / "comparison.html").read_text().count("<svg") == 5
    assert "the best of masked-seed0" in again.out

    train(tmp_path / "alone", data, {"data.mode": "fixed"})
    assert_identical_runs(folder / "did-seed0", tmp_path / "alone")
    tables = json.loads(did("compare", folder, "--json", "--out", tmp_path / "page").out)
    assert [(row["run"], row["steps"]) for row in tables["samples"][:4]] == [
        (run, n) for run in ("did-seed0", "masked-seed0") for n in (2, 5)
    ]
    assert {row["options"] for row in tables["samples"][:4]} == {"grid=adaptive"}
    assert tables["samples"][0]["network_calls"] > tables["samples"][2]["network_calls"] == 2
    assert did(*command, "study.sample_steps=2,9", "--dry-run").err.count("to evaluate") == 2
    assert "other settings: optimizer.lr was" in did(*command, "optimizer.lr=1", status=2).err


@pytest.mark.slow
def test_a_study_that_is_stopped_saves_and_resumes(data, tmp_path):
    folder = tmp_path / "study"
    settings = {"train.steps": 150, "study.samples": 0, "parallel.processes": 2}
    command = command_for("runs:\n  a:\n  b: {objective.name: ilm}", data, folder, settings)

    def stop(processes):
        wait_until(lambda: (folder / "a-seed0/metrics.jsonl").exists() and metrics(folder / "a-seed0"))
        os.kill(processes[0].pid, signal.SIGTERM)

    assert forked(main, command, meanwhile=stop).statuses == [128 + signal.SIGTERM]
    assert saved_steps(folder / "a-seed0")[-1] < 150 and not (folder / "b-seed0/train.log").exists()
    resumed = forked(main, command)
    assert (resumed.statuses, resumed.stderr.count("resuming from step")) == ([0], 1)
    assert "from the evaluation" in resumed.stdout


@pytest.mark.slow
def test_a_run_that_fails_does_not_stop_the_others(data, tmp_path):
    text = "study.samples: 0\nruns:\n  a: {kernels.attention: flash-attn}\n  b:"
    result = forked(main, [*command_for(text, data, tmp_path / "study"), "--jobs", "2"])
    assert (result.statuses, result.stdout) == ([2], "")
    assert "failed with status 2: error: kernels.attention" in result.stderr
    assert "b-seed0" in (tmp_path / "study/comparison.html").read_text()
