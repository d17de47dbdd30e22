"""Whom the server answers, what a client cannot hold up, and how it stops."""

import contextlib
import json
import signal
import socket
import threading
import tracemalloc
from functools import partial

import pytest

from did_megatron.data_pipeline import chat_templates
from did_megatron.data_pipeline.chat import ChatFormat
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.generation.inference import InferenceModel, TooLongError
from did_megatron.launchers.cli import main
from did_megatron.serving import app
from did_megatron.serving.requests import ApiError, CompletionRequest
from helpers import forked, free_port, wait_until
from small_servers import Server, held, model_of, reply_on, served, service_of

QUICK = {"steps": 2, "seed": 0}
CHAT = QUICK | {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module")
def model():
    return model_of()


@pytest.fixture(scope="module")
def server(model):
    with served(model, trusted=["did.example"]) as running:
        yield running


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # through an SSH tunnel
        ({"Host": "[::1]:9000", "Origin": "http://[::1]:9000"}, 200),
        ({"Host": "DID.example", "Origin": "https://did.example"}, 200),  # proxies that --allow-host names
        ({"Origin": "https://did.example"}, 200),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:8000", "Origin": "http://localhost:3000"}, 403),
        ({"Host": "other.example:8000", "Origin": "http://other.example:8000"}, 403),  # its name now points here
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "node7"}, 403),
        ({"Host": "["}, 403),
    ],
    ids=str,
)
def test_with_no_key_no_other_site_may_call(server, headers, status):
    for path, body in (("/v1/completions", QUICK), ("/v1/models", None), ("/health", None)):
        assert server.ask(path, body, **headers)[0] == status


def test_on_a_network_it_answers_to_the_networks_own_names(model, monkeypatch):
    monkeypatch.setattr(socket, "getfqdn", lambda: "node7.lab.example")
    names = ["192.0.2.7:8000", "node7", "node7.lab.example", "host.docker.internal", "other.example"]
    with served(model, is_loopback=False) as server:
        assert [server.ask("/v1/models", Host=name)[0] for name in names] == [200, 200, 200, 200, 403]
        assert server.ask("/v1/completions", QUICK, Origin="http://other.example")[0] == 403


