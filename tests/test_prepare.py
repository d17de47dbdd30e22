import contextlib
import errno
import itertools
import json
import os
import random
import resource
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import psutil
import pytest
import webdataset

from did_megatron.data_pipeline import parts
from did_megatron.data_pipeline.files import exclusive, flush, replace_text
from did_megatron.data_pipeline.shards import Manifest
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import describe
from did_megatron.launchers.cli import main
from helpers import contents, forked, slow, wait_until, write_corpus, write_jsonl

COMMAND = ["prepare", "corpus", "--shard-tokens", "128", "--valid-fraction", "0.2"]


@pytest.fixture
def texts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # hundreds of tiny shards
    return write_corpus(tmp_path / "corpus")


@pytest.fixture
def unbroken(did, texts, tmp_path):
    did(*COMMAND, "--out", "unbroken", "--workers", 1)
    return contents(tmp_path / "unbroken")


def test_stock_webdataset_reads_the_shards(did, texts, tmp_path):
    did("prepare", "corpus", "--shard-tokens", 1024, "--out", "out")
    shards, read = sorted(map(str, tmp_path.glob("out/*.tar"))), []
    for sample in webdataset.WebDataset(shards, shardshuffle=False).decode():
        documents = np.split(sample["tokens.npy"], sample["lengths.npy"].cumsum()[:-1])
        read += [bytes(document.tolist()).decode() for document in documents]
    assert read == texts
    counts = json.loads(did("inspect", "out", "--json").out)
    assert (counts["documents"], counts["tokens"], counts["shards"]) == (240, len("".join(texts)), len(shards))
    assert len(shards) > 3


@pytest.mark.parametrize("workers", [slow(3), 8])
def test_the_bytes_do_not_depend_on_the_workers(did, unbroken, tmp_path, workers):
    did(*COMMAND, "--out", "out", "--workers", workers)
    assert contents(tmp_path / "out") == unbroken
    assert {name.split("-")[1] for name in unbroken if name.endswith(".tar")} == {"00000", "00001", "00002", "00003"}


def test_a_document_is_held_out_for_its_text_alone(did, dumped, texts, unbroken, tmp_path):
    held_out = dumped("unbroken/valid")
    assert dumped("unbroken") == [text for text in texts if text not in held_out]
    assert 30 < len(held_out) < 66  # 48, with a standard deviation of 6
    shuffled = random.Random(0).sample(texts * 2, 300)
    did("prepare", write_jsonl(tmp_path / "other.jsonl", shuffled), "--valid-fraction", 0.2, "--out", "other")
    assert dumped("other/valid") == [text for text in shuffled if text in held_out]


def die_at_flush(count, arguments):
    """Every file is flushed just before or after it starts to count, so these are the moments that matter."""
    flushes = itertools.count()
    os.fsync = lambda descriptor: next(flushes) == count and os.kill(os.getpid(), signal.SIGKILL)
    return main(arguments)


@pytest.mark.slow
def test_a_prepare_that_is_killed_again_and_again_gives_the_same_bytes(unbroken, tmp_path):
    rng, kills, resumed = random.Random(0), 0, 0
    while not (tmp_path / "out").exists():
        assert kills < 60
        result = forked(die_at_flush, rng.randrange(40) + 4 * kills, [*COMMAND, "--out", "out"])
        assert result.statuses in ([0], [-signal.SIGKILL]), result.stderr
        kills, resumed = kills + 1, resumed + ("resuming: " in result.stderr)
    assert resumed > 4
    assert contents(tmp_path / "out") == unbroken


@pytest.mark.parametrize("number", [slow(signal.SIGKILL), signal.SIGINT])
def test_workers_end_with_the_command(did, tmp_path, monkeypatch, number):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "corpus", files=2, documents=3000)
    program = "import sys; from did_megatron.launchers.cli import main; sys.exit(main())"
    arguments = [sys.executable, "-c", program, *COMMAND, "--out", "out", "--workers", "8"]
    hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as command:
        wait_until(lambda: list(tmp_path.glob(".out.partial/data/*.tar")), pause=0.01)
        workers = psutil.Process(command.pid).children()
        command.send_signal(number)
        assert "Traceback" not in command.communicate(timeout=60)[1]  # the pipe stays open while any worker lives
    assert len(workers) >= 2
    assert len(list(tmp_path.glob(".out.partial/data/*.tar"))) < 500
    assert not (tmp_path / "out").exists()


