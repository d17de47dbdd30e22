"""`did tokenizer --pattern`, against Python's `re`, RDKit and transformers."""

import re
from types import SimpleNamespace

import pytest
from rdkit import Chem
from transformers import AutoTokenizer

from did_megatron.data_pipeline import patterns
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.exporting.export import _write_tokenizer
from did_megatron.generation.templates import Template
from did_megatron.launchers.tokenizers_by_name import find_tokenizer
from helpers import contents, write_jsonl, write_records

ATOMS = r"\[[^\]]+\]|Br|Cl|."
ONE_GROUP = r"(\[[^\]]+]|Br?|Cl?|N|O|S|P|F|I|b|c|n|o|s|p|\(|\)|\.|=|#|-|\+|\\|\/|:|~|@|\?|>|\*|\$|\%[0-9]{2}|[0-9])"
MOLECULES = ["CCO", "Clc1ccccc1Br", "C[C@@H]([NH3+])C(=O)[O-]", "F/C=C\\F", "C%10CC%10.[Na+]", "N#Cc1cc[nH]c1"]
PROSE = ["one two\nthree  é☕ .", "\n\n two ,\tone\r\n", "x"]


@pytest.fixture
def fit(did, tmp_path):
    def run(pattern, texts, *options, out="atoms", status=0):
        write_jsonl(tmp_path / "text.jsonl", texts)
        arguments = [tmp_path / "text.jsonl", "--pattern", pattern, "--out", tmp_path / out, *options]
        result = did("tokenizer", *arguments, status=status)
        result.tokenizer = None if status else find_tokenizer(str(tmp_path / out))
        return result

    return run


def pieces(tokenizer, text):
    return [tokenizer.token_texts[token] for token in tokenizer.encode([text]).tokens]


@pytest.mark.parametrize(
    ("pattern", "texts"),
    [(ATOMS, MOLECULES), (ONE_GROUP, MOLECULES), ("Cl|Br", MOLECULES), (".", PROSE), (r"(o)(\w+)|(?=t)", PROSE)],
)
def test_the_tokens_are_pythons_matches_and_the_characters_between_them(fit, pattern, texts):
    tokenizer = fit(pattern, texts).tokenizer
    expected = [[match[0] for match in re.finditer(f"{pattern}|(?s:.)", text) if match[0]] for text in texts]
    assert [pieces(tokenizer, text) for text in texts] == expected
    assert tokenizer.info.vocab_size == len(set().union(*expected)) + 2
    assert [tokenizer.decode(tokenizer.encode([text]).tokens.tolist()) for text in texts] == texts


def test_each_atom_is_one_token(fit):
    tokenizer = fit(ATOMS, MOLECULES).tokenizer
    for smiles in MOLECULES:
        atoms = [piece for piece in pieces(tokenizer, smiles) if any(map(str.isalpha, piece))]
        assert len(atoms) == Chem.MolFromSmiles(smiles).GetNumAtoms()


@pytest.mark.parametrize(("pattern", "texts"), [(ATOMS, MOLECULES), (r"\w+|\s+", PROSE)])
def test_transformers_reads_an_exports_tokenizer_alike(fit, tmp_path, pattern, texts):
    tokenizer = fit(pattern, texts).tokenizer
    weights = SimpleNamespace(source_adds_bos=None, recipe=SimpleNamespace(data=SimpleNamespace(seq_len=64)))
    (folder := tmp_path / "export").mkdir()
    _write_tokenizer(tokenizer, weights, folder)
    theirs = AutoTokenizer.from_pretrained(folder)
    rows = theirs(texts).input_ids
    assert rows == [[tokenizer.info.bos, *tokenizer.encode([text]).tokens] for text in texts]
    assert theirs.batch_decode(rows, skip_special_tokens=True) == texts


def test_the_same_text_in_any_order_gives_the_same_file(fit, tmp_path):
    fit(ATOMS, MOLECULES)
    fit(ATOMS, MOLECULES[::-1], out="again")
    assert contents(tmp_path / "again") == contents(tmp_path / "atoms")


