import json
import re

from helpers import prepared
from launchers import inspection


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

    monkeypatch.setattr(inspection, "ALWAYS_CHECKED_BYTES", 0)
    assert "add --check" in did("inspect", folder).out
    assert json.loads(did("inspect", folder, "--json").out)["checked"] is False
    said = did("inspect", folder, "--check", status=2).err
    assert [shard for shard in shards if shard.name in said] == shards[1:3]
    shards[-1].unlink()
    assert f"{shards[-1].name} is missing" in did("inspect", folder, status=2).err


def test_documents_with_no_tokens(did, tmp_path):
    assert "BOS  nothing" in did("inspect", prepared(tmp_path / "data", [""])).out
