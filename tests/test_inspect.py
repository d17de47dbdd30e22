import errno
import json
import re
from pathlib import Path

import numpy as np
import pytest

from did_megatron.core.batch import NoisyBatch, PinnedSequences
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.launchers.cli import inspect
from did_megatron.ops.kernels import Kernels
from helpers import CPU, prepared, prepared_pairs


def test_the_report(did, tmp_path):
    report = did("inspect", prepared(tmp_path / "data", ["\x1b[2J", "a" * 20, "b" * 31, "", "c" * 40_000])).out
    for line in ("documents +5", "tokens +40,055", "0 1 #{20}", "2 to 3 0\n", "16 to 31 2 #{40}", "32,768 or more 1 #"):
        assert re.search(f" {line}", report), line
    assert "longest 40,000" in report
    assert "'\\x1b[2J'" in report
    # Eight of sixteen copies are kept, and by symmetry the other eight are spread evenly over the nine gaps.
    assert report.count(f"{8 / 9:.2g} x 'a'") == 9


def test_every_bad_shard_is_named(did, tmp_path, monkeypatch):
    folder = prepared(tmp_path / "data", [f"text {number}" for number in range(40)], shard_tokens=64)
    shards = sorted(folder.glob("*.tar"))
    for shard in shards[1:3]:
        shard.write_bytes(shard.read_bytes().replace(b"x\0", b"y\0"))
    for flags in ([], ["--json"], ["--dump"]):
        assert shards[1].name in did("inspect", folder, *flags, status=2).err

    monkeypatch.setattr(inspect, "ALWAYS_CHECKED_BYTES", 0)
    assert "add --check" in did("inspect", folder).out
    assert json.loads(did("inspect", folder, "--json").out)["checked"] is False
    said = did("inspect", folder, "--check", status=2).err
    assert [shard for shard in shards if shard.name in said] == shards[1:3]
    shards[-1].unlink()
    assert f"{shards[-1].name} is missing" in did("inspect", folder, status=2).err


def test_shards_that_cannot_be_read_are_listed_too(did, tmp_path, monkeypatch):
    folder = prepared(tmp_path / "data", [f"text {number}" for number in range(40)], shard_tokens=64)
    shards, read = sorted(folder.glob("*.tar")), Path.read_bytes
    failures = {shards[0]: errno.EIO, shards[2]: errno.EACCES}

    def failing(path):
        if path in failures:
            raise OSError(failures[path], "no")
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", failing)
    shards[3].write_text("cut")
    heading, *lines = did("inspect", folder, status=2).err.splitlines()
    assert f"3 of {len(shards)} shards" in heading
    assert lines[:2] == [f"{path} could not be read: no" for path in failures]
    assert lines[2].startswith(f"{shards[3]} is damaged: it has 3 bytes")


@pytest.mark.parametrize(
    ("fields", "summary", "counts"),
    [
        ("--text-field q", "includes 2 empty documents", {"documents": 2}),
        (
            "--prompt-field q --response-field a",
            "includes 1 empty document, 2 empty prompts, 3 empty responses",
            {"documents": 1, "prompts": 2, "responses": 3},
        ),
        ("--text-field id", "", {"documents": 0}),
    ],
)
def test_empty_cells_are_kept_and_counted(did, dumped, tmp_path, fields, summary, counts):
    (tmp_path / "a.csv").write_text(f"id,q,a\n1,,\n2,,b\n3,{'c' * 70},\n4,d,\n5,e,f\n")
    out = tmp_path / "out"
    said = did("prepare", tmp_path / "a.csv", "--out", out, "--shard-tokens", 64, *fields.split()).out
    for text in (said, did("inspect", out).out):
        assert re.findall("includes.*", text) == [summary] * bool(summary)
    report = json.loads(did("inspect", out, "--json").out)
    assert {key.removeprefix("empty_"): value for key, value in report.items() if "empty" in key} == counts
    assert len(dumped(out)) == 5


def test_a_prompt_is_pinned_as_in_training(did, tmp_path):
    prompt, response = "the same a", "abaabbaa"
    report = did("inspect", prepared_pairs(tmp_path / "data", [("q" * 30, "a"), (prompt, response)])).out
    clean, kept, _, *gaps = report.partition("  clean   ")[2].splitlines()
    given = f"[BOS ... {' '.join(map(repr, prompt[-8:]))}]"
    assert clean == " ".join([given, *map(repr, response)])
    assert kept.startswith(f"  kept    {given} ")
    left = "".join(re.findall("[ab]", kept.removeprefix(f"  kept    {given}")))
    assert len(left) == len(gaps) - 1 == 4

    sides = (Sequences.of([[256, *(prompt + text).encode()]]) for text in (response, left))
    corrupted = NoisyBatch(*(PinnedSequences.after_prompts(side, len(prompt)) for side in sides), np.array([0.5]))
    gap, token, ratio = Kernels().n_ratios(corrupted.clean, corrupted.noisy, CPU)
    for number, line in enumerate(gaps, len(prompt)):
        targets = {letter: ratio[(gap == number) & (token == ord(letter))].sum().item() for letter in "ab"}
        expected = {(f"{value:.2g}", letter) for letter, value in targets.items() if value}
        assert set(re.findall(r"([\d.]+) x '(.)'", line)) == expected


def test_documents_with_no_tokens(did, tmp_path):
    assert "BOS  nothing" in did("inspect", prepared(tmp_path / "data", [""])).out
