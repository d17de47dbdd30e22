"""A text that meets its cap says so, and ends in no part of a character."""

import codecs
import io
import json
import sys

import numpy as np
import pytest

from did_megatron.core.config import SamplerSettings
from did_megatron.core.samplers import Generated
from did_megatron.evaluation.workers import Worker
from did_megatron.generation.answers import AnswerReader
from did_megatron.generation.pretrained import Model
from did_megatron.generation.templates import Template
from small_servers import model_of, reciter, served
from small_tokenizers import tokenizer_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's `completions`

HELLO = [{"role": "user", "content": "Hello"}]


def whole_start(data):
    return codecs.getincrementaldecoder("utf-8")("replace").decode(data)


def bytes_of(tokens, kind):
    if kind == "bytes":
        return bytes(tokens)
    spellings = list(map(tokenizer_of(kind).standalone_backend().id_to_token, tokens))
    if kind == "byte-level":
        return bytes(map(tokenizer_of("bytes").standalone_backend().token_to_id, "".join(spellings)))
    return b"".join(bytes.fromhex(one[3:5]) if len(one) == 6 else one.replace("▁", " ").encode() for one in spellings)


def capped(model, tokens, cap=None):
    text = Generated([model.tokenizer.info.bos, *tokens], [0] + [1] * len(tokens), 0)
    return Template.of_prompt("", model.tokenizer), text, SamplerSettings(max_tokens=cap or len(tokens))


@pytest.mark.parametrize("kind", ["bytes", "byte-level", "byte-fallback"])
def test_a_cap_at_any_token_leaves_whole_characters(kind):
    model = model_of("causal", kind)
    tokens = model.tokenizer.encode_after_text("OKé🍞 🍔\ufffd 日曜語")
    for cut in range(1, len(tokens) + 1):
        assert model.sample_of(*capped(model, tokens[:cut])).text == whole_start(bytes_of(tokens[:cut], kind))


def test_bytes_that_no_cap_cut_are_still_marked():
    model, rng = model_of("causal"), np.random.default_rng(0)
    for tokens in rng.choice([*b"a\x80\x9f\xa0\xbf\xc1\xc3\xe0\xe6\xf0\xf4\xff"], (300, 3)).tolist():
        assert model.sample_of(*capped(model, tokens)).text == whole_start(bytes(tokens))
        assert model.sample_of(*capped(model, tokens, 9)).text == bytes(tokens).decode(errors="replace")


@pytest.mark.parametrize("kind", ["bytes", "byte-level", "byte-fallback"])
def test_a_capped_text_of_insertions_may_lack_a_byte_anywhere(kind):
    model = model_of("did", kind)
    tokens = model.tokenizer.encode_after_text("OKé🍞 🍔日a")
    for lost in range(1, len(tokens)):
        rest = tokens[:lost] + tokens[lost + 1 :]
        assert model.sample_of(*capped(model, rest)).text == bytes_of(rest, kind).decode(errors="ignore")


def test_every_way_to_sample_gives_whole_characters(did, monkeypatch):
    model = reciter(monkeypatch, "OK🍞")
    monkeypatch.setattr(Worker, "open", lambda _: Worker(None, model))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    said = did("chat", "bread", "--max-tokens", 4)
    assert said.out == "OK\n" and "cut short at 4 tokens" in said.err
    sampled = did("sample", "bread", "-n", 1, "--max-tokens", 4, "--json", "--watch")
    assert json.loads(sampled.out) == {"text": "OK", "tokens": [*"OK🍞".encode()[:4]]}
    assert "1 of the samples met their cap" in sampled.err and "\ufffd" not in sampled.err
    with served(model) as server:
        for cap, text, reason in ((4, "OK", "length"), (6, "OK🍞", "length"), (7, "OK🍞", "stop")):
            (sample,) = Model(model).generate(max_tokens=cap)
            assert (sample.text, sample.met_cap) == (text, reason == "length")
            completions, chats = server.client.completions, server.client.chat.completions
            asked = {"model": "m", "max_tokens": cap}
            (plain,) = completions.create(prompt="", **asked).choices
            (turn,) = chats.create(messages=HELLO, **asked).choices
            parts = [chunk.choices[0] for chunk in completions.create(prompt="", stream=True, **asked)]
            deltas = [chunk.choices[0] for chunk in chats.create(messages=HELLO, stream=True, **asked)]
            streamed = "".join(one.text for one in parts), "".join(one.delta.content for one in deltas)
            assert {plain.text, turn.message.content, *streamed} == {text}
            assert {one.finish_reason for one in (plain, turn, parts[-1], deltas[-1])} == {reason}


@pytest.mark.parametrize(
    ("objective", "mode", "is_cut"),
    [("did", "variable", True), ("masked", "variable", True), ("did", "fixed", False), ("causal", "variable", False)],
)
def test_an_end_among_all_the_allowed_tokens_proves_a_whole_answer_only_for_some(objective, mode, is_cut):
    model, reader = model_of(objective, mode=mode), AnswerReader(None, (".",))
    assert reader.read(model, *capped(model, [*b"Ys."])) == ("Ys", True, 3, is_cut)
    assert not reader.read(model, *capped(model, [*b"Ys."], 4)).is_cut


def test_a_stop_string_does_not_hide_that_insertions_met_their_cap():
    model = model_of()
    samples = (Model(model).generate(seed=seed, steps=4, max_tokens=3)[0] for seed in range(99))
    seed, sample = next((seed, one) for seed, one in enumerate(samples) if len(one.tokens) == 3 and one.text)
    with served(model) as server:
        _, reply = server.ask("/v1/completions", {"seed": seed, "steps": 4, "max_tokens": 3, "stop": sample.text[-1]})
    assert reply["choices"][0]["finish_reason"] == "length"


def test_a_model_of_one_token_a_step_has_steps_for_its_whole_length():
    model = model_of("ilm", mode="fixed", length=140)
    assert len(Model(model).generate(seed=0)[0].tokens) == 139
    with served(model) as server:
        assert server.ask("/v1/completions", {"steps": 3})[1]["choices"][0]["finish_reason"] == "length"
