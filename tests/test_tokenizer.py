import json
import shutil

import pytest
import tokenizers

from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.tokenizer import Tokenizer
from helpers import ROOT, train, write_jsonl

TEXTS = ["Café ☕ <|endoftext|> [SEP] </s>", "", "two\nlines and\r\nmore", "two lines and more " * 9]
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


def save_tokenizer(path, specials):
    """With every setting that must not be applied."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXTS[-1:], vocab_size=270, special_tokens=specials, show_progress=False)
    plain = tokenizer.encode(TEXTS[-1]).ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=500)
    tokenizer.model.dropout = 0.5
    tokenizer.save(str(path))
    return tokenizer.get_vocab_size(), plain


@pytest.mark.parametrize(
    ("specials", "bos", "separator"),
    [
        (["<|endoftext|>"], 0, 0),
        (["[PAD]", "[CLS]", "[SEP]"], 1, 2),
        (["<unk>", "<s>", "</s>"], 1, 2),
        (["<|begin_of_text|>", "<|end_of_text|>"], 0, 1),
        ([], None, None),
    ],
)
def test_hugging_face_tokenizers(documents_of, tmp_path, specials, bos, separator):
    size, plain = save_tokenizer(tmp_path / "mine.json", specials)
    assert documents_of("a.jsonl", JSONL, "--tokenizer", tmp_path / "mine.json") == TEXTS
    (tmp_path / "mine.json").unlink()
    dataset = Dataset(tmp_path / "out")
    info, documents = dataset.tokenizer.info, dataset.read(dataset.manifest.shards[0]).documents
    assert (info.bos, info.separator, info.vocab_size) == (
        (bos, separator, size) if specials else (size, size, size + 1)
    )
    assert info.separator not in documents.tokens
    assert documents[3].tolist() == plain


def test_a_special_token_in_the_models_own_vocabulary_stays_text(tmp_path):
    pieces = [("<unk>", 0), ("</s>", 0), *((character, -5) for character in "a</s>")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    backend.add_special_tokens(["<unk>", "</s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    encoded = Tokenizer.named(str(tmp_path)).encode(["a</s>", "?a"])
    assert (encoded[0].tolist(), encoded[1].tolist()) == ([2, 3, 4, 5, 6], [0, 2])


def test_the_bytes_of_tokens_that_hold_part_of_a_character(tmp_path):
    save_tokenizer(tmp_path / "tokenizer.json", [])
    for tokenizer in map(Tokenizer.named, ["bytes", str(tmp_path)]):
        tokens = tokenizer.byte_tokens("a☕".encode())
        assert tokens == tokenizer.encode(["a☕"]).tokens.tolist()
        assert b"".join(map(tokenizer.token_bytes, tokens)) == " ☕".encode()


def test_ids_past_16_bits(documents_of, tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{index}": index for index in range(70_000)}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.save(str(tmp_path / "tokenizer.json"))
    assert documents_of("a.txt", b"w1 w65536 w69999", "--tokenizer", tmp_path) == ["w1 w65536 w69999"]


@pytest.mark.slow
def test_a_run_keeps_its_tokenizer_and_refuses_another(documents_of, did, data, tmp_path):
    save_tokenizer(tmp_path / "mine.json", ["<s>", "</s>"])
    documents_of("a.jsonl", JSONL, "--tokenizer", tmp_path / "mine.json")
    run, ours = tmp_path / "run", tmp_path / "out"
    assert "data.valid was prepared with the tokenizer bytes" in train(run, ours, {"data.valid": data}, status=2).stderr
    assert f"{data} was prepared with the tokenizer bytes" in train(run, f"1:{ours},1:{data}", status=2).stderr
    train(run, ours, {"train.steps": 1})
    assert "another tokenizer" in train(run, data, status=2).stderr
    fingerprint = Dataset(ours).fingerprint
    for path in (tmp_path / "mine.json", ours / "tokenizer.json"):
        path.unlink()
    did("prepare", tmp_path / "a.jsonl", "--out", tmp_path / "more", "--tokenizer", run)
    assert Dataset(tmp_path / "more").fingerprint == fingerprint
    assert json.loads(did("sample", run, "-n", 1, "--prompt", "two", "--json").out)["text"].startswith("two")


@pytest.mark.parametrize("name", ["run", "run/checkpoints/step-00000040", "export", "shards"])
def test_a_folder_whose_tokenizer_is_bytes(documents_of, tmp_path, name):
    released = shutil.copytree(ROOT / "tests/released/v1", tmp_path / "v1")
    shutil.copytree(released / "checkpoint", released / "run/checkpoints/step-00000040")
    assert documents_of("a.jsonl", JSONL, "--tokenizer", released / name) == TEXTS
    assert Dataset(tmp_path / "out").tokenizer.info == Tokenizer.named("bytes").info


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.jsonl", "is not a Hugging Face"),
        ("gone.json", "no such file"),
        (".", "has no tokenizer.json"),
        ("no/such", "Hub gave none"),
    ],
)
def test_a_bad_tokenizer_is_named(did, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    assert message in did("prepare", "a.jsonl", "--out", "out", "--tokenizer", name, status=2).err
