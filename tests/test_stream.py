import itertools
import json
import random
import shutil
import threading
from collections import Counter

import pytest

from did_megatron.data_pipeline import examples
from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.locations import absolute_mix, parse_mix
from did_megatron.data_pipeline.stream import POOL_GROUPS, Stream
from did_megatron.errors import InputError
from helpers import prepared, slow, wait_until, write_index

BOS, GROUP = 256, 150
TEXTS = [f"{number}:" * (number % 9) for number in range(300)]
KINDS = [("fixed", "split"), ("variable", "split"), ("variable", "truncate")]


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(examples, "GROUP_TOKENS", GROUP)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("stream") / "digits", TEXTS, shard_tokens=80)


@pytest.fixture
def reads(monkeypatch):
    """Each shard that is read, and the thread that reads it."""
    seen, read = [], Dataset.read
    earlier = set(threading.enumerate()) - {threading.current_thread()}  # they may still read ahead for another test

    def recorded(self, shard):
        if threading.current_thread() not in earlier:
            seen.append((shard.name, threading.get_ident()))
        return read(self, shard)

    monkeypatch.setattr(Dataset, "read", recorded)
    return seen


def bodies(stream, position, count):
    batch = stream.take(position, count)
    assert all(batch[index][0] == BOS for index in range(count))
    return [batch[index][1:].tolist() for index in range(count)]


def expected_epoch(folder, texts, cutting):
    """As docs/data.md words it."""
    room = cutting.seq_len - 1
    if cutting.mode == "variable":
        last = (lambda text: len(text) or 1) if cutting.long_documents == "split" else (lambda text: 1)
        return [list(text[start : start + room].encode()) for text in texts for start in range(0, last(text), room)]
    texts, groups = iter(texts), [[]]
    for shard in json.loads((folder / "manifest.json").read_text())["shards"]:
        if len(groups[-1]) >= GROUP:
            groups.append([])
        groups[-1] += [token for _ in range(shard["documents"]) for token in (*next(texts).encode(), BOS)]
    return [joined[end - room : end] for joined in groups for end in range(room, len(joined) + 1, room)]


@pytest.mark.parametrize("seed", [*range(4), *map(slow, range(4, 30))])
def test_each_epoch_has_every_example_once_and_a_position_is_the_same_however_it_is_reached(tmp_path, seed):
    rng = random.Random(seed)
    texts = ["x" * 70, *(f"{number}:" * rng.choice([0, 1, 2, 5, 30]) for number in range(rng.choice([1, 20, 200])))]
    folder = prepared(tmp_path / "data", texts, shard_tokens=rng.choice([64, 200, 2**24]))
    mode, long_documents = KINDS[seed % 3]
    cutting = Cutting(mode, rng.choice([2, 3, 8, 13, 64]), long_documents)
    stream, expected = Stream(str(folder), cutting, seed), expected_epoch(folder, texts, cutting)
    size = len(expected)
    whole = bodies(stream, 0, 3 * size)
    for epoch in range(3):
        assert sorted(whole[epoch * size : (epoch + 1) * size]) == sorted(expected)
    assert stream.mean_length == pytest.approx(1 + sum(map(len, expected)) / size)
    for _ in range(5):
        position, count = rng.randrange(2 * size), rng.randint(1, size)
        seeking = rng.choice([stream, Stream(str(folder), cutting, seed)])
        assert bodies(seeking, position, count) == whole[position : position + count]


def test_the_order_mixes_shards_and_changes_with_the_epoch_and_the_seed(folder):
    def order(seed, epoch):
        stream = Stream(str(folder), Cutting("variable", 64), seed)
        return [int(bytes(body).split(b":")[0]) for body in bodies(stream, epoch * len(TEXTS), len(TEXTS)) if body]

    first = order(0, 0)
    assert sum(abs(a - b) < 10 for a, b in itertools.pairwise(first)) < 0.3 * len(first)
    for other in (order(0, 1), order(1, 0)):
        assert len(set(first[:60]) & set(other[:60])) < 40


@pytest.mark.parametrize(
    ("kind", "report"),
    list(
        zip(
            KINDS,
            [
                "2 examples an epoch (5 tokens fill no window)",
                "1 long documents are split into 3",
                "1 long documents are truncated, and lose 9 tokens",
            ],
            strict=True,
        )
    ),
)
def test_what_was_cut_is_reported(tmp_path, kind, report):
    folder = prepared(tmp_path / "data", ["x" * 16, "x"])
    assert report in str(Stream(str(folder), Cutting(kind[0], 8, kind[1]), 0))