def test_with_a_key_any_proxy_works(model):
    with served(model, "key") as server:
        assert server.ask("/v1/completions", QUICK, Host="inner.example", Origin="https://outer.example")[0] == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"top_logprobs": 0, "logprobs": False, "parallel_tool_calls": False, "modalities": ["text"]},
        {"tool_choice": "auto", "tools": [], "parallel_tool_calls": True, "function_call": "auto", "functions": []},
        {"reasoning_effort": "none", "verbosity": "medium", "logit_bias": {"5": 0}, "stop": "", "audio": None},
        {"prompt_cache_retention": "24h", "prediction": {"type": "content", "content": "Hello"}},
        {"stream_options": {"include_usage": None}, "extra_body": {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_asks_for_nothing_changes_nothing(server, fields):
    create = partial(server.client.chat.completions.create, model="m", messages=CHAT["messages"])
    asked = fields | {"extra_body": fields.get("extra_body", {}) | QUICK}
    assert create(**asked).choices == create(extra_body=QUICK).choices


def test_a_field_that_asks_for_something_is_refused_by_name(server):
    asking = {"top_logprobs": 1, "tool_choice": "required", "modalities": ["text", "audio"], "min_p": 0.1}
    asking |= {"tools": [{"type": "function"}], "reasoning_effort": "high", "web_search_options": {}, "best_of": 2}
    for name, value in asking.items():
        status, reply = server.ask("/v1/chat/completions", CHAT | {name: value})
        assert (status, reply["error"]["param"]) == (400, name)
    assert server.ask("/v1/completions", QUICK | {"n": 2, "best_of": 2})[0] == 200


@pytest.mark.parametrize(
    "prompt", [[1] * 10**5, [[1], *[None] * 10**5], [[0.5] * 10**5]], ids=["ids", "nulls", "floats"]
)
def test_a_long_list_is_not_described_item_by_item(model, prompt):
    body = json.dumps({"prompt": prompt})
    service = service_of(model)
    tracemalloc.start()
    try:
        with pytest.raises((ApiError, TooLongError)):
            CompletionRequest.parse(body).templates(service)
        assert tracemalloc.get_traced_memory()[1] < 20 * len(body)
    finally:
        tracemalloc.stop()


def test_prompts_that_cannot_run_are_not_all_encoded(server, monkeypatch):
    encode, texts = Tokenizer.encode, []
    monkeypatch.setattr(Tokenizer, "encode", lambda self, some: texts.extend(some) or encode(self, some))
    assert "limit is 4" in server.ask("/v1/completions", {"prompt": ["a"] * 1000})[1]["error"]["message"]
    assert server.ask("/v1/completions", {"prompt": ["a" * 99] * 4})[1]["error"]["code"] == "context_length_exceeded"
    assert texts == ["a" * 99]


def test_slow_chat_templates_hold_up_no_completion(server, monkeypatch):
    prompt, entered, gate = ChatFormat.prompt, threading.Event(), threading.Event()
    monkeypatch.setattr(ChatFormat, "prompt", lambda *given: entered.set() or (gate.wait(90) and prompt(*given)))
    chats = [server.send("/v1/chat/completions", CHAT) for _ in range(40)]  # more than there are threads
    try:
        assert entered.wait(60)
        assert server.ask("/v1/completions", QUICK)[0] == 200
    finally:
        for connection in chats[1:]:
            connection.close()
        gate.set()
    assert reply_on(chats[0])[0] == 200


def test_a_template_past_its_limit_is_a_400(model, monkeypatch):
    monkeypatch.setattr(chat_templates, "MAX_SECONDS", 0.01)
    endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{{ messages[0].content }}"
    tokenizer = model.tokenizer.with_info(chat_template=endless)
    with served(InferenceModel(model.network, model.objective, tokenizer)) as server:
        status, reply = server.ask("/v1/chat/completions", CHAT)
    assert status == 400 and "ran past its limit" in reply["error"]["message"]


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        (b"", b""),
        (b"POST /v1/completions HTTP/1.1\r\nHo", b""),
        (b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{", b"HTTP/1.1 408"),
    ],
    ids=["nothing", "headers", "body"],
)
def test_a_client_that_stalls_is_dropped(server, monkeypatch, sent, answer):
    monkeypatch.setattr(app, "CLIENT_SECONDS", 0.2)
    with socket.create_connection(("127.0.0.1", server.port), 10) as connection, connection.makefile("rb") as reader:
        connection.sendall(sent)
        assert reader.read()[:12] == answer


def is_listening(server):
    with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", server.port)):
        return True
    return False


@contextlib.contextmanager
def stopping(model):
    """A server that was told to stop while one request ran and a stream waited."""
    with served(model) as server, held(model) as gate:
        running = server.send("/v1/completions", QUICK | {"n": 4})
        server.wait_for(4, 0)
        waiting = server.send("/v1/completions", QUICK | {"stream": True})
        server.wait_for(4, 1)
        server.uvicorn.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: not is_listening(server))
        with contextlib.closing(waiting):
            yield server, gate, running, waiting


def test_a_stopping_server_waits_for_the_model_however_long(model, monkeypatch):
    with stopping(model) as (server, gate, running, waiting):
        monkeypatch.setattr(app, "CLIENT_SECONDS", 0.2)
        server.thread.join(0.6)
        gate.set()
        status, reply = reply_on(running)
        assert (status, len(reply["choices"])) == (200, 4)
        assert b"finish_reason" in waiting.getresponse().read()


def test_ctrl_c_then_ends_the_requests_in_openais_shape(model):
    with stopping(model) as (server, _, running, waiting):
        server.uvicorn.handle_exit(signal.SIGINT, None)
        status, reply = reply_on(running)
        assert (status, reply["error"]["type"]) == (503, "server_error")
        assert b"the server was stopped" in waiting.getresponse().read()


@pytest.mark.slow
def test_did_serve_guards_itself_and_drains_at_sigterm(finished_run):
    server = Server(free_port())

    def meanwhile(processes):
        wait_until(lambda: is_listening(server))
        assert [server.ask("/v1/models", Host=name)[0] for name in ("did.example", "other.example")] == [200, 403]
        running = server.send("/v1/completions", {"steps": 400, "n": 4, "seed": 0})
        server.wait_for(4, 0)
        processes[0].terminate()
        assert reply_on(running)[0] == 200

    command = ["serve", str(finished_run), "--port", str(server.port), "--allow-host", "did.example"]
    result = forked(main, command, meanwhile=meanwhile)
    assert result.statuses == [-signal.SIGTERM] and "Traceback" not in result.stderr
