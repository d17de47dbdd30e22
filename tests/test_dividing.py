"""A huge file in several parts, against the same file read whole."""

import dataclasses
import gzip
import io
import itertools
import json
import lzma
import os
import random
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet
import pytest

from did_megatron.data_pipeline import dividing, documents, line_ranges, readers
from did_megatron.data_pipeline.documents import Documents
from did_megatron.data_pipeline.parts import Settings
from did_megatron.data_pipeline.prepare import Preparation
from did_megatron.data_pipeline.readers import ReadOptions, zstd
from did_megatron.data_pipeline.sources import FileShare, FindOptions, find_sources
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError
from did_megatron.launchers import preparing
from did_megatron.launchers.slurm import batch
from helpers import contents, forked, slow
from test_prepare import die_at_flush

PART = 1024  # bytes, with these options
OPTIONS = ["--shard-tokens", 64, "--valid-fraction", 0.2, "--skip-bad-records", "--workers", 1]
SETTINGS = Settings(valid_fraction=0.2, shard_tokens=64, skips_bad_records=True)
TEXTS = [random.Random(number).randbytes(40).hex() for number in range(120)]
BAD = [None if number in (3, 60, 118) else text for number, text in enumerate(TEXTS)]
LINES = [
    *(f'{{"text": "{text}"}}'.encode() for text in ["a", "é☕𝄞", "a\u2028b\x85", "long " * 9]),
    *[b"", b" ", b"{", b"\xe2\x98", b'\xef\xbb\xbf{"text": "marked"}'],
]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # hundreds of tiny shards


def save(name, texts=TEXTS, encoding="utf-8", row_group_size=7):
    content = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode(encoding)
    if ".parquet" in name:
        pyarrow.parquet.write_table(pa.table({"text": texts}), file := io.BytesIO(), row_group_size=row_group_size)
        content = file.getvalue()
    compress = {".gz": gzip.compress, ".zst": zstd.compress, ".xz": lzma.compress}.get(Path(name).suffix, bytes)
    Path(name).write_bytes(compress(content))
    return name


def preparation(*names, out="out"):
    sources = find_sources(names, FindOptions(), print)
    return Preparation(sources, SETTINGS, Tokenizer.named("bytes"), Path(out))


def read(sources, options):
    """The documents, and the faults of the skipped records."""
    documents = Documents(sources, options, True)
    return list(documents), [skip.partition(": ")[2] for skip in documents.first_skips]