def test_a_seek_reads_one_pool_and_the_next_is_read_ahead_in_another_thread(folder, reads):
    stream = Stream(str(folder), Cutting("variable", 8), 0)
    size = stream.sources[0].examples.size
    assert not reads
    position = 10**12 * size
    stream.take(position, 1)
    pool = len(reads)
    assert 4 < pool <= 2 * POOL_GROUPS < len(stream.datasets[0].manifest.shards) / 2
    stream.take(position + size // 5, 1)  # there are four pools, so this is late in the first
    wait_until(lambda: len(reads) > pool + 4, 10)
    assert threading.get_ident() not in {thread for _, thread in reads}


def test_a_small_dataset_is_read_once(data, reads):
    Stream(str(data), Cutting("fixed", 9), 0).take(0, 5000)
    assert len(reads) == 1


@pytest.mark.parametrize("mode", [slow("fixed"), "variable"])
def test_a_mix_keeps_its_shares_its_epochs_and_its_positions(folder, tmp_path, mode):
    long, short = [letter * 30 for letter in "abcdefg"], list("ABC") * 9
    folders = [folder, prepared(tmp_path / "long", long), prepared(tmp_path / "short", short)]
    mix, cutting = "5:{}, 3:{},2.0:{}".format(*folders), Cutting(mode, 32)
    whole = bodies(stream := Stream(mix, cutting, 0), 0, 9000)

    def source_of(body):
        text = bytes(token for token in body if token != BOS)
        return 1 if text.islower() else 2 if text.isupper() else 0

    tokens = Counter()
    for body in whole:
        tokens[source_of(body)] += len(body) + 1
    assert [tokens[index] / tokens.total() for index in range(3)] == pytest.approx([0.5, 0.3, 0.2], abs=0.005)
    assert tokens.total() / len(whole) == pytest.approx(stream.mean_length, rel=0.01)
    for index, texts in enumerate((TEXTS, long, short)):
        expected = expected_epoch(folders[index], texts, cutting)
        assert sorted([body for body in whole if source_of(body) == index][: len(expected)]) == sorted(expected)
    for position in random.Random(0).sample(range(8000), 10):
        assert bodies(Stream(mix, cutting, 0), position, 50) == whole[position : position + 50]
    assert stream.fingerprint == Stream(".5:{},.3:{},.2:{}".format(*folders), cutting, 0).fingerprint
    assert stream.fingerprint != Stream("5:{},3:{},1:{}".format(*folders), cutting, 0).fingerprint


def test_how_a_mix_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_mix("a,1:b") == [(1, "a,1:b")]
    assert parse_mix("3:http://localhost:80/a,b, 1:c") == [(0.75, "http://localhost:80/a,b"), (0.25, "c")]
    assert absolute_mix("3:s3://a/b, 1e0:c") == f"3:s3://a/b,1e0:{tmp_path}/c"
    for text in ("0:a,1:b", "1:a,-1:b", "1:", "http://me:secret@localhost/a", "http://localhost/a?key=secret"):
        with pytest.raises(InputError) as refusal:
            parse_mix(text)
        assert "secret" not in str(refusal.value)


def test_lengths_that_cannot_be_served(folder, monkeypatch):
    with pytest.raises(InputError, match=r"too few for one window of data\.seq_len=1000"):
        Stream(str(folder), Cutting("fixed", 1000), seed=0)
    monkeypatch.setattr(examples, "MAX_RECOUNTED_TOKENS", 1000)
    with pytest.raises(InputError, match="choose a power of two"):
        Stream(str(folder), Cutting("variable", 9), seed=0)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:2000]), "is damaged: it has 2,000 bytes"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b":\0", b";\0")), "is damaged: its checksum"),
    ],
)
def test_a_bad_shard_stops_the_stream_with_its_name(folder, tmp_path, harm, message):
    stream = Stream(str(copy := shutil.copytree(folder, tmp_path / "copy")), Cutting("fixed", 9), seed=0)
    harm(copy / "shard-00000-00003.tar")
    with pytest.raises(InputError, match=rf"shard-00000-00003\.tar {message}"):
        stream.take(0, 1000)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.update(version=2), "format version 2"),
        (lambda content: content.update(format="x"), "is not in the format"),
        (lambda content: content.update(shards=1), "did-megatron: shards"),
        (lambda content: content["shards"][0].update(name="../shard.tar"), "shards.0.name"),
        (lambda content: content["shards"][0].update(sha256="../x"), "shards.0.sha256"),
        (lambda content: content["shards"][0].update(documents=99), "does not hold the documents"),
        (lambda content: content["tokenizer"].update(vocab_size=9), "does not hold the documents and ids"),
    ],
)
def test_a_manifest_that_cannot_be_right(data, tmp_path, change, message):
    manifest = shutil.copytree(data, tmp_path / "copy") / "manifest.json"
    change(content := json.loads(manifest.read_text()))
    write_index(manifest, content)
    with pytest.raises(InputError, match=message):
        Stream(str(manifest.parent), Cutting("fixed", 9), seed=0).take(0, 1)
