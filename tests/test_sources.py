"""Folders, globs and Hugging Face datasets. A local dataset folder stands for the Hub."""

import os
from pathlib import Path

import datasets
import fsspec
import pytest

from helpers import write_jsonl


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")


@pytest.fixture
def corpus():
    for name in ("b/2.txt", "b/10.TXT", "a.md", "c.txt", ".git/x.txt", "b/._2.txt", "README.md", "picture.png"):
        path = Path("corpus", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.stem)


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["corpus"], ["a", "10", "2", "c"]),
        (["corpus/**"], ["a", "10", "2", "c"]),
        (["corpus/**/*.txt"], ["2", "c"]),
        (["corpus/c.txt", "corpus/README.md", "corpus/b"], ["c", "README", "10", "2"]),
    ],
)
def test_inputs_keep_their_order_and_each_is_sorted(did, dumped, corpus, inputs, expected):
    did("prepare", *inputs, "--out", "out")
    assert dumped("out") == expected


def test_what_is_left_out_or_repeated_is_said(did, dumped, corpus):
    did("prepare", "corpus/a.md", "--out", "corpus/earlier")
    Path("corpus/b/loop").symlink_to("..")
    said = did("prepare", "corpus", "--out", "out", "./corpus/c.txt").err
    assert "left out of corpus: README.md, b/loop, earlier and 1 more" in said
    assert "named more than once, and read each time: corpus/c.txt" in said
    assert dumped("out") == ["a", "10", "2", "c", "c"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["corpus", "gone.jsonl"], "gone.jsonl: no such file"),
        (["corpus/*.csv"], "no such file"),
        ([""], "no such file"),
        (["allenai/c4"], "write hf:allenai/c4"),
        (["empty"], "no documents in empty"),
        (["pipe.txt"], "not an ordinary file"),
        (["corpus", "--split", "test"], "write its name as hf:NAME"),
        (["hf:no/such"], "hf:no/such: "),
    ],
)
def test_inputs_that_are_refused(did, corpus, arguments, message):
    Path("empty").mkdir()
    os.mkfifo("pipe.txt")
    assert message in did("prepare", *arguments, "--out", "out", status=2).err


CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/train-*}
  - {split: test, path: en/test-*}
- config_name: fr
  data_files:
  - {split: train, path: fr/*}
---
"""


def test_a_hugging_face_dataset_by_config_and_split(did, dumped):
    for name, texts in {"en/train-0": ["a", "b"], "en/train-1": ["c"], "en/test-0": ["d"], "fr/0": ["é"]}.items():
        datasets.Dataset.from_dict({"text": texts}).to_parquet(f"hub/{name}.parquet")
    Path("hub/README.md").write_text(CARD)
    for config, split in (("en", "train"), ("en", "test"), ("fr", "train")):
        did("prepare", "hf:hub", "--config", config, "--split", split, "--out", config + split)
        assert dumped(config + split) == list(datasets.load_dataset("hub", config, split=split)["text"])
    assert "['en', 'fr'] (see --config)" in did("prepare", "hf:hub", "--out", "out", status=2).err
    assert "one of ['train']" in did("prepare", "hf:hub", "--config", "fr", "--split", "x", "--out", "o", status=2).err
    assert "both training and held-out files" in did("prepare", "hub", "--out", "out").err


def test_a_dataset_of_text_files_has_a_document_on_each_line(did, dumped):
    Path("hub").mkdir()
    Path("hub/train.txt").write_text("a\nb\n")
    did("prepare", "hf:hub", "--out", "out")
    assert dumped("out") == ["a", "b"]


def test_a_dataset_whose_files_are_not_on_disk(did, dumped, monkeypatch):
    fsspec.filesystem("memory").pipe("/hub/train.jsonl", write_jsonl(Path("a"), ["a", "b"]).read_bytes())
    builder = datasets.load_dataset_builder("json", data_files="memory://hub/train.jsonl")
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda name, config: builder)
    did("prepare", "hf:some/name", "--out", "out")
    assert dumped("out") == ["a", "b"]


def test_a_dataset_saved_to_disk(did, dumped):
    splits = {name: datasets.Dataset.from_dict({"text": [name, "b"]}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"text": "cached beside the data"})
    assert "from saved/test, saved/train" in did("prepare", "saved", "--out", "out", status=2).err
    did("prepare", "saved/train", "--out", "out")
    assert dumped("out") == ["train", "b"]
