"""Runs that start from another: `run.branch_from` and `run.init_from`, with new mixes and skipped steps."""

import json
import os
import shutil

import pytest
import yaml

from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.stream import Stream
from did_megatron.errors import InputError
from did_megatron.launchers.studies.reading import load_study
from did_megatron.training import loop
from did_megatron.training.inputs import Inputs
from did_megatron.training.origins import resolve_recipe
from did_megatron.training.start import expected_start
from helpers import (
    UNSET,
    as_version_1,
    assert_identical_runs,
    contents,
    curve,
    metrics,
    overrides,
    prepared,
    slow,
    start_of,
    train,
    train_each,
)

NO_SHAPE = dict.fromkeys(("model.layers", "model.width", "model.heads", "model.time_width"), UNSET)
STEP_2 = "checkpoints/step-00000002"


def _print_batches():
    take_step = loop.take_step

    def printing(run, plan):
        clean = plan.corrupted.clean
        texts = [bytes(clean[index][1:].tolist()).decode() for index in range(len(clean))]
        os.write(2, f"batch {json.dumps(texts)}\n".encode())
        return take_step(run, plan)

    loop.take_step = printing


def batches(run, data, settings):
    log = train(run, data, {"eval.samples": 0} | settings, prelude=_print_batches).stderr
    return [json.loads(line[6:]) for line in log.splitlines() if line.startswith("batch ")]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {name: prepared(folder / name, [f"{name}{number:02d}" for number in range(30)]) for name in "abc"}


@pytest.mark.parametrize("key", ["data.new_mix", slow("log.mlflow")])
def test_a_branch_gives_its_sources_curve_and_leaves_it_alone(key, run_copy, finished_run, data, tmp_path):
    before = contents(run_copy)
    branch = tmp_path / "branch"
    keys = NO_SHAPE | {"run.branch_from": run_copy / STEP_2, "data.valid": data, "checkpoint.every": 2}
    log = train(branch, data, keys | {key: True}).stderr
    assert f"branching from {run_copy / STEP_2} at step 2\n{key} was false and is now true\nstep " in log
    assert_identical_runs(branch, finished_run)
    assert contents(run_copy) == before
    assert (branch / ".run-id").read_text() != (run_copy / ".run-id").read_text()

    # Even a branch that was killed before its first interval no longer needs its source.
    shutil.rmtree(run_copy)
    for step in (4, 6):
        shutil.rmtree(branch / f"checkpoints/step-{step:08d}")
    assert "resuming from step 2" in train(branch, data, keys | {"parallel.tp": 2}, ranks=2).stderr
    assert curve(branch) == pytest.approx(curve(finished_run), rel=1e-5)


def test_what_cannot_be_branched_is_refused(did, run_copy, data, tmp_path):
    did("export", run_copy, "--out", tmp_path / "export")
    for keys, message in [
        ({"run.branch_from": tmp_path / "export"}, "is not a checkpoint.*set run.init_from"),
        ({"run.branch_from": tmp_path / "nowhere"}, "does not exist"),
        ({"run.seed": 1}, "cannot branch from .*run.seed was 0"),
        ({"model.width": 16}, "do not fit: model.width was 32"),
        ({"run.init_from": run_copy}, "run.init_from was null"),
        ({"train.steps": 5}, "train.steps is 5 and the run is at step 6"),
        ({"run.dir": run_copy, "run.branch_from": run_copy / STEP_2}, "cannot resume .*choose another run.dir"),
    ]:
        with pytest.raises(InputError, match=message):
            start_of(tmp_path / "branch", data, {"run.branch_from": run_copy} | keys)

    (spoiled := run_copy / STEP_2 / "exp_avg-0000.safetensors").write_bytes(spoiled.read_bytes()[:-4] + b"oops")
    before = contents(run_copy)
    log = train(tmp_path / "branch", data, {"run.branch_from": run_copy / STEP_2}, ranks=2, status=2).stderr
    assert log.count(f"run.branch_from: {spoiled} is damaged") == 1
    assert contents(run_copy) == before


@pytest.mark.parametrize("inherited", ["run.branch_from", "run.init_from"])
@pytest.mark.parametrize("place", ["command", "file", "study's command", "study's run"])
def test_naming_one_origin_clears_the_inherited_other(inherited, place, finished_run, data, tmp_path):
    (named,) = {"run.branch_from", "run.init_from"} - {inherited}
    keys = overrides({"run.dir": tmp_path / "new", "data.train": data})
    line = f"{named}: {finished_run}"
    keys += [f"{named}={finished_run}"] * place.endswith("command")
    (base := tmp_path / "base.yaml").write_text(f"extends: tiny\n{inherited}: {finished_run / STEP_2}")
    (mine := tmp_path / "mine.yaml").write_text(f"extends: base.yaml\n{line}")
    own = line * (place == "study's run")
    (study := tmp_path / "study.yaml").write_text(f"{inherited}: {finished_run / STEP_2}\nruns:\n  a: {{{own}}}")
    if place.startswith("study"):
        recipe = load_study(str(study), keys).entries["a"].recipe
    else:
        recipe = resolve_recipe(str(base if place == "command" else mine), keys)
    start = expected_start(Inputs.open(recipe))
    assert (start.checkpoint or start.weights).folder.name == "step-00000006"
    assert start.step == (6 if named == "run.branch_from" else 0)


