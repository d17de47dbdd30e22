import json
import shutil
import subprocess
import sys
from functools import partial

import huggingface_hub
import pytest
import tokenizers
from safetensors.torch import load_file

import did_megatron
from did_megatron.checkpoints.exports import WRITER
from did_megatron.checkpoints.tensors import write_tensors
from did_megatron.launchers.cli import main
from helpers import assert_near, contents, evaluate, metrics, saved, train, write_jsonl


@pytest.fixture(scope="module")
def exported(finished_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("exported")
    assert main(["export", str(finished_run), "--out", str(out)]) == 0
    return out


@pytest.fixture
def export(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "export")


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
    original = definition.read_bytes()
    shutil.rmtree(tmp_path / "work")

    assert (samples(out), did_megatron.load(out).score("the mat", draws=4)) == expected
    assert [name for name in sorted(contents(out)) if not name.endswith(".py")] == [
        *(
            "README.md",
            "chat_template.jinja",
            "config.json",
            "curve.png",
            "data_tokenizer.json",
            "generation_config.json",
            "model.safetensors",
        ),
        *("tokenizer.json", "tokenizer_config.json"),
    ]
    did("prepare", write_jsonl(tmp_path / "b.jsonl", ["the mat"]), "--out", tmp_path / "more", "--tokenizer", out)
    assert (tmp_path / "more/tokenizer.json").read_bytes() == original
    assert not any(tmp_path.name.encode() in content for content in contents(out).values())
    assert huggingface_hub.ModelCard.load(out / "README.md").data.pipeline_tag == "text-generation"


def test_a_new_model_is_sampled_on_the_adaptive_grid(did, export, finished_run, tmp_path):
    for model in (finished_run, export):
        generate = partial(did_megatron.load(model, device="cpu").generate, 4, steps=3, seed=0)
        assert generate() == generate(grid="adaptive") != generate(grid="uniform")
    options = "--samples", 4, "--steps", 3, "--judge", "none", "--out", tmp_path / "report", "--json"
    report = json.loads(did("eval", export, *options).out)
    assert (report["sampling_grid"], report["samples"]["network_calls"] > 3) == ("adaptive", True)


def test_the_same_weights_are_exported_as_the_same_bytes(exported, tmp_path):
    path = tmp_path / "model.safetensors"
    for _ in range(16):
        write_tensors(path, load_file(exported / path.name), WRITER)
        assert path.read_bytes() == (exported / path.name).read_bytes()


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


def test_bf16_shards_hold_the_rounded_weights(did, finished_run, tmp_path):
    did("export", finished_run, "--out", out := tmp_path / "out", "--precision", "bf16", "--shard-gb", 3e-5)
    index, files = json.loads((out / "model.safetensors.index.json").read_text()), list(out.glob("*.safetensors"))
    stored = {name: (path.name, tensor) for path in files for name, tensor in load_file(path).items()}
    assert len(files) > 2 and all(sum(x.nbytes for x in load_file(path).values()) <= 30_000 for path in files)
    assert index["weight_map"] == {name: file for name, (file, _) in stored.items()}
    expected = {name: tensor.bfloat16() for name, tensor in saved(finished_run, "ema").items()}
    assert_near({name: tensor for name, (_, tensor) in stored.items()}, expected, 0)
    ours, exact = (did_megatron.load(model).score("The").log_prob for model in (out, finished_run))
    assert ours == pytest.approx(exact, rel=0.01)


def test_loading_runs_no_code_from_the_folder(export, finished_run):
    for path in export.glob("*.py"):
        path.write_text("raise SystemExit('it ran')")
    assert samples(export) == samples(finished_run)


def test_the_card_tells_of_this_model(did, data, tmp_path):
    odd = shutil.copytree(data, tmp_path / "<b>|odd")
    train(run := tmp_path / "run", f"3:{data},1:{odd}", {"data.valid": data, "optimizer.lr": 0.0123})
    report = evaluate(run, "--data", data, "--draws", 1).report
    evaluate(run, "--data", data, "--draws", 1, "--weights", "raw")
    did("export", run, "--out", tmp_path / "out")
    card, last = (tmp_path / "out/README.md").read_text(), metrics(run)[-1]
    for part in (
        "Data: shards (75.0%), &#60;b&#62;&#124;odd (25.0%)",
        "optimizer.lr: 0.0123",
        f"6 steps, {last['clean_tokens']:,} tokens",
        f"validation bound was {last['valid_bound']:.3f}",
        f"| {report['nats_per_token']:.5g} |",
        "(curve.png)",
    ):
        assert part in card
    assert card.count("| perplexity |") == 1


@pytest.mark.slow
def test_sampling_imports_no_library_that_it_does_not_use(export):
    program = "import sys; from did_megatron.launchers.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", program, "sample", export, "--steps", "2", "--json"]
    *lines, modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    slow = {"megatron", "deepspeed", "torch._dynamo", "transformers", "datasets", "mlflow", "matplotlib", "pyarrow"}
    assert (len(lines), slow & set(modules.split())) == (4, set())
