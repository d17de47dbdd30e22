"""`--out` and `--html` replace nothing that matters, and write what their names say."""

import bz2
import gzip
import json
import lzma
import shutil

import pytest

from did_megatron.data_pipeline.files import replace_text
from did_megatron.data_pipeline.readers import zstd
from helpers import ROOT, contents, write_records

QUICK = ["--steps", 2, "--seed", 0]


@pytest.fixture
def here(run_copy, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "orders").mkdir()
    for name in ("a", "b"):
        write_records(tmp_path / "orders" / f"{name}.jsonl", [{"prompt": name, "completion": "c"}])
    (tmp_path / "link.jsonl").symlink_to("orders/a.jsonl")
    shutil.copytree(data, "data")
    shutil.copytree(ROOT / "tests/released/v2/export", "export")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sample copy --prompts orders/*.jsonl --out orders/b.jsonl", "would replace the input"),
        ("sample copy --prompts orders --out link.jsonl", "would replace the input"),
        ("sample copy --prompts orders/a.jsonl --html orders/a.jsonl", "would replace the input"),
        ("sample copy --out same --html same", "or another output"),
        ("score copy orders --out orders/../orders/a.jsonl", "would replace the input"),
        ("score copy orders --out copy/metrics.jsonl", "a file of the run"),
        ("sample copy --out copy/checkpoints/step-00000006/checkpoint.json", "a file of the run"),
        ("sample copy --html copy/train.log", "a file of the run"),
        ("sample export --out export/config.json", "a file of the run, model or data"),
        ("sample copy --out data/manifest.json", "a file of the run, model or data"),
        ("compare copy --out copy/resolved-recipe.yaml", "a file of the run"),
        ("score copy orders --out scores.csv", "has the ending .csv"),
        ("score copy orders --out scores.parquet.gz", "has the ending .parquet"),
        ("sample copy --html page.pdf", "has the ending .pdf"),
        ("prepare orders --out s3://bakery/data", "must be a local path"),
        ("tokenizer orders --vocab-size 257 --out gs://bakery/data", "must be a local path"),
        ("export copy --out hf://bakery/model", "must be a local path"),
        ("eval copy --data data --out s3://bakery/results", "must be a local path"),
    ],
)
def test_an_output_is_refused_and_nothing_changes(did, here, command, message):
    before = contents(here), sorted(here.iterdir())
    assert message in did(*command.split(), status=2).err
    assert (contents(here), sorted(here.iterdir())) == before


def test_samples_may_be_saved_again_in_a_run_and_compressed(did, here):
    for _ in range(2):
        did("sample", "copy", *QUICK, "--out", "copy/samples.jsonl", "--html", "copy/samples.html")
    for suffix, module in {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}.items():
        did("sample", "copy", *QUICK, "--out", f"samples.jsonl.{suffix}")
        assert (
            module.decompress((here / f"samples.jsonl.{suffix}").read_bytes())
            == (here / "copy/samples.jsonl").read_bytes()
        )


def test_a_folder_or_a_file_with_no_ending_is_read_as_records(did, here):
    shutil.copy("orders/a.jsonl", "plain")
    for name, prompts in {"orders": "ab", "orders/*": "ab", "plain": "a"}.items():
        for command in (["score", "copy", name, "--draws", 1], ["sample", "copy", "--prompts", name, "--json", *QUICK]):
            assert [json.loads(line)["prompt"] for line in did(*command).out.splitlines()] == list(prompts)


def test_a_models_own_samples_are_scored(did, here, causal_lm):
    model = causal_lm("gpt2").folder
    did("sample", model, "--prompts", "orders", "--seed", 0, "--out", "samples.jsonl")
    samples = [json.loads(line) for line in (here / "samples.jsonl").read_text().splitlines()]
    scores = [json.loads(line) for line in did("score", model, "samples.jsonl").out.splitlines()]
    assert any("\ufffd" in sample["text"] and len(sample["tokens"]) == 63 for sample in samples)
    assert [score["log_prob"] < 0 for score in scores] == [True, True]
    write_records(here / "edited.jsonl", [sample | {"completion": "long " * 64} for sample in samples])
    assert "hold at most 63" in did("score", model, "edited.jsonl", status=2).err


def test_a_failed_write_leaves_no_partial_file(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        replace_text(tmp_path / "folder", "text")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
