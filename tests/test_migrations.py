"""Stored recipes outlive the keys that they were written with."""

import json
import shutil

import pytest

import did_megatron
from did_megatron.checkpoints.store import Checkpoint
from did_megatron.errors import InputError
from did_megatron.recipes import migrations
from did_megatron.recipes.loading import default_keys, load_recipe
from helpers import ROOT, start_of, write_index

V1 = ROOT / "tests" / "released" / "v1"


def respell(path, change):
    content = json.loads(path.read_text())
    change(content)
    write_index(path, content)


def test_each_key_is_released_renamed_or_listed_as_added():
    """A key that is added, renamed or removed fails here until recipes/migrations.py knows of it."""
    stored = json.loads((V1 / "checkpoint/checkpoint.json").read_text())["recipe"]
    released = [migrations.todays_name(f"{section}.{leaf}") for section in stored for leaf in stored[section]]
    assert sorted([*released, *migrations.ADDED]) == sorted(default_keys())


def test_an_older_run_takes_the_listed_value_and_not_the_default(monkeypatch):
    monkeypatch.setitem(migrations.ADDED, "kernels.check", False)
    assert Checkpoint.at(V1 / "checkpoint").info.recipe.kernels.check is False


def test_a_renamed_key_opens_wherever_it_is_stored(run_copy, data, tmp_path, monkeypatch):
    def as_it_was(recipe):
        recipe["model"]["depth"] = recipe["model"].pop("layers")

    export = shutil.copytree(V1 / "export", tmp_path / "export")
    respell(export / "config.json", as_it_was)
    respell(run_copy / "checkpoints/step-00000006/checkpoint.json", lambda content: as_it_was(content["recipe"]))
    resolved = run_copy / "resolved-recipe.yaml"
    resolved.write_text(resolved.read_text().replace("  layers:", "  depth:"))
    with pytest.raises(InputError, match=r"model\.depth"):
        start_of(run_copy, data)

    monkeypatch.setitem(migrations.RENAMED, "model.depth", "model.layers")
    assert start_of(run_copy, data).step == 6
    assert load_recipe(str(resolved)).model.layers == 2
    assert load_recipe(str(resolved), ["model.depth=5"]).model.layers == 5
    assert did_megatron.load(export).generate(seed=0) == did_megatron.load(V1 / "export").generate(seed=0)


def test_a_later_version_is_refused_and_left_where_it_is(run_copy, data):
    respell(run_copy / "checkpoints/step-00000006/checkpoint.json", lambda content: content.update(version=3))
    with pytest.raises(InputError, match=r"version 3.*upgrade it"):
        start_of(run_copy, data)