def test_init_from_brings_the_shape_once(did, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shape = {"model.width": 36, "model.heads": 3, "model.style": "llama", "model.mlp_width": 30, "data.mode": "fixed"}
    train(source := tmp_path / "source", data, shape | {"train.steps": 1})
    keys = NO_SHAPE | {"run.init_from": source, "train.steps": 1}
    log = train(tuned := tmp_path / "tuned", data, keys).stderr
    assert "step-00000001: the averaged (EMA) ones of step 1\ntheir shape: model.layers=2 model.width=36" in log
    recipes = [yaml.safe_load((run / "resolved-recipe.yaml").read_text()) for run in (source, tuned)]
    assert recipes[0]["model"] == recipes[1]["model"]

    # Three ranks cannot share the recipe's own four heads.
    planned = [
        json.loads(did("plan", "tiny", "parallel.tp=3", "--json", *words).out)
        for words in ([f"run.init_from={source}"], overrides(shape))
    ]
    assert planned[0]["parameters"] == planned[1]["parameters"]
    assert "assuming the recipe's own shape" in did("plan", "gsm8k", "train.steps=1").err
    (tmp_path / "mine.yaml").write_text("extends: tiny\nmodel:\n  layers: 3\n")
    assert "model.layers was 2 and is now 3" in did("plan", "mine.yaml", f"run.init_from={source}", status=2).err

    shutil.rmtree(source)
    keys["train.steps"] = 2
    for spelling in (source, "source", "./source/", "null"):
        start = start_of(tuned, data, keys | {"run.init_from": spelling})
        assert start.notes == ["resuming from step 1", "train.steps was 1 and is now 2"]
        assert start.inputs.recipe.run.init_from == str(source)
    assert "resuming from step 1" in train(tuned, data, keys).stderr
    assert "run.init_from was" in train(tuned, data, keys | {"run.init_from": "nothing"}, status=2).stderr


@pytest.mark.parametrize("released", [slow(False), True])
def test_each_source_goes_on_from_where_it_was_through_new_mixes(released, sources, tmp_path):
    a, b, c = sources.values()
    taken = batches(tmp_path, f"3:{a},1:{b}", {"train.steps": 2})
    if released:
        as_version_1(tmp_path)
    with pytest.raises(InputError, match=r"data\.new_mix=true"):
        start_of(tmp_path, f"1:{a},1:{b}")
    for steps, mix in ((4, f"1:{c},6:{b}"), (5, f"1:{c},6:{b}"), (9, f"1:{b},6:{a}")):
        taken += batches(tmp_path, mix, {"train.steps": steps, "data.new_mix": True})
    assert [sum(text[0] == "b" for text in batch) for batch in taken[2:]] == [6, 6, 6, 1, 1, 1, 1]

    unbroken = Stream(f"3:{a},1:{b}", Cutting("variable", 24), derive_seed(0, "data.train")).take(0, 200)
    unbroken = [bytes(unbroken[index][1:].tolist()).decode() for index in range(200)]
    for name in "ab":
        own = [text for batch in taken for text in batch if text[0] == name]
        assert own == [text for text in unbroken if text[0] == name][: len(own)]


def test_data_that_was_replaced_in_place_is_no_new_mix(sources, tmp_path):
    place = shutil.copytree(sources["a"], tmp_path / "data")
    train(tmp_path / "run", place, {"data.new_mix": True, "train.steps": 1})
    shutil.rmtree(place)
    shutil.copytree(sources["b"], place)
    with pytest.raises(InputError, match="a new mix needs a new name"):
        start_of(tmp_path / "run", place, {"data.new_mix": True})


@pytest.mark.parametrize("batch", [{"train.batch_size": 3}, slow({"train.batch_tokens": 70})])
def test_skipped_steps_batches_are_never_seen(batch, data, tmp_path):
    keys = batch | {"checkpoint.keep_every": 2}
    whole = batches(tmp_path / "whole", data, keys | {"train.steps": 10})
    keys |= {"run.branch_from": tmp_path / "whole" / STEP_2, "data.skip_steps": "4-5,6"}
    seen = batches(tmp_path / "branch", data, keys | {"train.steps": 4}) + batches(tmp_path / "branch", data, keys)
    assert seen == [whole[step - 1] for step in (3, 6, 7, 9)]
    with pytest.raises(InputError, match=r"data\.skip_steps was 4-5,6 .*branch from a checkpoint before step 5"):
        start_of(tmp_path / "branch", data, keys | {"data.skip_steps": "4-5,5,6", "train.steps": 9})


@pytest.mark.parametrize("text", ["0", "5-3", "a", "1-2-3", "1,,2", "1-99999"])
def test_a_bad_range_is_refused(text, data, tmp_path):
    with pytest.raises(InputError, match=r"data\.skip_steps"):
        start_of(tmp_path, data, {"data.skip_steps": text})


@pytest.mark.parametrize("mlflow", [False, slow(True)])
def test_a_mix_is_validated_source_by_source(mlflow, data, sources, tmp_path):
    web, books = (shutil.copytree(sources[name], tmp_path / f"{name} (1)" / "valid") for name in "ab")
    valids = {"mix": f"9:{web},1:{books}", "a (1)": web, "b (1)": books}
    runs = tmp_path / "runs"
    log = train_each(
        (runs / name, data, {"data.valid": valid, "log.mlflow": mlflow and name == "mix"})
        for name, valid in valids.items()
    ).stderr
    assert "warning" not in log
    for name in ("a (1)", "b (1)"):
        alone = metrics(runs / name)[-1]
        for key in ("valid_bound", "valid_stderr"):
            assert metrics(runs / "mix")[-1][f"{key}/{name}/valid"] == alone[key]
        assert f"{alone['valid_bound']:.4f} ± {alone['valid_stderr']:.4f} nats a token on {name}/valid" in log
