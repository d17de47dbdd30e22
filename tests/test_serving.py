"""`did chat` and `did serve`, through the real `openai` client."""

import contextlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

import did_megatron
from did_megatron.checkpoints.weights import find_weights
from did_megatron.data_pipeline.chat import ChatFormat
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.generation.answers import Answer, AnswerReader
from did_megatron.generation.inference import InferenceModel
from did_megatron.launchers.cli import main
from did_megatron.serving.batcher import Batcher, Generation
from did_megatron.serving.replies import Completion
from did_megatron.serving.requests import ApiError, ChatRequest, CompletionRequest
from helpers import CPU, slow, train_each
from small_servers import Server, served, service_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's `completions`

KEY = "a secret"
SOUNDS = {"cat": "meow", "dog": "woof", "cow": "moo moo"}
SLOW = {"steps": 4096, "n": 4}


def said(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def trained(work, settings):
    shared = {"data.seq_len": 48, "train.batch_size": 24, "eval.samples": 0, "optimizer.lr": 5e-3, "log.every": 100}
    train_each([(work / name, work / "data", shared | keys) for name, keys in settings.items()])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """An untrained DID model, and a causal one that gives an animal's sound and, asked who made it, the animal."""
    work = tmp_path_factory.mktemp("chat")
    lines = (json.dumps({"messages": said(animal, sound, "who", animal)}) for animal, sound in SOUNDS.items())
    (work / "chats.jsonl").write_text("\n".join(list(lines) * 2))
    for command in ("tokenizer --vocab-size 300 --out {0}/bpe", "prepare --tokenizer {0}/bpe --out {0}/data"):
        assert main([*command.format(work).split(), str(work / "chats.jsonl")]) == 0
    trained(work, {"did": {"train.steps": 1}, "causal": {"train.steps": 80, "objective.name": "causal"}})
    return work


@pytest.fixture(scope="module")
def tuned(runs):
    """The DID model, fine-tuned to give the same answers."""
    trained(runs, {"tuned": {"train.steps": 300, "run.init_from": runs / "did"}})
    return runs / "tuned"


@pytest.fixture(scope="module")
def causal(runs):
    return runs / "causal"


@contextlib.contextmanager
def serving(model):
    command = [sys.executable, "-m", "did_megatron.launchers.cli", "serve", model, "--port", "0"]
    options = {"env": os.environ | {"DID_API_KEY": KEY}, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--batch-size", "4", "--queue", "4"], text=True, **options) as process:
        try:
            yield Server(int(re.search(r"http://127\.0\.0\.1:(\d+)/", process.stdout.readline())[1]), KEY)
        finally:
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=60)[1]
    assert not errors


@pytest.fixture(scope="module")
def server(runs):
    with served(InferenceModel.of(find_weights(runs / "did"), CPU), KEY, name="did") as running:
        yield running


@pytest.fixture(scope="module")
def causal_server(causal):
    with served(InferenceModel.of(find_weights(causal), CPU)) as running:
        yield running


@pytest.fixture(scope="module")
def tuned_server(tuned):
    with serving(tuned) as running:
        assert [model.id for model in running.client.models.list()] == ["tuned"]
        yield running


@pytest.fixture
def chat(did, monkeypatch):
    def run(model, typed, *options, status=0):
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        return did("chat", model, "--seed", 0, "--temperature", 0, *options, status=status)

    return run


@pytest.mark.parametrize("name", [slow("tuned"), "causal"])
def test_did_chat_answers_and_remembers(chat, runs, request, name):
    result = chat(request.getfixturevalue(name), "cat\nwho\n\n/clear\ndog\r\nwho\n/clear\ncow\n")
    assert (result.out.split("\n"), result.err) == (["meow", "cat", "woof", "dog", "moo moo", ""], "")


def test_did_chat_says_what_it_forgets_or_cannot_fit(chat, runs, finished_run):
    assert "messages are forgotten" in chat(runs / "causal", "cat\n" * 6).err
    assert "hold at most 47" in chat(runs / "did", "?" * 50, status=2).err
    assert "no chat template" in chat(finished_run, "").err


def test_a_terminal_shows_the_answer_growing(chat, runs, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert chat(runs / "causal", "cat\n").out.count("\x1b[2K") > 1


@pytest.mark.parametrize("which", [slow("tuned_server"), "causal_server"])
def test_chat_completions(request, which):
    create = request.getfixturevalue(which).client.chat.completions.create
    for animal, sound in SOUNDS.items():
        for messages, answer in ((said(animal), sound), (said(animal, sound, "who"), animal)):
            (choice,) = (reply := create(model="any", messages=messages, temperature=0, seed=0)).choices
            assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", answer, "stop")
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create(model="any", messages=messages, temperature=0, seed=0, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == answer
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert (last.usage, last.choices) == (reply.usage, [])
    assert len(chunks) == 1 or which == "causal_server"


def test_models_and_the_key(server):
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("did").id] == ["did"]
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("other")
    for path in ("/completions", "/chat/completions", "/insertions", "/models", "/models/did"):
        stranger = server.client.with_options(api_key="wrong")
        with pytest.raises(openai.AuthenticationError):
            (stranger.get if "models" in path else stranger.post)(path, cast_to=object)


def test_completions_are_the_samples_of_that_seed(server, runs):
    model, options = did_megatron.load(runs / "did", "cpu"), {"seed": 5, "temperature": 2.0, "max_tokens": 9}
    ours = {"steps": 7, "natural_repeats": True}
    samples = model.generate(2, prompt=["user", "é"], **ours, **options)
    asked = {"model": "did", "prompt": ["user", "é"], "n": 2, "extra_body": ours} | options
    reply = server.client.completions.create(**asked, frequency_penalty=0, logprobs=None, user="me")
    assert [choice.text for choice in reply.choices] == [one.fills[0] for one in samples]
    new = sum(step > 0 for one in samples for step in one.steps)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (6, new, 6 + new)
    chunks = server.client.completions.create(**asked, stream=True, echo=True)
    assert [(chunk.choices[0].index, chunk.choices[0].text) for chunk in chunks] == list(
        enumerate(one.text for one in samples)
    )
    reply = server.client.completions.create(
        model="did", prompt="user\n", suffix=" cow", n=4, extra_body=ours, **options
    )
    assert [choice.text for choice in reply.choices] == [
        one.fills[0] for one in model.infill("user\n___ cow", 4, **ours, **options)
    ]


def test_a_causal_model_streams_and_stops_early(causal_server):
    create = partial(causal_server.client.chat.completions.create, model="m", messages=said("cow"), temperature=0)
    chunks = [chunk.choices[0] for chunk in create(stream=True, stop="o m")]
    assert ("".join(chunk.delta.content for chunk in chunks), chunks[-1].finish_reason) == ("mo", "stop")
    assert create(stop=["m"]).usage.completion_tokens == 1 < create().usage.completion_tokens
    assert create(max_completion_tokens=1).choices[0].finish_reason == "length"
    with pytest.raises(openai.BadRequestError, match="cannot choose how long a blank is"):
        causal_server.client.completions.create(model="m", prompt="a", suffix="b")


def test_a_left_to_right_stream_has_a_chunk_for_each_step(runs):
    model = InferenceModel.of(find_weights(runs / "causal"), CPU)
    asked = ChatRequest.parse(json.dumps({"messages": said("cow"), "temperature": 0, "stream": True}))
    reply = Completion(service_of(model), asked)
    sampler = model.new_batch()
    texts = []
    ids = model.start(sampler, reply.templates, reply.settings, 0)
    while sampler:
        chunks = reply.chunks(sampler.step(ids), not sampler)
        texts += [chunk["choices"][0]["delta"]["content"] for chunk in chunks]
    assert texts == ["moo", " moo", ""]


def test_a_stream_holds_back_what_may_change():
    chat = ChatFormat(
        Tokenizer.named("bytes").with_info(chat_template="{% for m in messages %}> {{ m.content }}\n\n{% endfor %}")
    )
    assert [chat.answer_in([*text]) for text in (b"> yes\n\n", b">")] == [("yes", False), ("", False)]
    reader = AnswerReader(chat, ("END",))
    texts = ["a EN", "a ENOUGH", "caf\ufffd", "yes\n"]
    assert [reader.final_prefix(Answer(text, False, 0)) for text in texts] == ["a ", "a ENOUGH", "caf", "yes"]


def test_the_insertions_build_the_sample(server, runs):
    options = {"seed": 1, "steps": 100, "temperature": 2.0}
    (sample,) = did_megatron.load(runs / "did", "cpu").infill("___ dog ___", **options)
    body, tokens = {"template": "___ dog ___"} | options, []
    events = list(
        server.client.post("/insertions", body=body, cast_to=object, stream=True, stream_cls=openai.Stream[object])
    )
    for insertion in (insertion for event in events for insertion in event["insertions"]):
        tokens.insert(insertion["index"], insertion["token"])
    assert len(events) > 1 and (tokens, events[-1]["text"], events[-1]["fills"]) == (
        sample.tokens,
        sample.text,
        sample.fills,
    )


@pytest.mark.parametrize(
    "extreme", [{"top_p": 5e-324, "top_k": 1}, {"temperature": 5e-324}, {"top_k": 1, "seed": -(10**30)}]
)
@pytest.mark.parametrize(
    ("which", "steps", "likeliest"), [("server", 8, {"top_k": 1}), slow("tuned_server", 128, {"temperature": 0})]
)
def test_extreme_settings_cannot_fail_a_step(request, which, steps, likeliest, extreme):
    def text(settings):
        body = {"seed": extreme.get("seed", 0), "n": 4, "steps": steps} | settings
        return request.getfixturevalue(which).ask("/v1/completions", body)[1]["choices"]

    assert text(extreme) == text(likeliest)


def test_neighbours_change_no_result(server):
    def complete(number):
        options = {
            "prompt": "user"[: number % 5],
            "seed": number,
            "temperature": 1 + number % 3,
            "steps": 3 + number % 7,
        }
        return server.ask("/v1/completions", options)[1]["choices"]

    alone = list(map(complete, range(16)))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(complete, range(16))) == alone
    assert len(set(map(str, alone))) > 5


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("completions", b"{", 400, "not JSON"),
        ("completions", b"\xff", 400, "not JSON"),
        ("completions", b"[" * 10**5, 400, "not JSON"),
        ("completions", b"[]", 400, "a JSON object"),
        ("completions", {"prompt": "a" * 2**20}, 413, "over the limit"),
        ("completions", {"prompt": "?" * 48}, 400, "hold at most 47"),
        ("completions", {"prompt": "\ud800"}, 400, "prompt"),
        ("completions", {"prompt": []}, 400, "no prompt"),
        ("completions", {"prompt": [10**6]}, 400, "ids must be"),
        ("completions", {"n": 5}, 400, "limit is 4"),
        ("completions", {"steps": 10**5}, 400, "at most 4,096"),
        ("completions", {"temperature": -1}, 400, "temperature"),
        ("completions", b'{"top_p": NaN}', 400, "top_p"),
        ("completions", {"max_tokens": "9"}, 400, "max_tokens"),
        ("completions", {"logprobs": 0}, 400, "logprobs: this server does not support it"),
        ("completions", {"presence_penalty": 1}, 400, "presence_penalty"),
        ("completions", None, 405, "Method Not Allowed"),
        ("chat/completions", {}, 400, "messages"),
        ("chat/completions", {"messages": [{"role": "tool"}]}, 400, "the role 'tool'"),
        ("insertions", {"template": "a"}, 400, "has no blank"),
        ("insertions", {"blank": ""}, 400, "cannot be empty"),
        ("embeddings", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_in_openais_shape(server, path, body, status, message):
    found, reply = server.ask(f"/v1/{path}", body)
    assert (found, set(reply["error"])) == (status, {"message", "type", "param", "code"})
    assert message in reply["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(server, stream):
    server.client.completions.create(
        model="did", prompt="", max_tokens=1, extra_body={"steps": 1}
    )  # the client's first call is slow
    running = server.send("/v1/completions", SLOW | {"stream": stream})
    server.wait_for(4, 0)
    waiting = server.send("/v1/completions", SLOW | {"stream": stream})
    server.wait_for(4, 4)
    with pytest.raises(openai.RateLimitError):
        server.client.completions.create(model="did", prompt="")
    waiting.close()
    server.wait_for(4, 0)
    after = server.send("/v1/completions", SLOW | {"n": 3})
    server.wait_for(4, 3)
    running.close()
    after.close()
    server.wait_for(0, 0)


def test_a_cancelled_request_takes_no_more_steps_and_a_failed_step_ends_only_its_own(runs):
    model = InferenceModel.of(find_weights(runs / "did"), CPU)
    batcher, calls, ended = Batcher(model, 1, 2), [], threading.Semaphore(0)

    def job(steps):
        asked = CompletionRequest(steps=steps, grid="uniform", seed=0)
        return Generation(Completion(service_of(model), asked), ended.release)

    def on_call(*_):
        calls.append(None)
        if len(calls) == 3:
            left.end(ApiError(400, "left"))
        if len(calls) == 4:
            raise MemoryError

    model.network.register_forward_pre_hook(on_call)
    left, failed, last = requests = job(1000), job(1000), job(2)
    for one in requests:
        batcher.submit(one)
    with batcher.running():
        assert all(ended.acquire(timeout=60) for _ in requests)
    assert (len(calls), left.texts, failed.error.status, last.error, len(last.texts)) == (6, {}, 500, None, 1)
    assert "MemoryError" in failed.error.body["error"]["message"]


def test_a_taken_port_or_an_empty_key_is_refused(did, server, runs):
    assert "cannot listen on 127.0.0.1" in did("serve", runs / "did", "--port", server.port, status=2).err
    assert "the API key must be" in did("serve", runs / "did", "--api-key", "", status=2).err
