"""`did prepare hf:NAME` against a Hub of the test's own, which fails in each way that the real one does."""

import gzip
import io
import json
import os
import re
import runpy
import sys
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet
import pytest
import tokenizers

from did_megatron.checkpoints.huggingface.tokenizer import resolve_tokenizer
from did_megatron.console import IN_JOB
from did_megatron.data_pipeline import hub
from did_megatron.data_pipeline.parts import Settings
from did_megatron.data_pipeline.prepare import Preparation
from did_megatron.data_pipeline.sources import FindOptions, find_sources
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.errors import InputError, OutageError
from did_megatron.launchers import preparing
from helpers import slow

COMMIT = "c0" * 20
TEXTS = [f"document {number} {number**9}" for number in range(300)]
FAULTS = ["503", "429", "drop", "cut"]
# Without the card, the files in other/ would be taken for the dataset too.
CARD = "---\nconfigs:\n- config_name: default\n  data_files: [{split: train, path: [data/*]}]\n---\n"


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def parquet(texts):
    pyarrow.parquet.write_table(pa.table({"text": texts}), file := io.BytesIO(), row_group_size=50)
    return file.getvalue()


def answer(files, path, query):
    """The status and the body."""
    if match := re.fullmatch(r".*/resolve/\w+/(.*)", path):
        return (200, files[match[1]]) if match[1] in files else (404, b"")
    if not (match := re.fullmatch(r".*/tree/\w+/?(.*)", path)):
        return 200, json.dumps({"id": "some/name", "sha": COMMIT}).encode()
    entries = [{"type": "file", "path": name, "size": len(content)} for name, content in files.items()]
    entries += [{"type": "directory", "path": name} for name in ("data", "other")]
    pattern = (match[1] and f"{match[1]}/") + (".+" if "recursive=true" in query.lower() else "[^/]+")
    return 200, json.dumps([entry | {"oid": "0"} for entry in entries if re.fullmatch(pattern, entry["path"])]).encode()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """`fault` is asked what to do to each request. Pauses take no time, and add to `clock`."""
    files = {"README.md": CARD.encode(), "other/train.jsonl": jsonl(["not in the dataset"])}
    files |= {"data/a b.jsonl": jsonl(TEXTS[:200]), "data/c.jsonl.gz": gzip.compress(jsonl(TEXTS[200:]))}
    state = SimpleNamespace(
        files=files, fault=lambda request: "", headers={}, requests=Counter(), clock=0, tokens=set()
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url, wanted = urlsplit(self.path), self.headers.get("Range", "")
            request = f"{self.command} {unquote(self.path)} {wanted}"
            state.requests[request] += 1
            state.tokens.add(self.headers.get("Authorization"))
            fault, (status, body) = state.fault(request), answer(state.files, unquote(url.path), url.query)
            if fault in ("drop", "stall"):
                return time.sleep(3 * hub.TIMEOUT_SECONDS if fault == "stall" else 0)
            headers = {"X-Repo-Commit": COMMIT, "ETag": f"e{len(body)}"}
            if fault.isdigit():
                status, body, headers = int(fault), b"", state.headers
            elif status == 404:
                headers["X-Error-Code"] = "EntryNotFound"
            elif wanted:
                first, last = map(int, re.findall(r"\d+", wanted))
                status, body = 206, body[first : last + 1]
            self.send_response(status)
            for name, value in (headers | ({} if fault == "short" else {"Content-Length": len(body)})).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2] if fault in ("cut", "short") else body)

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    def sleep(seconds):
        state.clock += seconds

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        url, constants = f"http://127.0.0.1:{http.server_port}", huggingface_hub.constants
        for module, changes in {
            constants: {
                "ENDPOINT": url,
                "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
                "HF_HUB_OFFLINE": False,
                "HF_HUB_DISABLE_TELEMETRY": True,
                "HF_HUB_CACHE": str(tmp_path / "hub"),
            },
            datasets.config: {
                "HF_ENDPOINT": url,
                "HF_HUB_OFFLINE": False,
                "HF_DATASETS_CACHE": tmp_path / "datasets",
                "HF_UPDATE_DOWNLOAD_COUNTS": False,  # these two would ask other hosts
                "USE_PARQUET_EXPORT": False,
            },
            huggingface_hub.utils._http: {"time": SimpleNamespace(sleep=sleep, time=time.time)},
            huggingface_hub.file_download: {"time": SimpleNamespace(sleep=sleep, time=time.time)},
            hub.HubFile: {"DEFAULT_BLOCK_SIZE": 512},
        }.items():
            for name, value in changes.items():
                monkeypatch.setattr(module, name, value)
        for name, value in {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("HF_TOKEN", "ours")
        monkeypatch.chdir(tmp_path)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        yield state
        http.shutdown()


@pytest.fixture(scope="module", autouse=True)
def session_without_proxy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        huggingface_hub.get_session()
        yield


def prepare(did, *options, status=0):
    return did("prepare", "hf:some/name", "--out", "out", *options, status=status).err


def preparation(out):
    sources = find_sources(["hf:some/name"], FindOptions(), print)
    return Preparation(sources, Settings(shard_tokens=64), Tokenizer.named("bytes"), out)


def as_parquet(server):
    server.files = {"README.md": CARD.encode(), "data/a.parquet": parquet(TEXTS)}


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_downloads_that_fail_in_every_way_change_nothing(did, dumped, server, kind):
    if kind == "parquet":
        as_parquet(server)
    server.fault = lambda request: [*FAULTS, ""][(server.requests[request] - 1) % 5] if "bytes=" in request else ""
    prepare(did)
    assert dumped("out") == TEXTS
    assert server.clock >= 15
    assert server.tokens == {"Bearer ours"}


def test_a_download_that_stalls_is_made_again(did, dumped, server, monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.3)
    stalls = ["stall"]
    server.fault = lambda request: stalls.pop() if stalls and "bytes=" in request else ""
    prepare(did)
    assert dumped("out") == TEXTS
    assert server.clock == 1


@pytest.mark.parametrize(
    ("where", "fault"),
    [
        ("README.md", "cut"),
        (".huggingface.yaml", "503"),  # `datasets` would continue without it
        ("/tree/", "drop"),
        slow("/tree/", "stall"),
        ("/revision/", "429"),
        ("a b.jsonl", "drop"),
        ("c.jsonl.gz", "short"),
        ("a.parquet", "503"),
    ],
)
def test_a_failure_that_lasts_is_an_outage(server, tmp_path, monkeypatch, where, fault):
    if fault == "stall":
        monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.3)
    if "parquet" in where:
        as_parquet(server)
    server.fault = lambda request: fault if where in request else ""
    with pytest.raises(OutageError, match=r"^the Hub could not be reached"):
        preparation(tmp_path / "out").run(1, print)
    if where in ("a b.jsonl", "a.parquet"):
        assert server.clock == 183


