import json

import numpy as np
import pytest
import tokenizers
import webdataset

from data_pipeline import prepare as preparing
from data_pipeline import readers
from data_pipeline.shards import Dataset
from helpers import train, write_jsonl

TEXTS = ["Café ☕ <|endoftext|>", "", "two\nlines\u2028and\r\nmore", "0012"]
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture
def documents_of(did, tmp_path):
    def run(name, content, *options):
        (tmp_path / name).write_bytes(content)
        did("prepare", tmp_path / name, "--out", tmp_path / "out", *options)
        return [json.loads(line)["text"] for line in did("inspect", tmp_path / "out", "--dump").out.splitlines()]

    return run


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", CLEAN.encode(), []),
        ("a [1] $x*.JSONL", CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"), []),
        ("joined.ndjson", CLEAN.replace("\n", "\n\ufeff").encode(), []),
        ("a.json", CLEAN.rstrip("\n").encode("utf-16"), ["--encoding", "utf-16"]),
        ("a.jsonl", CLEAN.replace('"text"', '"body"').encode(), ["--text-field", "body"]),
    ],
)
def test_jsonl_round_trips_however_it_was_saved(documents_of, name, content, options):
    assert documents_of(name, content, *options) == TEXTS


@pytest.mark.parametrize(
    ("unit", "expected"), [("file", ["a\n b\n \n\nc\n"]), ("line", ["a", " b", "c"]), ("paragraph", ["a\n b", "c"])]
)
def test_plain_text(documents_of, unit, expected):
    assert documents_of("a.txt", "a\r\n b\r\n \r\n\r\nc\r\n".encode("utf-8-sig"), "--text-unit", unit) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: not JSON"),
        ("a.json", b'[{"text": "a"}]', "line 1: expected one JSON object"),
        ("a.jsonl", b'{"body": "a", "id": 1}', "choose one of ['body', 'id'] with --text-field"),
        ("a.jsonl", b'{"text": null}', "must be a string, and is null"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "lone surrogate"),
        ("a.txt", "café".encode("latin-1"), "--encoding"),
        ("a.txt", "cafe".encode("utf-16-le"), "--encoding"),
        ("a.jsonl", b"\n \n", "no documents"),
        ("a.txt", b"", "no documents"),
        ("a.csv", b"text\na", "must end in .jsonl"),
        ("a.txt", b"a" * 101, "line 1: over the limit"),
        ("a.txt", b"a\n" * 51, "--text-unit line"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(did, tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(readers, "MAX_DOCUMENT_CHARACTERS", 100)
    (tmp_path / name).write_bytes(content)
    assert message in did("prepare", tmp_path / name, "--out", tmp_path / "out", status=2).err
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_an_existing_folder_is_never_overwritten(did, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    assert "already exists" in did("prepare", source, "--out", tmp_path, status=2).err
    assert list(tmp_path.iterdir()) == [source]


def test_shards_are_repeatable_and_stock_webdataset_reads_them(did, tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "BLOCK_CHARACTERS", 50)
    monkeypatch.setattr(preparing, "SHARD_TOKENS", 200)
    texts = [f"document {number}" for number in range(100)]
    for out in ("a", "b"):
        did("prepare", write_jsonl(tmp_path / "a.jsonl", texts), "--out", tmp_path / out)
    shards = sorted((tmp_path / "a").glob("*.tar"))
    assert len(shards) > 3
    assert all(path.read_bytes() == (tmp_path / "b" / path.name).read_bytes() for path in (tmp_path / "a").iterdir())

    read = []
    for sample in webdataset.WebDataset([str(path) for path in shards], shardshuffle=False).decode():
        read += [
            bytes(part.tolist()).decode()
            for part in np.split(sample["tokens.npy"], sample["lengths.npy"].cumsum()[:-1])
        ]
    assert read == texts
    assert json.loads(did("inspect", tmp_path / "a", "--json").out) == {"documents": 100, "tokens": len("".join(texts))}


def save_tokenizer(path, specials):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(
        ["two lines and more"] * 9, vocab_size=270, special_tokens=specials, show_progress=False
    )
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=50)
    tokenizer.save(str(path))
    return tokenizer.get_vocab_size()


@pytest.mark.parametrize(
    ("specials", "bos", "separator"),
    [
        (["<|endoftext|>"], 0, 0),
        (["[PAD]", "[CLS]", "[SEP]"], 1, 2),
        (["<unk>", "<s>", "</s>"], 1, 2),
        ([], None, None),
    ],
)
def test_hugging_face_tokenizers(documents_of, tmp_path, specials, bos, separator):
    size = save_tokenizer(tmp_path / "mine.json", specials)
    assert documents_of("a.jsonl", CLEAN.encode(), "--tokenizer", tmp_path / "mine.json") == TEXTS
    (tmp_path / "mine.json").unlink()
    dataset = Dataset(tmp_path / "out")
    info = dataset.tokenizer.info
    assert (info.bos, info.separator, info.vocab_size) == (
        (bos, separator, size) if specials else (size, size, size + 1)
    )
    assert info.separator not in dataset.documents(dataset.manifest.shards[0]).tokens


def test_a_run_keeps_its_tokenizer_and_refuses_another(documents_of, did, data, tmp_path):
    save_tokenizer(tmp_path / "mine.json", ["<s>", "</s>"])
    documents_of("a.jsonl", CLEAN.encode(), "--tokenizer", tmp_path / "mine.json")
    run = tmp_path / "run"
    assert (
        "data.valid was prepared with the tokenizer bytes"
        in train(run, tmp_path / "out", {"data.valid": data}, status=2).stderr
    )
    train(run, tmp_path / "out", {"train.steps": 1})
    assert "another tokenizer" in train(run, data, status=2).stderr
    for path in (tmp_path / "mine.json", tmp_path / "out" / "tokenizer.json"):
        path.unlink()
    assert json.loads(did("sample", run, "-n", 1, "--prompt", "two", "--json").out)["text"].startswith("two")


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.jsonl", "is not a Hugging Face"), ("gone.json", "no such file"), ("no/such", "Hub gave none")],
)
def test_a_bad_tokenizer_is_named(did, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    assert message in did("prepare", "a.jsonl", "--out", "out", "--tokenizer", name, status=2).err
