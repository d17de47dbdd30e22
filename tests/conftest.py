import functools
import json
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from causal_lms import save_model
from did_megatron.launchers.cli import main
from did_megatron.launchers.demo_text import sentences
from helpers import ROOT, prepared, train

# Tests reach no hub and no tracking server but their own.
os.environ |= {"HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Tests run side by side, and idle OpenMP threads would spin on each other's cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Where the fork server finds preload.py.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests")]))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A few sentences as bytes: few enough that short runs pass an epoch's end."""
    return prepared(tmp_path_factory.mktemp("data") / "shards", sentences()[:6])


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, data):
    """Six steps with checkpoints at 2, 4 and 6. Tests that change it take a copy."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    train(folder, data, {"checkpoint.every": 2, "data.valid": data})
    return folder


@pytest.fixture(scope="session")
def causal_lm(tmp_path_factory):
    """A family's small model: its `folder`, and transformers' own `model`."""

    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        return SimpleNamespace(folder=folder, model=save_model(folder, family, saving={"max_shard_size": "40KB"}))

    return make


@pytest.fixture(scope="session")
def words(tmp_path_factory, causal_lm):
    """A few sentences, under those models' tokenizer."""
    return prepared(tmp_path_factory.mktemp("words") / "shards", sentences()[:6], causal_lm("gpt2").folder)


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy")


@pytest.fixture
def did(capsys):
    """Runs a command that does not train, in this process."""

    def run(*arguments, status=0):
        returned = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert returned == status, output.err
        return SimpleNamespace(out=output.out, err=output.err)

    return run


@pytest.fixture
def dumped(did):
    """Each document of a prepared folder, by `did inspect --dump`."""
    return lambda folder: [json.loads(line)["text"] for line in did("inspect", folder, "--dump").out.splitlines()]


@pytest.fixture
def documents_of(did, dumped, tmp_path):
    """Saves a file, prepares it into `out`, and reads it back."""

    def run(name, content, *options):
        (tmp_path / name).write_bytes(content)
        did("prepare", tmp_path / name, "--out", tmp_path / "out", *options)
        return dumped(tmp_path / "out")

    return run
