"""A URL where a local folder is wanted is refused, and nothing is written."""

import json
import shutil

import pytest

import did_megatron
from did_megatron.training.inputs import Inputs
from did_megatron.training.origins import resolve_recipe
from did_megatron.training.start import expected_start
from helpers import write_index

URL = "nowhere://bakery/run"


@pytest.mark.parametrize(
    ("command", "key"),
    [
        *(("train tiny", key) for key in ("run.dir", "data.cache_dir")),
        ("submit tiny --dry-run", "run.dir"),
        ("submit tiny --dry-run --sweep run.seed=0,1", "run.dir"),
        ("submit tiny --dry-run", "data.cache_dir"),
        ("submit tiny --dry-run", "cluster.sbatch.chdir"),
        ("study laptop --dry-run", "run.dir"),
        ("study laptop --dry-run --cluster cpu", "run.dir"),
    ],
)
def test_a_url_is_no_local_folder(command, key, did, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    error = did(*command.split(), f"data.train={data}", "train.steps=1", f"{key}={URL}", status=2).err
    assert f"{key} must be a local folder" in error
    assert list(tmp_path.iterdir()) == []


def test_nor_is_one_that_was_made_a_path(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"run\.dir must be a local folder"):
        did_megatron.fit("tiny", run={"dir": type(tmp_path)(URL)}, data={"train": data}, train={"steps": 1})


def test_a_run_that_was_stored_under_a_url_still_opens_and_resumes(finished_run, did, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(finished_run, tmp_path / URL)
    for path in (folder / "resolved-recipe.yaml", folder / "facts.json"):
        path.write_text(path.read_text().replace(str(finished_run), URL))
    for path in folder.glob("checkpoints/*/checkpoint.json"):
        write_index(path, json.loads(path.read_text().replace(str(finished_run), URL)))
    assert "finished" in did("status", folder).out
    assert did_megatron.load(folder).generate(steps=2, seed=0)
    start = expected_start(Inputs.open(resolve_recipe(f"{URL}/resolved-recipe.yaml", ["train.steps=7"])))
    assert (start.step, start.inputs.folder) == (6, folder)
