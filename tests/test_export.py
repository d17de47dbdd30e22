import json
import shutil
from functools import partial

import huggingface_hub
import pytest
import tokenizers

import did_megatron
from helpers import assert_near, contents, saved, train, write_jsonl


@pytest.fixture
def export(did, finished_run, tmp_path):
    did("export", finished_run, "--out", tmp_path / "export")
    return tmp_path / "export"


def samples(model):
    return did_megatron.load(model, device="cpu").generate(4, steps=8, seed=0)


def test_an_export_stands_alone_and_names_no_path(did, tmp_path):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(["the cat sat"] * 3, vocab_size=262, show_progress=False)
    (tmp_path / "work").mkdir()
    tokenizer.save(str(definition := tmp_path / "work/mine.json"))
    text = write_jsonl(tmp_path / "work/a.jsonl", ["the cat sat on the mat"] * 9)
    did("prepare", text, "--out", tmp_path / "work/data", "--tokenizer", definition)
    train(run := tmp_path / "work/run", tmp_path / "work/data", {"data.mode": "fixed", "train.precision": "bf16"})
    did("export", run, "--out", out := tmp_path / "out")
    expected = samples(run), did_megatron.load(run).score("the mat", draws=4)
    shutil.rmtree(tmp_path / "work")

    assert (samples(out), did_megatron.load(out).score("the mat", draws=4)) == expected
    assert sorted(contents(out)) == ["README.md", "config.json", "model.safetensors", "tokenizer.json"]
    assert not any(tmp_path.name.encode() in content for content in contents(out).values())
    assert huggingface_hub.ModelCard.load(out / "README.md").data.pipeline_tag == "text-generation"


def test_a_new_model_is_sampled_on_the_adaptive_grid(did, export, finished_run):
    for model in (finished_run, export):
        generate = partial(did_megatron.load(model, device="cpu").generate, 4, steps=3, seed=0)
        assert generate() == generate(grid="adaptive") != generate(grid="uniform")
    report = json.loads(did("eval", export, "--samples", 4, "--steps", 3, "--judge", "none", "--json").out)
    assert (report["sampling_grid"], report["samples"]["network_calls"] > 3) == ("adaptive", True)


def test_a_run_starts_from_an_export(export, finished_run, data, tmp_path):
    train(tmp_path / "run", data, {"run.init_from": export, "train.steps": 1, "optimizer.lr": 1e-12})
    assert_near(saved(tmp_path / "run", "weights"), saved(finished_run, "ema"), 1e-6)


def test_a_hub_name_opens(export, finished_run, tmp_path, monkeypatch):
    """From the client's own cache, with the network off."""
    repository, commit = tmp_path / "hub/models--someone--model", "a" * 40
    shutil.copytree(export, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    for revision in ("main", "v1"):
        (repository / "refs" / revision).write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    assert samples("someone/model") == samples("someone/model@v1") == samples(finished_run)
    with pytest.raises(ValueError, match="does not exist here, and the Hub gave no config"):
        samples("someone/other")
    for path in ("hub/typo", "runs/typo"):
        with pytest.raises(ValueError, match=f"^{path} does not exist$"):
            samples(path)


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("model.safetensors", lambda content: content[:-9], "model.safetensors is damaged: it has"),
        ("model.safetensors", lambda content: content[:-4] + b"four", "its checksum has changed"),
        ("config.json", lambda content: content[:99], "config.json is damaged"),
        (
            "config.json",
            lambda _: json.dumps({"architecture": "gpt2"}).encode(),
            "not in the format 'did-megatron export'",
        ),
        ("config.json", lambda content: content.replace(b'"version": 1', b'"version": 2'), "upgrade it"),
    ],
)
def test_a_cut_or_foreign_file_is_refused(did, export, tmp_path, name, spoil, message):
    (export / name).write_bytes(spoil((export / name).read_bytes()))
    assert message in did("sample", export, status=2).err
    assert message in did("export", export, "--out", tmp_path / "again", status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


def test_an_export_replaces_nothing_and_keeps_its_kind_of_weights(did, export, finished_run, tmp_path):
    before = contents(export)
    assert "is in use" in did("export", finished_run, "--out", export, "--weights", "raw", status=2).err
    assert contents(export) == before
    assert "has no raw weights" in did("sample", export, "--weights", "raw", status=2).err
    did("export", finished_run, "--out", tmp_path / "raw", "--weights", "raw")
    raw = did_megatron.load(finished_run, weights="raw").score("The")
    assert did_megatron.load(tmp_path / "raw").score("The") == raw != did_megatron.load(export).score("The")
