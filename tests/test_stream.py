import json
import random
import shutil

import pytest

from data_pipeline import prepare as preparing
from data_pipeline.errors import InputError
from data_pipeline.readers import ReadOptions
from data_pipeline.shards import Dataset
from data_pipeline.stream import SHARDS_PER_POOL, Stream
from helpers import write_index, write_jsonl

BOS = 256
TEXTS = [f"{number}:" * (number % 9) for number in range(300)]


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "BLOCK_CHARACTERS", 60)
    monkeypatch.setattr(preparing, "SHARD_TOKENS", 150)
    manifest = preparing.prepare([write_jsonl(tmp_path / "a.jsonl", TEXTS)], tmp_path / "out", "bytes", ReadOptions())
    assert len(manifest.shards) > 2 * SHARDS_PER_POOL
    return Dataset(tmp_path / "out")


def bodies(stream, position, count):
    batch = stream.take(position, count)
    assert all(batch[index][0] == BOS for index in range(count))
    return [batch[index][1:].tolist() for index in range(count)]


def expected_epoch(dataset, mode, room):
    if mode == "variable":
        return [list(text[start : start + room].encode()) for text in TEXTS for start in range(0, len(text) or 1, room)]
    texts, windows = iter(TEXTS), []
    for shard in dataset.manifest.shards:
        joined = [token for _ in range(shard.documents) for token in (*next(texts).encode(), BOS)]
        windows += [joined[end - room : end] for end in range(room, len(joined) + 1, room)]
    return windows


@pytest.mark.parametrize("mode", ["fixed", "variable"])
@pytest.mark.parametrize("seq_len", [2, 9, 160])
def test_each_epoch_has_every_example_once_in_a_new_order(dataset, mode, seq_len):
    stream, expected = Stream(dataset, mode, seq_len, seed=0), expected_epoch(dataset, mode, seq_len - 1)
    first, second = (bodies(stream, epoch * len(expected), len(expected)) for epoch in (0, 1))
    assert sorted(first) == sorted(second) == sorted(expected)
    assert first != second
    assert first != bodies(Stream(dataset, mode, seq_len, seed=1), 0, len(expected))


@pytest.mark.parametrize("mode", ["fixed", "variable"])
def test_a_position_holds_the_same_example_however_it_is_reached(dataset, mode):
    whole, rng = bodies(Stream(dataset, mode, 9, seed=0), 0, 2000), random.Random(0)
    seeking = Stream(dataset, mode, 9, seed=0)
    for _ in range(20):
        position, count = rng.randrange(1700), rng.randrange(1, 300)
        assert bodies(seeking, position, count) == whole[position : position + count]


def test_too_little_text_for_one_window(dataset):
    with pytest.raises(InputError, match=r"too few for one window of data\.seq_len=1000"):
        Stream(dataset, "fixed", 1000, seed=0)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "is damaged: it has 2,000 bytes"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b":\0", b";\0")), "is damaged: its checksum"),
    ],
)
def test_a_bad_shard_stops_the_stream_with_its_name(dataset, harm, message):
    harm(dataset.folder / "shard-000003.tar")
    with pytest.raises(InputError, match=rf"shard-000003\.tar {message}"):
        Stream(Dataset(dataset.folder), "fixed", 9, seed=0).take(0, 1000)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"format": "x"}, "does not describe"),
        ({"shards": 1}, "did-megatron: shards"),
    ],
)
def test_a_manifest_that_cannot_be_read(data, tmp_path, change, message):
    manifest = shutil.copytree(data, tmp_path / "copy") / "manifest.json"
    write_index(manifest, json.loads(manifest.read_text()) | change)
    with pytest.raises(InputError, match=message):
        Dataset(manifest.parent)
