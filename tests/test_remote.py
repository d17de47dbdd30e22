"""Shards from an HTTP server of the test's own, and from fsspec's store in memory."""

import itertools
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import fsspec
import pytest

from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline import examples, remote
from did_megatron.data_pipeline.dataset import Dataset
from did_megatron.data_pipeline.examples import Cutting
from did_megatron.data_pipeline.remote import Access
from did_megatron.data_pipeline.stream import Stream
from did_megatron.errors import DamagedError, InputError, OutageError
from helpers import assert_identical_runs, contents, metrics, prepared, saved_steps, slow, train

FAULTS = ["503", "drop", "cut", "cut with no length", "flip", "stall", "429"]
SHARD = "shard-00000-00002.tar"


def shrink_groups():
    examples.GROUP_TOKENS, remote.FIRST_PAUSE_SECONDS = 64, 0.001


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(examples, "GROUP_TOKENS", 64)
    monkeypatch.setattr(remote, "FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("remote") / "data", [f"text {n}" for n in range(200)], shard_tokens=64)


@pytest.fixture
def server(folder):
    """`fault` is asked what to do to each request."""
    state = SimpleNamespace(fault=lambda name: "", requests=Counter())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.removeprefix("/data/")
            state.requests[name] += 1
            fault, content = state.fault(name), (folder / name).read_bytes()
            if fault.isdigit():
                return self.send_error(int(fault))
            if fault in ("drop", "stall"):
                return time.sleep(2 * remote.TIMEOUT_SECONDS if fault == "stall" else 0)
            self.send_response(200)
            if fault != "cut with no length":
                self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content[:300] if "cut" in fault else content.replace(b"0", b"1") if fault else content)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        state.url = f"http://127.0.0.1:{http.server_port}/data/"
        yield state
        http.shutdown()


def tokens(location, **access):
    return Stream(str(location), Cutting("variable", 8), 0, Access(**access)).take(0, 800).tokens.tolist()


def cached(tmp_path):
    return list(tmp_path.glob("cache/did-megatron/shards/[!.]*"))


def test_a_server_that_keeps_failing_changes_nothing(folder, server, monkeypatch):
    monkeypatch.setattr(remote, "TIMEOUT_SECONDS", 0.2)
    faults = itertools.chain(FAULTS, itertools.cycle(fault for fault in FAULTS if fault != "stall"))
    said = []
    server.fault = lambda name: next(faults) if server.requests[name] <= (7 if name == "manifest.json" else 2) else ""
    assert tokens(server.url, say=said.append) == tokens(folder)
    assert len(said) > len(server.requests) > 20


@pytest.mark.parametrize(
    ("fault", "requests", "message"),
    [("503", 4, "503.*gave up after 3 retries"), ("flip", 4, "checksum"), ("404", 1, "is missing"), ("403", 1, "403")],
)
def test_retries_are_bounded(server, fault, requests, message):
    server.fault = lambda name: fault if name == SHARD else ""
    with pytest.raises(OutageError if requests > 1 else DamagedError, match=f"{SHARD} .*{message}"):
        tokens(server.url, retries=3)
    assert server.requests[SHARD] == requests


@pytest.mark.parametrize("fault", ["503", slow("stall"), ""])
def test_ranks_share_one_round_of_retries(server, monkeypatch, fault):
    arrived, make_lock = threading.Semaphore(0), remote.FileLock
    monkeypatch.setattr(remote, "FileLock", lambda path: arrived.release() or make_lock(path))
    monkeypatch.setattr(remote, "TIMEOUT_SECONDS", 0.2 if fault == "stall" else 60)
    datasets = [Dataset(server.url, Access(retries=2)) for _ in range(8)]
    shard = datasets[0].manifest.shards[2]

    def once_all_wait(name):
        if server.requests[name] == 1:
            for _ in datasets:
                arrived.acquire(timeout=30)
        return fault if fault or server.requests[name] > 1 else "503"

    server.fault = once_all_wait
    with ThreadPoolExecutor(len(datasets)) as ranks:
        errors = [read.exception() for read in [ranks.submit(dataset.read, shard) for dataset in datasets]]
    assert server.requests[SHARD] == (3 if fault else 2)
    assert {type(error) for error in errors} == {OutageError if fault else type(None)}
    assert len(set(map(str, errors))) == 1

    server.fault = lambda name: ""  # the outage is not held against a later reader
    assert len(datasets[0].read(shard).documents) == shard.documents


def test_readers_share_one_download_and_a_spoiled_copy_is_replaced(folder, server, tmp_path):
    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(tokens, [server.url] * 3)) == [tokens(folder)] * 3
    shards = [name for name in server.requests if name.endswith(".tar")]
    assert {server.requests[name] for name in shards} == {1}
    cached(tmp_path)[0].write_bytes(b"cut")
    assert tokens(server.url) == tokens(folder)
    assert sum(server.requests[name] for name in shards) == len(shards) + 1


@pytest.mark.parametrize("kept", [0, 3])
def test_the_cache_keeps_the_newest_shards_that_fit(server, tmp_path, kept):
    shards = Dataset(server.url).manifest.shards
    dataset = Dataset(server.url, Access(cache_gib=sum(shard.size for shard in shards[10 - kept : 10]) / 2**30))
    for shard in shards[:10]:
        dataset.read(shard)
        time.sleep(0.02)  # file times are coarse
    assert {path.stem for path in cached(tmp_path)} == {shard.sha256 for shard in shards[10 - kept : 10]}


def test_an_object_store(folder, dumped):
    fsspec.filesystem("memory").pipe({f"/bucket/{name}": content for name, content in contents(folder).items()})
    assert tokens("memory://bucket") == tokens(folder)
    assert dumped("memory://bucket") == dumped(folder)
    with pytest.raises(InputError, match="cannot read nothing://bucket"):
        Dataset("nothing://bucket")


@pytest.mark.slow
def test_a_lost_shard_stops_all_ranks_with_a_save_and_the_run_goes_on_from_a_copy(folder, server, tmp_path):
    run, settings = tmp_path / "run", {"train.steps": 30, "data.cache_dir": tmp_path / "shards", "data.retries": 1}
    stream = Stream(server.url, Cutting("variable", 24), derive_seed(0, "data.train"))
    stream.take(199, 1)
    late = next(name for name in server.requests if name.endswith(".tar"))  # of the epoch's last pool
    server.fault = lambda name: "503" if name == late else ""
    options = {"ranks": 2, "prelude": shrink_groups}
    assert f"{late} could not be read" in train(run, server.url, settings, status=2, **options).stderr.splitlines()[-1]
    assert saved_steps(run) == [metrics(run)[-1]["step"]]
    train(run, folder, settings, **options)
    train(tmp_path / "unbroken", folder, settings, **options)
    assert_identical_runs(run, tmp_path / "unbroken")


def test_a_shard_missing_from_disk_is_found_before_the_first_step(folder, tmp_path):
    (shutil.copytree(folder, tmp_path / "copy") / SHARD).unlink()
    assert f"{SHARD} is missing" in train(tmp_path / "run", tmp_path / "copy", status=2, prelude=shrink_groups).stderr
    assert not (tmp_path / "run").exists()
