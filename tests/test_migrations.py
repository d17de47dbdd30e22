"""Stored recipes outlive the keys that they were written with."""

import json

import pytest

from did_megatron.checkpoints.store import Checkpoint
from did_megatron.errors import InputError
from did_megatron.recipes.loading import default_keys
from helpers import ROOT, start_of, write_index

V1 = ROOT / "tests" / "released" / "v1"
# Each key that a stored recipe may lack, and the value under which its run goes on as it did.
ADDED = {
    "log.profile_steps": (),
    "kernels.check": True,
    "kernels.products": "auto",
    "kernels.fp8": False,
    "run.branch_from": None,
    "run.check_memory": True,
    "data.new_mix": False,
    "data.skip_steps": (),
    "optimizer.name": "adamw",
    "train.callbacks": (),
    "train.batch_ramp": 0,
    "model.kv_heads": None,
    "model.head_dim": None,
    "model.attention_bias": "none",
    "model.qk_norm": False,
    "model.norm_eps": 1e-5,
    "model.tanh_gelu": False,
    "model.tied_embeddings": False,
    "model.rope_base": 10_000.0,
    "model.rope_scaling": (),
    "model.learned_positions": None,
    "model.short_conv": False,
    "model.norm_bias": None,
    "model.base_width": None,
    "model.head_bias": False,
    "objective.absolute_rates": None,
    "log.layers_every": 200,
    "checkpoint.mirror": None,
    "objective.prior_length": None,
    "objective.right_token": None,
    "objective.shift": None,
    "objective.length_fraction": None,
    "objective.spans": None,
    "objective.neighbour_gates": None,
    "objective.block": None,
    "objective.lean": None,
    "objective.block_draws": 1,
    "objective.next_token_weight": 0.5,
    "eval.sample_grid": "uniform",
}


def respell(path, change):
    content = json.loads(path.read_text())
    change(content)
    write_index(path, content)


def test_each_key_is_released_or_listed_as_added():
    stored = json.loads((V1 / "checkpoint/checkpoint.json").read_text())["recipe"]
    released = [f"{section}.{leaf}" for section in stored for leaf in stored[section]]
    assert sorted([*released, *ADDED]) == sorted(default_keys())


def test_an_older_run_keeps_its_behaviour_whatever_the_defaults_become():
    """If a default changes, this fails until checkpoints/migrations.py gives older files the earlier value."""
    defaults = {key: field.default for key, field in default_keys().items()}
    opened = defaults | Checkpoint.at(V1 / "checkpoint").info.recipe.flat()
    assert {key: opened[key] for key in ADDED} == ADDED


def test_a_stored_key_that_we_do_not_know_is_refused_by_name(run_copy, data):
    respell(
        run_copy / "checkpoints/step-00000006/checkpoint.json", lambda index: index["recipe"]["model"].update(depth=2)
    )
    with pytest.raises(InputError, match=r"model\.depth"):
        start_of(run_copy, data)


def test_a_later_version_is_refused_and_left_where_it_is(run_copy, data):
    respell(run_copy / "checkpoints/step-00000006/checkpoint.json", lambda content: content.update(version=3))
    with pytest.raises(InputError, match=r"version 3.*upgrade it"):
        start_of(run_copy, data)
