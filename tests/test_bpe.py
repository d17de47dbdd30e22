"""`did tokenizer`, against the library's own byte-level BPE and transformers."""

import gzip
import json

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.launchers.demo_text import sentences
from helpers import contents, write_jsonl

TEXTS = sentences()[:200]
UNSEEN = ["Café ☕ <|endoftext|>", " two\nlines and\r\nmore\x00 ", "日本語"]


@pytest.fixture
def fit(did, tmp_path):
    def run(*arguments, size=400, out="bpe", status=0):
        return did("tokenizer", *arguments, "--vocab-size", size, "--out", tmp_path / out, status=status)

    write_jsonl(tmp_path / "text.jsonl", TEXTS)
    return run


def test_it_is_the_librarys_bpe_and_prepare_takes_it(fit, did, dumped, tmp_path):
    printed = fit(tmp_path / "text.jsonl").out
    plain = tokenizers.ByteLevelBPETokenizer()
    plain.train_from_iterator(TEXTS, 400, 0, False, ["<|endoftext|>"])
    expected = [plain.encode(text).ids for text in TEXTS]
    assert PreTrainedTokenizerFast.from_pretrained(tmp_path / "bpe")(TEXTS).input_ids == expected
    assert "400 ids, from 200 documents" in printed
    assert f"{len(''.join(TEXTS).encode()) / sum(map(len, expected)):.2f} bytes a token" in printed

    write_jsonl(tmp_path / "unseen.jsonl", UNSEEN)
    did("prepare", tmp_path / "unseen.jsonl", "--tokenizer", tmp_path / "bpe", "--out", tmp_path / "shards")
    info = Dataset(tmp_path / "shards").tokenizer.info
    assert (info.vocab_size, info.bos, info.separator) == (400, 0, 0)
    assert dumped(tmp_path / "shards") == UNSEEN


def test_the_same_text_in_another_form_gives_the_same_file(fit, tmp_path):
    pairs = [json.dumps({"q": q, "a": a}) for q, a in zip(TEXTS[::2], TEXTS[1::2], strict=True)]
    (tmp_path / "pairs.jsonl.gz").write_bytes(gzip.compress("\r\n".join(["{}", *reversed(pairs)]).encode()))
    fit(tmp_path / "text.jsonl")
    flags = "--prompt-field", "q", "--response-field", "a", "--skip-bad-records"
    assert "skipped 1 bad record" in fit(tmp_path / "pairs.jsonl.gz", *flags, out="again").err
    assert contents(tmp_path / "again") == contents(tmp_path / "bpe")


def test_a_text_that_is_one_word_gives_short_tokens_and_a_warning(fit, tmp_path):
    (tmp_path / "word.txt").write_text("a" * 300_000)
    assert "too few different words for 400 ids" in fit(tmp_path / "word.txt").err
    tokenizer = Tokenizer.named(str(tmp_path / "bpe"))
    assert max(len(tokenizer.decode([token])) for token in range(tokenizer.info.vocab_size)) == 128


@pytest.mark.parametrize(
    ("content", "size", "message"),
    [
        ('{"text": "a"}', 256, "--vocab-size must be from 257"),
        ('{"text": "a"}', 10**12, "to 1,048,576"),
        ('{"text": ""}', 300, "no text in"),
        ('{"text": "a"}\n{"text": 3}', 300, "line 2"),
    ],
)
def test_bad_input_writes_no_tokenizer(content, size, message, fit, tmp_path):
    (tmp_path / "bad.jsonl").write_text(content)
    assert message in fit(tmp_path / "bad.jsonl", size=size, status=2).err
    assert not list(tmp_path.glob("bpe/*"))


def test_a_tokenizer_is_never_overwritten(fit, tmp_path):
    fit(tmp_path / "text.jsonl")
    before = contents(tmp_path / "bpe")
    assert "not an empty folder" in fit(tmp_path / "text.jsonl", size=300, status=2).err
    assert contents(tmp_path / "bpe") == before
