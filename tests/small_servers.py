"""Random models under each kind of tokenizer, and a server for one in a thread of this process."""

import contextlib
import functools
import http.client
import json
import socket
import threading

import openai
import torch

from did_megatron.core.state import SamplerState
from did_megatron.data_pipeline.chat import ChatFormat
from did_megatron.generation.inference import InferenceModel
from did_megatron.objectives import objective_for
from did_megatron.serving.access import AccessRules
from did_megatron.serving.batcher import Batcher
from did_megatron.serving.requests import Service
from did_megatron.serving.server import DrainingServer
from helpers import random_network, small_recipe, wait_until
from small_tokenizers import tokenizer_of


def model_of(objective="did", kind="bytes", mode="variable", length=64, keys=None):
    tokenizer = tokenizer_of(kind)
    shape = {"objective.name": objective, "data.mode": mode, "data.seq_len": length, "model.layers": 1}
    recipe = small_recipe(shape | (keys or {}))
    size, separator = tokenizer.info.vocab_size, tokenizer.info.separator
    return InferenceModel(random_network(recipe, size).eval(), objective_for(recipe, size, separator), tokenizer)


def service_of(model):
    return Service(model, ChatFormat(model.tokenizer), "m", 4)


def reciter(monkeypatch, text, kind="bytes"):
    """A causal model that answers anything with `text`."""
    model = model_of("causal", kind)
    line = torch.tensor([*model.tokenizer.encode_after_text(text), model.tokenizer.info.separator])
    monkeypatch.setattr(SamplerState, "draw_tokens", lambda state, *_: line[state.step - 1])
    return model


class Server:
    """A client's view of one."""

    def __init__(self, port, key=None):
        self.port = port
        self.key = key
        self.url = f"http://127.0.0.1:{port}"

    @functools.cached_property
    def client(self):
        http_client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=self.key or "unused", max_retries=0, http_client=http_client
        )

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = json.dumps(body) if isinstance(body, dict) else body
        key = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        connection.request("GET" if body is None else "POST", path, content, key | headers)
        return connection

    def ask(self, path, body=None, **headers):
        return reply_on(self.send(path, body, **headers))

    def wait_for(self, running, waiting):
        wait_until(lambda: self.ask("/health")[1] == {"running": running, "waiting": waiting}, 20, 0.005)


def reply_on(connection):
    with contextlib.closing(connection):
        return (response := connection.getresponse()).status, json.load(response)


@contextlib.contextmanager
def served(model, key=None, trusted=(), is_loopback=True, name="small"):
    """It always listens on loopback. `is_loopback` is only what it is told."""
    uvicorn = DrainingServer(Batcher(model, 4, 4), name, AccessRules(key, "127.0.0.1", is_loopback, trusted))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(listener.getsockname()[1], key)
        server.uvicorn = uvicorn
        server.thread = threading.Thread(target=uvicorn.run, args=([listener],), daemon=True)
        server.thread.start()
        try:
            yield server
        finally:
            uvicorn.should_exit = True
            server.thread.join(60)
    assert not server.thread.is_alive()


@contextlib.contextmanager
def held(model):
    """The model takes no step until the event is set."""
    gate = threading.Event()
    hook = model.network.embedding.register_forward_pre_hook(lambda *_: gate.wait(60) and None)
    try:
        yield gate
    finally:
        gate.set()
        hook.remove()
