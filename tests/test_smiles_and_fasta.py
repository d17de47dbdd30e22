"""The readers of SMILES and FASTA, against RDKit and Biopython."""

import dataclasses
import gzip
import io
import itertools

import pytest
from Bio.SeqIO.FastaIO import SimpleFastaParser
from rdkit import Chem

from did_megatron.data_pipeline import line_ranges, readers
from did_megatron.data_pipeline.dividing import divide
from did_megatron.data_pipeline.documents import Documents
from did_megatron.data_pipeline.readers import ReadOptions
from did_megatron.data_pipeline.rows import read_rows
from did_megatron.data_pipeline.sources import FileShare, FindOptions, find_sources
from did_megatron.errors import InputError

MOLECULES = {"CCO": "ethanol", "Clc1ccccc1Br": "NSC123", "C[C@H]([NH3+])C(=O)[O-]": "7", "F/C=C\\F": "CO", "*C": "R"}
FASTA = ">sp|P1|A first protein\nMKVLAAGIVG\nLLlaq\n\n>empty\n>B > A\nMSTNP KPQRK\nTK-N.T*\n"


@pytest.fixture
def rows(tmp_path):
    def read(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return [row.fields for row in read_rows(str(tmp_path / name), "text", print)]

    return read


@pytest.mark.parametrize("delimiter", [" ", "\t", ","])
@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize("name_header", ["", "Name"])
def test_what_rdkit_writes_is_read_back(rows, delimiter, has_header, name_header):
    with Chem.SmilesWriter(file := io.StringIO(), delimiter, name_header, has_header) as writer:
        for smiles, name in MOLECULES.items():
            writer.write(Chem.MolFromSmiles(f"{smiles} {name}"))
    found = rows("a.smi", file.getvalue())
    assert [row["text"] for row in found] == list(map(Chem.CanonSmiles, MOLECULES))
    assert [row.get("name") for row in found] == [name if name_header else None for name in MOLECULES.values()]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffsmiles zinc_id\r\nCCO a\r\n\r\nCCN b c",
        "# made today\nCanonical_SMILES\tName\nCCO\ta\t\n\t\n  # none\n  CCN   b c \n",
        "smiles id\nCCO a\n\ufeffsmiles id\nCCN b c\n",
        '"smiles";"name"\r"CCO";"a"\r"CCN";"b c"\r',
    ],
)
def test_smiles_as_people_save_them(rows, text):
    assert rows("a.ism", text) == [{"text": "CCO", "name": "a"}, {"text": "CCN", "name": "b c"}]


def test_an_extension_is_neither_text_nor_name(rows):
    line = Chem.MolToCXSmiles(Chem.MolFromSmiles("C[C@H](O)[C@H](C)N |&1:1,3|"))
    smiles, extension = line.split()
    assert rows("a.cxsmiles", f"{line}\tmix\n") == [{"text": smiles, "name": "mix", "extension": extension}]


@pytest.mark.parametrize(
    "text",
    [FASTA, "\ufeff" + FASTA.replace("\n", "\r\n"), "; old\n\n" + FASTA.replace("LLlaq", ";note\nLLlaq ").rstrip()],
)
def test_fasta_is_read_as_biopython_reads_it(rows, text):
    expected = [{"text": sequence, "name": name} for name, sequence in SimpleFastaParser(io.StringIO(FASTA))]
    assert rows("a.faa", text) == expected


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [("a.smi.gz", "smiles id\nCCO x\nCCN y\n", ["CCO", "CCN"]), ("a.fa.gz", ">x\nAC\nGT\n>y\nTT", ["ACGT", "TT"])],
)
def test_only_sequences_become_tokens(did, documents_of, tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(data := gzip.compress(content.encode()))
    printed = did("tokenizer", tmp_path / name, "--pattern", ".", "--out", tmp_path / "letters").out
    assert f": {len(set(''.join(expected))) + 2} ids" in printed
    assert documents_of(name, data, "--tokenizer", tmp_path / "letters", "--workers", 1) == expected


@pytest.mark.parametrize(
    ("name", "content", "message", "kept"),
    [
        ("a.smi", b"id smiles\nCC\n", "line 1: a line must start with a SMILES, and this one starts with 'id'", 1),
        *(("a.smi", b"CC\n%s CCO\nCC" % name, "line 2: a line must", 2) for name in (b"aspirin", b"12", b"NSC123")),
        ("a.smi", b"CC\n\tCO\n", "line 2: a line must start with a SMILES", 1),
        ("a.smi", b"C C ( = O ) O\nCC\n", "line 1: a space ends a SMILES", 1),
        ("a.smi", b"CC caf\xe9\nCC\n", "line 1: not utf-8", 1),
        ("a.smi", b"C" * 51 + b"\n" + b"C" * 50, "line 1: over the limit", 1),
        ("a.fa", b"MKV\nMKV\n>b\nMK\n", "line 1: a FASTA record must start", 1),
        ("a.fa", b">a\nMK\nMKV>b\nMK\n>c\nMK\n", "line 3: '>' is not a residue", 1),
        ("a.fa", b">caf\xe9\nMK\n>b\nMK\n", "line 1: not utf-8", 1),
        ("a.fa", b">a\nM\n" + b"MKVLA\n" * 10 + b">b\n" + b"MKVLA\n" * 10, "line 1: over the limit", 1),
    ],
)
def test_a_bad_record_is_named_and_spoils_no_other(tmp_path, monkeypatch, name, content, message, kept):
    monkeypatch.setattr(readers, "MAX_DOCUMENT_CHARACTERS", 50)
    (tmp_path / name).write_bytes(content)
    sources = find_sources([str(tmp_path / name)], FindOptions(), print)
    with pytest.raises(InputError, match=message):
        list(Documents(sources, ReadOptions(), False))
    documents = Documents(sources, ReadOptions(), True)
    assert (len(list(documents)), documents.skipped) == (kept, 1)


@pytest.mark.parametrize("flags", [["--text-field", "name"], ["--prompt-field", "name", "--response-field", "text"]])
def test_a_name_cannot_be_asked_for(did, tmp_path, flags):
    (tmp_path / "a.smi").write_text("CCO ethanol\n")
    assert "sequences" in did("prepare", tmp_path / "a.smi", *flags, "--out", tmp_path / "out", status=2).err


@pytest.mark.parametrize(
    ("name", "content"), [("a.smi", "smiles id\r\nCCO a\n\n#c\nCCN b\nsmiles id\nCO\n?\n"), ("a.fa", FASTA + ">z\n?\n")]
)
def test_a_file_divided_at_any_byte_gives_the_same_records(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(line_ranges, "_CHUNK", 7)
    (tmp_path / name).write_bytes(content.encode())
    (source,) = find_sources([str(tmp_path / name)], FindOptions(), print)
    options = ReadOptions()
    whole = list(documents := Documents([source], options, True))
    assert len(divide(source, 8, options)) >= 4
    for cuts in [*([cut] for cut in range(1, len(content) + 2)), range(1, len(content))]:
        ends = itertools.pairwise([0, *cuts, None])
        shares = [dataclasses.replace(source, share=FileShare(*pair, 0)) for pair in ends]
        assert list(Documents(shares, options, True)) == whole
        with pytest.raises(InputError) as caught:
            list(Documents(shares, options, False))
        assert str(caught.value).startswith(documents.first_skips[0])
