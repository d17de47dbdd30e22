"""Jobs that make no sense are warned of, and those that cannot run are refused."""

import re

import pytest

from helpers import prepared, train


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("corpus") / "shards", ["a" * 2047] * 600)


@pytest.fixture
def warnings(did, corpus, tmp_path):
    def run(*keys, recipe="1.1b", status=0):
        common = [f"data.train={corpus}", f"run.dir={tmp_path}", "train.steps=9", "--cluster", "eight-nodes"]
        return did("submit", recipe, *common, *keys, "--dry-run", status=status).err.splitlines()

    return run


def test_the_shipped_job_has_none(warnings):
    assert warnings() == warnings("cluster.gpu_memory=79") == []


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("cluster.nodes=1 train.micro_batch_tokens=1000000 kernels.compile=false", "more than an 80 GiB GPU has"),
        ("model.heads=16 parallel.tp=16", "parallel.tp=16 does not fit nodes of 8 GPUs"),
        ("parallel.tp=2 cluster.gpus=3", "parallel.tp=2 does not fit nodes of 3 GPUs"),
        ("cluster.nodes=64", "512 data-parallel ranks share a batch of 256 sequences, so 256 of them are idle"),
        ("train.tokens=1228800000", "makes 1,000 epochs of"),
        ("train.batch_size=60000 train.steps=1 parallel.zero=2", "60,000 sequences, for which every rank takes"),
    ],
)
def test_each_is_one_warning(keys, expected, warnings):
    lines = warnings(*keys.split())
    (line,) = (line for line in lines if "epochs of" in expected or "may overfit" not in line)  # the corpus is small
    assert line.startswith("warning: ")
    assert expected in line


def test_a_small_source_of_a_mix_is_counted_by_itself(warnings, corpus, data):
    (line,) = warnings(f"data.train=1:{corpus},1:{data}")
    assert f"epochs of {data}" in line


def test_memory_is_refused_only_far_past_a_card_of_known_size(warnings):
    need = int(re.search(r"needs about (\d+) GiB", warnings("cluster.gpu_memory=1", status=2)[0])[1])
    assert warnings(f"cluster.gpu_memory={need / 1.3}")[0].startswith("warning: the run needs about")
    assert "run.check_memory=false" in warnings(f"cluster.gpu_memory={need / 1.7}", status=2)[0]
    assert warnings("cluster.gpu_memory=1", "run.check_memory=false")[0].startswith("warning: the run needs about")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"train.batch_size": 10**9}, "train.batch_size makes a batch of 1,000,000,000 sequences"),
        ({"train.batch_tokens": 10**13}, "train.batch_tokens makes"),
        ({"eval.sequences": 10**11}, "eval.sequences makes"),
        ({"model.width": 10**6}, "the model has 24,"),
        ({"train.tokens": 1e300}, "more steps than can be counted"),
    ],
)
def test_train_refuses_what_this_machine_cannot_hold(keys, cause, data, tmp_path):
    (line,) = train(tmp_path, data, keys | {"data.valid": data}, status=2).stderr.splitlines()
    assert cause in line


def test_so_does_its_launcher(did, data):
    assert (
        "parallel.processes=1000000"
        in did("train", "tiny", f"data.train={data}", "parallel.processes=1000000", status=2).err
    )


def test_train_gives_the_same_warnings(data, tmp_path):
    log = train(tmp_path, data, {"train.batch_size": 1, "train.steps": 1}, ranks=2).stderr
    assert log.count("warning: 2 data-parallel ranks share a batch of 1 ") == 1
    assert "2 data-parallel ranks" in (tmp_path / "train.log").read_text()