@pytest.mark.parametrize("seed", [0, 1, 11, *map(slow, range(2, 11))])
def test_a_boundary_at_any_byte_changes_nothing(monkeypatch, seed):
    monkeypatch.setattr(documents, "SHOWN_SKIPS", 99)
    monkeypatch.setattr(readers, "MAX_DOCUMENT_CHARACTERS", 40 if seed % 5 else 99)
    monkeypatch.setattr(line_ranges, "_CHUNK", 7)
    rng, name = random.Random(seed), ["a.jsonl", "a.txt", "a.jsonl.gz"][seed % 3]
    lines = [line + rng.choice([b"\n", b"\n", b"\r\n", b"\r\n", b"\r"]) for line in rng.sample(LINES, len(LINES))]
    content = b"\xef\xbb\xbf" * (seed % 2) + b"".join(lines) + rng.choice([b"", LINES[1]])
    Path(name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    (source,) = find_sources([name], FindOptions(text_unit="line"), print)
    options = ReadOptions(encoding="cp1252" if seed > 9 else "utf-8")
    whole = read([source], options)
    assert whole[0]
    list(reader := Documents([source], options, True))

    for cuts in [*([cut] for cut in range(1, len(content) + 2)), range(1, len(content))]:
        shares = [
            dataclasses.replace(source, share=FileShare(*ends, 0)) for ends in itertools.pairwise([0, *cuts, None])
        ]
        assert read(shares, options) == whole
        if skips := read(shares[-1:], options)[1]:
            with pytest.raises(InputError) as caught:
                list(Documents(shares[-1:], options, False))
            assert str(caught.value).startswith(reader.first_skips[-len(skips)])


@pytest.mark.parametrize("name", [slow("a.jsonl"), "a.jsonl.gz", slow("a.jsonl.zst"), "a.parquet"])
def test_a_divided_file_gives_the_documents_and_messages_of_a_whole_one(did, dumped, name):
    names = [save("before.jsonl", ["before"]), save(name, BAD), save("after.jsonl", ["after"])]
    whole = did("prepare", *names, "--out", "whole", *OPTIONS[2:]).err
    said = did("prepare", *names, "--out", "out", *OPTIONS).err
    assert "skipped 3 bad records" in said
    if name == "a.parquet":
        assert said == whole
    else:  # a share counts its lines from its start
        assert len(re.findall(r"line \d+ after byte [\d,]+: field 'text'", said)) == 2
        assert re.sub("line .*?:", "", said) == re.sub("line .*?:", "", whole)
    assert (dumped("out"), dumped("out/valid")) == (dumped("whole"), dumped("whole/valid"))
    assert len({path.name.split("-")[1] for path in Path("out").rglob("*.tar")}) >= 6

    save(name, [*TEXTS, None])
    assert " 121: field 'text' must be a string" in did("prepare", name, "--out", "bad", *OPTIONS[:2], status=2).err


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst", "a.parquet"])
@pytest.mark.parametrize("kept", [slice(-9), slice(9, None)])
def test_a_cut_file_is_refused(did, name, kept):
    Path(name).write_bytes(Path(save(name)).read_bytes()[kept])
    assert f"{name} is cut short" in did("prepare", name, "--out", "out", *OPTIONS, status=2).err


@pytest.mark.parametrize("sample", [200, 2000, 2**22])
def test_a_compressed_file_has_few_parts_and_any_estimate_of_its_length_will_do(monkeypatch, sample):
    monkeypatch.setattr(dividing, "_SAMPLE_BYTES", sample)
    texts = ["a" * 20_000, *(random.Random(number).randbytes(80).hex() for number in range(500))]
    shares = [part.sources[0] for part in preparation(save("a.jsonl.gz", texts)).parts()]
    assert len(shares) == 32 < shares[0].size // PART
    assert read(shares, ReadOptions()) == ([(text,) for text in texts], [])


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_part_reads_only_its_share_and_reports_it(monkeypatch, name):
    class Counted(io.BytesIO):
        def read(self, size=-1):
            sizes.append(len(chunk := super().read(size)))
            return chunk

        def readinto(self, buffer):
            sizes.append(count := super().readinto(buffer))
            return count

    content = Path(save(name, [text * 99 for text in TEXTS * 3], row_group_size=45)).read_bytes()
    job = preparation(name)
    job = dataclasses.replace(job, settings=Settings(shard_tokens=len(content) // 16 // 8))
    assert sum(part.size for part in job.parts()) == len(content)
    part = job.parts()[5]
    monkeypatch.setattr(documents, "_open", lambda *arguments: Counted(content))
    sizes = []
    job.work.mkdir()
    reports = [bytes_read for bytes_read, _ in part.run(1)]
    assert part.size / 2 < sum(sizes) < part.size + 2**17  # Parquet's footer is fetched as 64 KiB
    assert reports == sorted(reports)
    assert reports[0] < part.size == reports[-1]


def test_kills_workers_and_tasks_change_no_byte(did):
    command = ["prepare", save("a.jsonl", BAD[:64]), *map(str, OPTIONS)]
    did(*command, "--out", "unbroken")
    for flushes in (20, 22):
        assert forked(die_at_flush, flushes, [*command, "--out", "out"]).statuses == [-signal.SIGKILL]
    said = did(*command, "--out", "out", "--workers", 3).err
    assert "resuming: " in said
    assert "skipped 2 bad records" in said
    preparation("a.jsonl", out="array").save(Path())
    Path(".array.partial").mkdir()
    for task in (2, 0, 1):
        preparing._run_task(Path(), task, 3, 1)
    assert contents(Path("out")) == contents(Path("array")) == contents(Path("unbroken"))


def test_work_on_a_file_that_was_divided_differently_is_redone(did, monkeypatch):
    names = [save("a.jsonl", TEXTS[:50]), save("b.jsonl", ["b"])]
    Path(".out.partial").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(dividing, "HUGE", 99)
        preparation(*names, out="whole").run(1, print)
        for part in preparation(*names).parts():
            list(part.run(1))
    for out in ("out", "afresh"):
        did("prepare", *names, "--out", out, *OPTIONS)
    assert contents(Path("out")) == contents(Path("afresh")) != contents(Path("whole"))


@pytest.mark.parametrize(
    ("name", "saving", "options"),
    [
        ("a.jsonl", {"encoding": "utf-16"}, ["--encoding", "utf-16"]),
        ("a.jsonl.xz", {}, []),
        ("a.parquet", {"row_group_size": 999}, []),
        ("a.parquet.gz", {}, []),
        ("a.csv", {}, []),
        ("a.txt", {}, ["--text-unit", "paragraph"]),
    ],
)
def test_a_huge_file_that_stays_whole_is_named_on_submitting(did, monkeypatch, name, saving, options):
    monkeypatch.setattr(batch, "require_slurm", lambda: None)
    monkeypatch.setattr(batch.BatchScript, "submit", lambda script: [SimpleNamespace(id="1_0")])
    array = ["--out", "out", "--cluster", "cpu", "cluster.nodes=4", *OPTIONS, *options]
    said = did("prepare", save(name, **saving), *array).err
    assert "the input makes 1 parts" in said
    assert f"one task reads the whole of {name}." in said