@pytest.mark.parametrize("headers", [{"Retry-After": "97"}, {"RateLimit": '"api";r=0;t=97'}])
def test_the_pause_that_the_hub_asks_for_is_kept(did, server, headers):
    refusals = ["429"]
    server.headers = headers
    server.fault = lambda request: refusals.pop() if refusals and "bytes=" in request else ""
    prepare(did)
    assert server.clock == 98


@pytest.mark.parametrize(("fault", "message"), [("403", "403 Forbidden; if it is gated"), ("404", "404 Not Found")])
def test_a_refusal_is_not_waited_out(did, server, fault, message):
    server.fault = lambda request: fault if "bytes=" in request else ""
    assert f"a b.jsonl: {message}" in prepare(did, status=2)
    assert server.clock == 0


def test_a_worker_in_offline_mode_says_so(server, tmp_path, monkeypatch):
    job = preparation(tmp_path / "out")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"^Cannot reach .* offline mode"):
        job.run(1, print)


def test_a_pointer_on_the_hub(did, server):
    server.files["data/c.jsonl.gz"] = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d\nsize 9\n"
    assert "c.jsonl.gz is a Git LFS pointer" in prepare(did, status=2)


def test_an_outage_stops_a_tokenizer_unless_it_is_cached(server):
    server.files["tokenizer.json"] = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).to_str().encode()
    server.files["tokenizer_config.json"] = b'{"tokenizer_class": "PreTrainedTokenizerFast"}'
    server.fault = lambda request: "503"
    with pytest.raises(OutageError, match="could not be reached"):
        resolve_tokenizer("some/name")
    server.fault = lambda request: ""
    info = resolve_tokenizer("some/name").info
    server.fault, server.clock = lambda request: "503", 0
    assert (resolve_tokenizer("some/name").info, server.clock) == (info, 0)


def test_a_template_that_the_hub_refuses_is_not_taken_for_none(server):
    server.files["tokenizer.json"] = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).to_str().encode()
    server.files["tokenizer_config.json"] = b"{}"
    server.files["chat_template.jinja"] = b"ours"
    server.fault = lambda request: "403" if "jinja" in request else ""
    with pytest.raises(InputError, match="the Hub gave none"):
        resolve_tokenizer("some/name")
    server.fault = lambda request: ""
    assert resolve_tokenizer("some/name").info.chat_template == "ours"


def test_an_array_task_asks_for_no_listing_and_is_requeued_after_an_outage(
    dumped, server, tmp_path, capsys, monkeypatch
):
    preparation(tmp_path / "out").save(tmp_path)
    (tmp_path / ".out.partial").mkdir()
    server.requests.clear()
    server.fault = lambda request: "429"
    monkeypatch.setenv(IN_JOB, "1")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "0", "1", "1"])
    with pytest.raises(SystemExit) as failure:
        runpy.run_path(preparing.__file__, run_name="__main__")
    assert failure.value.code == os.EX_TEMPFAIL
    assert capsys.readouterr().err.splitlines()[-1].startswith("error: the Hub could not be reached")
    server.fault = lambda request: ""
    huggingface_hub.HfFileSystem.clear_instance_cache()
    preparing._run_task(tmp_path, 0, 1, 1)
    assert "documents 300," in capsys.readouterr().out
    assert dumped("out") == TEXTS
    assert all(f"/resolve/{COMMIT}/data/" in request for request in server.requests)


def test_a_machine_with_no_network_is_told_soon(server, monkeypatch):
    def unreachable(*_):
        raise hub.httpx.ConnectError("Name or service not known")

    monkeypatch.setattr(hub.httpx.HTTPTransport, "handle_request", unreachable)
    with pytest.raises(OutageError, match="could not be reached"):
        resolve_tokenizer("some/name")
    assert server.clock <= 10