def test_a_size_keeps_the_commonest(fit):
    result = fit(".", ["aaaabbbccd"], "--vocab-size", 4)
    assert result.tokenizer.token_texts == ["", "", "a", "b"]
    assert "3 of 10 tokens will be unknown, as the vocabulary lacks 'c', 'd'" in result.err


def test_a_template_keeps_its_atoms(fit):
    tokenizer = fit(ATOMS, MOLECULES).tokenizer
    template = Template.parse("c1ccccc1___C(=O)O___", "___", tokenizer)
    assert list(map(tokenizer.decode, template.tokens)) == ["c1ccccc1", "C(=O)O", ""]
    assert len(template) == 14


def test_a_lacking_token_is_refused_in_given_text(fit):
    tokenizer = fit(ATOMS, MOLECULES).tokenizer
    for template in ("C[Se]___C", "C___[Se]C"):
        with pytest.raises(InputError, match=r"has no token '\[Se\]'"):
            Template.parse(template, "___", tokenizer)
    with pytest.raises(InputError, match="has no token 'I'"):
        tokenizer.encode_pairs([("C", "CI")])
    assert tokenizer.encode_pairs([("C[NH", "3+]")])[1].tolist() == [1]


def test_a_lacking_token_is_counted_in_data(fit, did, tmp_path):
    fit(ATOMS, MOLECULES)
    options = ["--tokenizer", tmp_path / "atoms", "--workers", 1, "--out"]
    write_jsonl(tmp_path / "rare.jsonl", ["C[Se]C", "CCO"])
    assert "1 of 6 tokens are unknown" in did("prepare", tmp_path / "rare.jsonl", *options, tmp_path / "rare").err
    assert "'C' #1 'C'" in did("inspect", tmp_path / "rare").out
    write_records(tmp_path / "other.jsonl", [{"prompt": "MKV", "completion": "LAAG"}])
    assert "--allow-unknown" in did("prepare", tmp_path / "other.jsonl", *options, tmp_path / "other", status=2).err


def test_a_special_token_spelled_out_is_reported_and_never_ends_a_text(fit):
    result = fit(r"\S+", ["a <|endoftext|> <unk>"])
    assert "lacks '<unk>', '<|endoftext|>'" in result.err
    assert result.tokenizer.info.separator not in result.tokenizer.encode(["<|endoftext|>"], allows_unknown=True).tokens
    with pytest.raises(InputError, match="has no token"):
        result.tokenizer.encode(["a <|endoftext|>"])


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("[a", [], "not a regular expression"),
        ("a)|(b", [], "not a regular expression"),
        ("", [], "matches the empty string"),
        ("b*|a", [], "matches the empty string"),
        ("(a+)+b", [], "document 1: its pattern backtracks too much"),
        (".", ["--vocab-size", 2], "must be from 3"),
        (".", [], "more than the limit of 5 ids"),
    ],
)
def test_a_bad_pattern_writes_no_tokenizer(fit, tmp_path, monkeypatch, pattern, options, message):
    monkeypatch.setattr(patterns, "_SIZES", range(3, 6))
    assert message in fit(pattern, ["a" * 60, "xyz"], *options, status=2).err
    assert not list(tmp_path.glob("atoms/*"))


def test_a_size_or_a_pattern_is_needed(did, tmp_path):
    assert "give --vocab-size" in did("tokenizer", "any.txt", "--out", tmp_path, status=2).err


def test_token_texts_are_each_id_decoded(fit, did, tmp_path):
    by_pattern = fit(".", PROSE).tokenizer
    did("tokenizer", tmp_path / "text.jsonl", "--vocab-size", 260, "--out", tmp_path / "bpe")
    for tokenizer in (by_pattern, Tokenizer.named("bytes"), Tokenizer.named(str(tmp_path / "bpe"))):
        assert tokenizer.token_texts == [tokenizer.decode([token]) for token in range(tokenizer.info.vocab_size)]
        assert tokenizer.is_by_pattern == (tokenizer is by_pattern)
