import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from data_pipeline.prepare import prepare
from data_pipeline.readers import ReadOptions
from helpers import train, write_jsonl
from launchers.cli import main
from launchers.demo_text import sentences

# Tests reach no hub and no tracking server but their own.
os.environ |= {"HF_HUB_OFFLINE": "1", "MLFLOW_DISABLE_TELEMETRY": "true"}
os.environ.pop("MLFLOW_TRACKING_URI", None)
# Tests run side by side, and idle OpenMP threads would spin on each other's cores.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A few sentences as bytes: few enough that short runs pass an epoch's end."""
    folder = tmp_path_factory.mktemp("data")
    prepare([write_jsonl(folder / "text.jsonl", sentences()[:6])], folder / "shards", "bytes", ReadOptions())
    return folder / "shards"


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, data):
    """Six steps with checkpoints at 2, 4 and 6. Tests that change it take a copy."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    train(folder, data, {"checkpoint.every": 2, "data.valid": data})
    return folder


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