def test_work_is_kept_across_a_bad_record_only_while_it_is_right(did, dumped, texts, tmp_path, monkeypatch):
    with (tmp_path / "corpus/2.jsonl").open("a") as file:
        file.write("{\n")
    arguments = ["prepare", "corpus", "--shard-tokens", 128, "--out", "out", "--workers", 1]
    assert "2.jsonl, line 61" in did(*arguments, status=2).err
    assert not (tmp_path / "out").exists()

    write_jsonl(tmp_path / "corpus/0.jsonl", ["changed" * 400])
    max(tmp_path.glob(".out.partial/data/shard-00002-*")).with_name("shard-00002-00001.tar").unlink()
    written, write = [], parts.write_shard
    monkeypatch.setattr(parts, "write_shard", lambda path, blocks: written.append(path.name) or write(path, blocks))
    assert "skipped 1 bad record," in did(*arguments, "--skip-bad-records").err
    assert dumped("out") == ["changed" * 400, *texts[60:]]
    assert not any(name.startswith("shard-00001") for name in written)
    did(*arguments, "--skip-bad-records", "--out", "afresh")
    assert contents(tmp_path / "out") == contents(tmp_path / "afresh")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["afresh", "corpus", "out"]


def test_a_skip_is_not_inherited_by_a_run_that_did_not_ask_for_it(did, texts, tmp_path):
    with (tmp_path / "corpus/0.jsonl").open("a") as file:
        file.write("{\n")
    (tmp_path / "corpus/9.json.gz").write_text("not gzip")
    assert "9.json.gz" in did(*COMMAND, "--out", "out", "--skip-bad-records", status=2).err
    (tmp_path / "corpus/9.json.gz").unlink()
    assert "0.jsonl, line 61" in did(*COMMAND, "--out", "out", status=2).err


@contextlib.contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_failed_write_names_its_file(did, unbroken, tmp_path, monkeypatch):
    with files_limited_to(8192):
        said = did(*COMMAND, "--out", "out", "--workers", 1, status=2).err
    assert "shard-00000-00000.tar: File too large" in said
    did(*COMMAND, "--out", "out")
    assert contents(tmp_path / "out") == unbroken

    def fail(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    manifest = Manifest.read(tmp_path / "out")
    (tmp_path / "kept").write_text("before")
    for name, write in [
        ("manifest.json", lambda: manifest.write(tmp_path)),
        ("tokenizer.json", lambda: Tokenizer(manifest.tokenizer, b"{}").store_in(tmp_path)),
        ("kept", lambda: replace_text(tmp_path / "kept", "after")),
        ("kept", lambda: flush(tmp_path / "kept")),
    ]:
        with pytest.raises(OSError, match=name) as caught, files_limited_to(1):
            write()
        assert describe(caught.value).startswith(f"{tmp_path / name}: ")
    assert (tmp_path / "kept").read_text() == "before"


def test_an_output_is_never_overwritten_or_shared(did, unbroken, tmp_path):
    assert "not an empty folder" in did(*COMMAND, "--out", "corpus", status=2).err
    assert "already holds prepared data" in did(*COMMAND, "--out", "unbroken", status=2).err
    assert contents(tmp_path / "unbroken") == unbroken
    (tmp_path / ".out.partial").mkdir()
    with exclusive(tmp_path / ".out.partial", ""):
        assert "another `did prepare`" in forked(main, [*COMMAND, "--out", "out"]).stderr
    (tmp_path / "empty").mkdir()
    (tmp_path / "out").symlink_to("empty")
    did(*COMMAND, "--out", "out")
    assert contents(tmp_path / "empty") == unbroken


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--valid-fraction 1e-9", "takes none of 240 documents"),
        ("--valid-fraction 0.9999999", "takes all of 240 documents"),
        ("--valid-fraction nan", "below 1"),
        ("--workers 0", "--workers must be"),
        ("--shard-tokens 1", "--shard-tokens must be"),
        ("--prompt-field text", "go together"),
        ("cluster.nodes=2", "goes with --cluster"),
    ],
)
def test_bad_options(did, texts, tmp_path, options, message):
    assert message in did("prepare", "corpus", "--out", "out", *options.split(), status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["corpus"]
