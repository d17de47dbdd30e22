"""Files as users save them, through `did prepare` and back out of `did inspect --dump`."""

import bz2
import csv
import errno
import gzip
import io
import json
import lzma
import random
import tarfile
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet
import pytest
import webdataset

from did_megatron.data_pipeline import documents, readers, tables
from did_megatron.data_pipeline.sources import FindOptions, find_sources
from did_megatron.errors import OutageError

TEXTS = ["Café ☕ <|endoftext|>", "", "two\nlines\u2028and\x85more", "0012", "NA", ' "a", b;\tc|d ', "null", "1e3"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(columns=("id", "text"), rows=ROWS, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), columns, extrasaction="ignore", lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def parquet(columns=None, **options):
    pyarrow.parquet.write_table(
        pa.table(columns) if columns else pa.Table.from_pylist(ROWS), file := io.BytesIO(), **options
    )
    return file.getvalue()


def arrow(open_writer):
    content = pa.Table.from_pylist(ROWS)
    with open_writer(file := io.BytesIO(), content.schema) as writer:
        writer.write_table(content, max_chunksize=3)
    return file.getvalue()


def tar(samples):
    with webdataset.TarWriter(file := io.BytesIO(), format=tarfile.USTAR_FORMAT) as writer:
        for number, sample in enumerate(samples):
            writer.write({"__key__": f"v1.0/{number}", **sample})
    return file.getvalue()


def packed(*members):
    """Each is a name and its text, its JSON, or a link's type and target."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, tuple):
                (info.type, info.linkname), content = content, ""
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def windows(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


JSONL, TAR = jsonl().encode(), tar({"txt": text, "json": {"id": 1}, "jpg": b"\xff\0"} for text in TEXTS)
SPELLINGS = {
    "a.jsonl": JSONL,
    "a [1] $x*\udce9.JSONL": windows(jsonl().replace("\n", "\n \n")),
    "joined.ndjson": jsonl().replace("\n", "\n\ufeff").encode(),
    "a.json --encoding utf-16": jsonl().rstrip("\n").encode("utf-16"),
    "a.jsonl --text-field body": JSONL.replace(b'"text"', b'"body"'),
    "a.data --format jsonl": JSONL,
    "c4-train.00000.json.gz": gzip.compress(JSONL[:50]) + gzip.compress(JSONL[50:]),
    "a.JSONL.ZST": readers.zstd.compress(JSONL[:50]) + readers.zstd.compress(JSONL[50:]),
    "a.jsonl.xz": lzma.compress(JSONL),
    "a.jsonl.bz2": bz2.compress(JSONL),
    "a.csv": table().encode(),
    "semicolons.CSV": windows("\n" + table(("text", "id"), delimiter=";") + "\n;\n"),
    "quoted.csv.gz": gzip.compress(table(delimiter=";", quoting=csv.QUOTE_ALL).encode()),
    "rows-end-in-a-comma.csv": table(("id", "text", "")).replace("text,", "text", 1).encode(),
    "header-ends-in-commas.csv": table().replace("text", "text,,", 1).encode(),
    "both-end-in-tabs.tsv": table(("id", "text", "", ""), delimiter="\t").replace("text\t", "text", 1).encode(),
    "unnamed-column.csv": table(("text", "id")).replace("text,id", "text,").encode(),
    "tabs.csv": table(delimiter="\t").encode(),
    "one-column.csv": table(("text",), delimiter=";").encode(),
    "spaced-header.csv": table().replace("id,text", "ID, Text ").encode(),
    "one-quoted-column.csv": table(("text",), quoting=csv.QUOTE_ALL).encode(),
    "commas.tsv": table().encode(),
    "a.csv --delimiter :": table(delimiter=":").encode(),
    "a.tsv": table(delimiter="\t").encode(),
    "a.tsv --encoding utf-16": table(delimiter="\t").encode("utf-16"),
    "a.parquet": parquet(row_group_size=3, compression="zstd"),
    "dictionary.parquet": parquet({"text": pa.array(TEXTS).dictionary_encode()}),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.arrow": arrow(pa.ipc.new_file),
    "a.tar": TAR,
    "a.tgz": gzip.compress(TAR),
    "fields.tar.xz": lzma.compress(tar({"json": row} for row in ROWS)),
    "a.tar --text-field caption": tar({"caption": windows(text), "txt": "no"} for text in TEXTS),
}


def split_case(case):
    name, dashes, options = case.partition(" --")
    return name, (dashes + options).split()


@pytest.mark.parametrize("case", SPELLINGS, ids=ascii)
def test_every_format_and_spelling_gives_the_same_documents(documents_of, case):
    name, options = split_case(case)
    assert documents_of(name, SPELLINGS[case], *options) == TEXTS


@pytest.mark.parametrize("seed", range(10))
def test_random_tables_round_trip(documents_of, seed):
    rng = random.Random(seed)
    rows = [{"id": 1, "text": "".join(rng.choices("a,;\"'\t\n |\\#é", k=rng.randrange(9)))} for _ in range(40)]
    content = table(rng.sample(["id", "text"], 2), rows, delimiter=rng.choice(",;\t|"))
    assert documents_of("a.csv", rng.choice([windows, str.encode])(content)) == [row["text"] for row in rows]


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("file", ["a\n b\n \n\nc\u2028d\n"]), ("line", ["a", " b", "c\u2028d"]), ("paragraph", ["a\n b", "c\u2028d"])],
)
def test_plain_text(documents_of, unit, expected):
    assert documents_of("a.txt", windows("a\n b\n \n\nc\u2028d\n"), "--text-unit", unit) == expected


def test_a_tsv_whose_quotes_are_text(documents_of):
    assert documents_of("a.tsv", b'text\tid\n"Oh," he said\t1\n"\t2\n', "--no-quotes") == ['"Oh," he said', '"']


def test_a_tsv_is_scanned_for_stray_quotes_only_once(documents_of, monkeypatch):
    lines = []
    monkeypatch.setattr(tables, "_WELL_QUOTED", SimpleNamespace(fullmatch=lines.append))
    assert len(documents_of("a.tsv", b"text\tid\n" + b'"a\t1\n' * 3000)) == 3000
    assert len(lines) == 1000 + 3000  # the peek, and then the whole file


POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"
REFUSALS = [
    *(
        (f"a.{ending}", POINTER.encode(), f"a.{ending} is a Git LFS pointer")
        for ending in ("txt", "jsonl", "csv", "parquet", "arrow", "tar", "json.zst")
    ),
    ("a.txt --skip-bad-records", POINTER.replace("\n", "\r\n").encode(), "a.txt is a Git LFS pointer"),
    ("a.csv", b"id,text,\n1,a\n2,b, c\n", "line 3: 3 cells, where the header has 2"),
    ("a.csv", b"id,text,\n1,a,\n2,b, c,\n", "line 3: 4 cells, where the header has 3"),
    ("a.csv", b"text,id,\na\n", "some are missing"),
    ("a.jsonl", b'{"q": {"stem": "a", "n": {"m": 1}}}', "choose one of ['q.stem', 'q.n.m'] with"),
    ("a.jsonl --text-field q", b'{"q": {"stem": "a"}}', "is an object; choose one of ['q.stem'] with --text-field"),
    ("a.jsonl --text-field q.stem", b'{"q": "stem"}', "no field 'q.stem'; choose one of ['q']"),
    ("a.parquet --text-field q.x", parquet({"q": [{"stem": "a"}]}), "no field 'q.x'; choose one of ['q.stem']"),
    ("a.parquet --text-field q.x", parquet({"q": [{"x": "a"}, None]}), "row 2: field 'q.x' must be a string"),
    ("a.tar", packed(("a.txt", "a"), ("a.v2.txt", "b")), "sample a: WebDataset divides a name at its first dot"),
    ("a.tar", packed(("a.v1.json", {"body": "a"})), "sample a.v1: no field 'text'; choose one of ['json', 'body']"),
    ("a.tar", packed(("a.json", {"text": "a"}), ("a.json", "{")), "sample a: not JSON"),
    ("a.tar", packed(("a.1.json", {"text": "a"}), ("a.2.json", "{")), "sample a.2: not JSON"),
    ("a.tar", packed(("a.txt", "a"), ("b.txt", (tarfile.LNKTYPE, "a.txt"))), "sample b: it is a link to a.txt"),
    ("a.tar", packed(("b.txt", (tarfile.SYMTYPE, "../a.txt"))), "sample b: it is a link to ../a.txt"),
    ("a.tar", packed(("a.txt", "a"), ("b.txt", "b"), ("a.json", {"text": "c"})), "sample a: its files lie apart"),
    ("a.tar", packed(("a.json", {"text": "c"}), ("b.txt", "b"), ("a.txt", "a")), "sample a: its files lie apart"),
    (
        "a.tar --prompt-field q --response-field a",
        packed(("0.q", "a"), ("1.q", "b"), ("0.a", "c"), ("1.a", "d")),
        "sample 0: no field 'a'; choose one of ['q'] with --response-field. Perhaps its files lie apart",
    ),
    ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "a.jsonl, line 3: not JSON"),
    ("a.json", b'["a"]', "line 1: expected one JSON object"),
    ("a.jsonl", b'{"body": "a", "id": 1}', "choose one of ['body', 'id'] with --text-field"),
    ("a.jsonl --prompt-field q --response-field a", b'{"q": "a"}', "choose one of ['q'] with --response-field"),
    ("a.jsonl", b'{"text": null}', "must be a string, and is null"),
    ("a.jsonl", b'{"text": "\\ud83d"}', "lone surrogate"),
    ("a.jsonl", b'{"text": "' + b"a" * 200 + b'"}', "line 1: over the limit of 100"),
    (
        "a.txt",
        "a\ncafé\nb".encode("latin-1"),
        "a.txt, line 2: not utf-8 text (it holds the byte 0xe9): name its encoding with --encoding",
    ),
    ("a.txt", "cafe".encode("utf-16-le"), "not utf-8 text (it holds the byte 0x00): name its encoding with --encoding"),
    ("a.txt --encoding utf-16", "cafe".encode("utf-16")[:-1], "a.txt: not utf-16 text"),
    ("a.txt --encoding hex", b"a", "not a known text encoding"),
    ("a.txt", b"a\n" * 51, "--text-unit line"),
    ("a.txt --text-unit paragraph", b"a" * 100 + b"\nb\n", "line 2: over the limit"),
    ("a.txt --text-unit line", b" " * 200 + b"a", "line 1: over the limit"),
    ("a.txt --prompt-field q --response-field a", b"a", "is plain text"),
    ("a.csv", b"id;body\n1;a", "must be the header: no field 'text'; choose one of ['id', 'body']"),
    ("a.csv", b"Text,TEXT\na,b", "2 columns are called 'text'"),
    ("a.csv", b'id,text\n1,"a\nb"\n2,c,d\n', "a.csv, line 4: 3 cells, where the header has 2"),
    ("a.csv", b'id,text\n1,a\n2,"cut\nshort', "a.csv, line 3: the row is broken"),
    ("a.csv", "id,text\n1,café".encode("cp1252"), "line 2: not utf-8 text"),
    ("a.csv", "id,text\n1,a".encode("utf-16"), "--encoding"),
    ("a.csv", b"id,text\n1," + b"a" * 200, "line 2: over the limit"),
    ("a.csv --delimiter ab", b"text\na", "must be one character"),
    ("a.tsv", b'text\n"Oh," he said\n', "add --no-quotes"),
    ("a.parquet", parquet({"body": ["a"]}), "choose one of ['body']"),
    ("a.parquet", parquet({"text": ["a", None]}), "a.parquet, row 2: field 'text' must be a string"),
    ("a.parquet", parquet({"text": ["a" * 101]}), "row 1: over the limit"),
    ("a.parquet", parquet()[:-9], "a.parquet is cut short, damaged or not parquet"),
    ("a.arrow", arrow(pa.ipc.new_stream)[:-30], "a.arrow is cut short"),
    ("a.jsonl.gz", gzip.compress(JSONL)[:-9], "a.jsonl.gz is cut short"),
    ("a.jsonl.gz", JSONL, "not gzip jsonl"),
    ("a.jsonl.zst", readers.zstd.compress(JSONL)[:-9], "a.jsonl.zst is cut short"),
    ("a.jsonl.xz", lzma.compress(JSONL)[:-9], "a.jsonl.xz is cut short"),
    *(("a.tar", TAR[:end], "a.tar is cut short") for end in (513, 2048, 2100, 3072)),
    ("a.tar", TAR[:2048] + b"x" + TAR[2049:], "breaks off at byte 2,048"),
    ("a.tar", tar([{"cls": 1}]), "sample v1.0/0: no field 'text'; choose one of ['cls']"),
    ("a.tar", tar([{"txt": b"\xe9"}]), "sample v1.0/0: not utf-8"),
    ("a.docx", b"a", "give --format"),
    ("a.jsonl", b"\n \n", "no documents"),
    ("a.csv", b"id,text\n", "no documents"),
    ("a.tar", tar([]), "no documents"),
    *(
        (f"a.{ending}", b"", "no documents")
        for ending in ("txt", "csv", "parquet", "arrow", "tar", "json.gz", "jsonl.zst")
    ),
]


@pytest.mark.parametrize(
    ("case", "content", "message"), REFUSALS, ids=[f"{case[0]}: {case[2][:30]}" for case in REFUSALS]
)
def test_bad_input_is_refused_and_leaves_nothing(did, tmp_path, monkeypatch, case, content, message):
    monkeypatch.setattr(readers, "MAX_DOCUMENT_CHARACTERS", 100)
    name, options = split_case(case)
    (tmp_path / name).write_bytes(content)
    assert message in did("prepare", tmp_path / name, "--out", tmp_path / "out", *options, status=2).err
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize(
    ("case", "content"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text\n{"text": "\xe9"}\n' + b"x" * 500 + b'\n{"text": "b"}'),
        ("a.csv", b"text,id\na,1\nx\n\xe9,1\nx,1,2\nb,1"),
        ("a.txt --text-unit paragraph", b"a\n\n\xe9\nx\n\n" + b"x\n" * 99 + b"\n\0\n\nb"),
        ("a.parquet", parquet({"text": ["a", None, None, "x" * 101, "b"]})),
        ("a.tar", tar([{"txt": "a"}, {"cls": 1}, {"json": b"{"}, {"txt": "x" * 999}, {"txt": "b", "json": b"{"}])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_skipped_records_are_counted(did, dumped, tmp_path, monkeypatch, case, content):
    monkeypatch.setattr(readers, "MAX_DOCUMENT_CHARACTERS", 100)
    name, options = split_case(case)
    (tmp_path / name).write_bytes(content)
    said = did("prepare", tmp_path / name, "--out", tmp_path / "out", "--skip-bad-records", *options).err
    assert "skipped 3 bad records" in said
    assert said.count(name) == 3
    assert dumped(tmp_path / "out") == ["a", "b"]
    assert json.loads(did("inspect", tmp_path / "out", "--json").out)["skipped_records"] == 3


TARS = {
    "one name twice": [("x.txt", "a"), ("x.txt", "b"), ("x.TXT", "c")],
    "whole samples twice": [(name, text) for text in "abc" for name in ("x.json", "x.txt")],
    "two endings for text": [("x.txt", "a"), ("x.text", "b"), ("y.txt", "c")],
    "a description twice": [("x.txt", "a"), ("x.json", {}), ("x.json", {}), ("y.txt", "b"), ("z.txt", "c")],
    "joined tars": [("x.txt", "a"), ("y.txt", "b"), ("x.txt", "c")],
    "links that hold no other text": [
        *[("x.txt", "a"), ("x.txt", (tarfile.LNKTYPE, "x.txt")), ("latest", (tarfile.SYMTYPE, "x.txt"))],
        *[("y.txt", "b"), ("z.txt", "c")],
    ],
    "dots": [("2020.01.txt", "a"), ("2020.01.json", {}), ("2020.02.txt", "b"), ("Dr. No.txt", "c")],
    "dotted json": [(f"doc.{text}.json", {"text": text}) for text in "abc"],
    "dotted extras": [file for text in "abc" for file in ((f"{text}.boxes.json", [1]), (f"{text}.txt", text))],
    "sorted by ending": [(f"{text}.{ending}", text) for ending in ("jpg", "txt", "json") for text in "abc"],
    "dotted extras of dotted names": [(f"x.{text}.{end}", text) for text in "abc" for end in ("boxes.json", "txt")],
    "dotted images": [file for text in "abc" for file in ((f"x.{text}.jpg", ""), (f"x.{text}.txt", text))],
    "unsorted json": [*((f"{text}.json", {"text": text}) for text in "abc"), ("b.jpg", ""), ("a.jpg", "")],
    "unsorted with dots": [("x.1.json", {}), ("y.1.txt", "a"), ("x.1.txt", "b"), ("y.1.jpg", ""), ("z.txt", "c")],
}


@pytest.mark.parametrize("case", TARS)
@pytest.mark.parametrize("ending", ["tar", "tgz"])
def test_a_tar_loses_no_document(documents_of, case, ending):
    content = packed(*TARS[case])
    assert documents_of(f"a.{ending}", gzip.compress(content) if ending == "tgz" else content) == ["a", "b", "c"]


@pytest.mark.parametrize(("field", "expected"), [("txt", "a"), ("fr.txt", "b")])
def test_an_ending_chooses_among_a_samples_texts(documents_of, field, expected):
    assert documents_of("a.tar", packed(("0.fr.txt", "b"), ("0.txt", "a")), "--text-field", field) == [expected]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow", "a.tar"])
def test_nested_fields(did, tmp_path, name):
    rows = [{"q": {"n": 1, "in.full": {"stem": text}}, "a": {"b": "nested"}, "a.b": "spelled"} for text in "xy"]
    with pa.ipc.new_stream(stream := io.BytesIO(), (content := pa.Table.from_pylist(rows)).schema) as writer:
        writer.write_table(content)
    files = {
        "a.jsonl": jsonl(rows).encode(),
        "a.parquet": parquet(content.to_pydict()),
        "a.arrow": stream.getvalue(),
        "a.tar": tar({"json": row, "q": b"another file"} for row in rows),
    }
    (tmp_path / name).write_bytes(files[name])
    fields = ["--prompt-field", "q.in.full.stem", "--response-field", "a.b"]
    did("prepare", tmp_path / name, "--out", tmp_path / "out", *fields)
    pairs = map(json.loads, did("inspect", tmp_path / "out", "--dump").out.splitlines())
    assert [(pair["prompt"], pair["response"]) for pair in pairs] == [("x", "spelled"), ("y", "spelled")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.tgz"])
def test_a_disk_that_fails_is_not_a_damaged_file(tmp_path, monkeypatch, name):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            raise OSError(errno.EIO, "Input/output error")

        read1 = read

    (tmp_path / name).write_bytes(bytes(2000))
    monkeypatch.setattr(documents, "_open", lambda *arguments: Failing(bytes(2000)))
    sources = find_sources([str(tmp_path / name)], FindOptions(), print)
    with pytest.raises(OutageError, match=f"{name} could not be read: Input/output error"):
        list(documents.Documents(sources, readers.ReadOptions(), True))


def test_a_huge_document_is_refused_without_being_read(did, tmp_path):
    with (tmp_path / "a.jsonl.gz").open("wb") as file:
        file.writelines([gzip.compress(b"a" * 2**20)] * 17 + [b"reading this far would be another error"])
    assert "over the limit of 16,777,216" in did("prepare", file.name, "--out", tmp_path / "out", status=2).err


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.tar"])
def test_prompts_and_responses(did, tmp_path, name):
    rows = [{"q": "2 + 2?", "a": " 4"}, {"q": "", "a": "é"}, {"q": "é", "a": ""}]
    content = {
        "a.jsonl": jsonl(rows).encode(),
        "a.csv": table(("a", "q"), rows).encode(),
        "a.parquet": parquet({key: [row[key] for row in rows] for key in "qa"}),
        "a.tar": tar({"q": row["q"].encode(), "json": {"a": row["a"]}} for row in rows),
    }
    (tmp_path / name).write_bytes(content[name])
    did("prepare", tmp_path / name, "--out", tmp_path / "out", "--prompt-field", "q", "--response-field", "a")
    assert list(map(json.loads, did("inspect", tmp_path / "out", "--dump").out.splitlines())) == [
        {"text": row["q"] + row["a"], "prompt": row["q"], "response": row["a"]} for row in rows
    ]
