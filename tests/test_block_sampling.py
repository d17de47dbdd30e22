"""Sampling in blocks: the cache, the sliding window, caps, streaming and stops."""

import numpy as np
import pytest
import torch

from did_megatron.core.batch import ModelInput, Sight
from did_megatron.core.config import MAX_SLIDING_TOKENS
from did_megatron.core.model import Outputs
from did_megatron.core.state import SamplerState
from did_megatron.errors import InputError
from did_megatron.generation.answers import Conversation
from did_megatron.generation.pretrained import Model
from did_megatron.generation.templates import Template
from helpers import GPT2, QWEN
from small_servers import model_of, served

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's `completions`

KINDS = {
    "did": QWEN | {"objective.block": 4, "objective.lean": 0.3, "model.layers": 2},
    "masked": GPT2 | {"objective.block": 3, "objective.shift": True, "model.layers": 2},
}
each_kind = pytest.mark.parametrize("name", KINDS)
PROMPTS = ["", "a", "a longer prompt", "x" * 19]


def blocks(name="did", mode="fixed", length=20):
    """At fixed length, no separator ends a text."""
    return model_of(name, mode=mode, length=length, keys=KINDS[name])


def _without_a_cache(state, network, causal_lengths, lacking):
    sight = Sight.of(*(values.numpy() for values in (state.packing.cu_seqlens, state.roles, state.packing.position)))
    inputs = ModelInput(state.tokens, state.roles, state.packing, torch.empty(0), attention=sight, lacking=lacking)
    state.hidden, state.logits = network(inputs)
    return Outputs(state.hidden, state.logits)


@each_kind
@pytest.mark.parametrize(
    "options", [{}, {"top_p": 0.6}, {"confidence": 0.01}, {"steps": 2}, {"left_to_right": True}, {"temperature": 0}]
)
def test_cached_and_uncached_samples_agree(name, options, monkeypatch):
    model = Model(blocks(name))
    cached = model.generate(2, prompt=PROMPTS, max_tokens=45, seed=0, **options)
    monkeypatch.setattr(SamplerState, "run_new_rows", _without_a_cache)
    uncached = model.generate(2, prompt=PROMPTS, max_tokens=45, seed=0, **options)
    assert [(one.tokens, one.steps) for one in cached] == [(one.tokens, one.steps) for one in uncached]
    assert [np.count_nonzero(one.steps) for one in cached] == [45] * 8
    calls = np.mean([len(set(one.steps) - {0}) for one in cached])
    assert (calls < 42) == ("confidence" in options or "steps" in options)


@each_kind
@pytest.mark.parametrize("mode", ["fixed", "variable"])
def test_a_cap_gives_a_prefix_of_any_longer_sample(name, mode):
    model = Model(blocks(name, mode))
    options = {"prompt": "ab", "seed": 1, "logit_bias": {256: 2}}
    longest = model.generate(6, max_tokens=60, **options)
    assert any(len(one.tokens) < 62 for one in longest) == (mode == "variable")
    for cap in (1, 4, 7, None, 18, 31):
        for short, long in zip(model.generate(6, max_tokens=cap, **options), longest, strict=True):
            assert short.tokens == long.tokens[: 2 + (cap or 17)]
            assert short.met_cap == (len(long.tokens) >= 2 + (cap or 17))
            assert mode == "fixed" or 256 not in short.tokens


def test_past_its_length_a_text_goes_on_from_its_later_half():
    model = blocks(length=21)
    batch = model.new_batch()
    bos = model.tokenizer.info.bos
    greedy = {"temperature": 0, "max_tokens": 28}
    (text,) = batch.finish(
        model.start(batch, [Template.of_prompt("", model.tokenizer)], model.sampler_settings(**greedy), 0)
    )
    (rest,) = model.fill(
        [Template.of_tokens([bos, *text.tokens[9:21]], model.tokenizer)], model.sampler_settings(**greedy), 0
    )
    assert text.tokens[9:] == rest.tokens[:20]


def test_a_long_sample_costs_the_same_for_each_token():
    model = blocks(length=32)
    rows = []
    model.network.embedding.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    batch = model.new_batch()
    model.start(batch, [Template.of_prompt("", model.tokenizer)], model.sampler_settings(max_tokens=300), 0)
    held = []
    while batch:
        held.append(len(batch._state.tokens))
        batch.step()
    assert len(held) in range(300, 304) and max(held) <= 32
    assert sum(rows) < 5 * 300


def test_samples_do_not_depend_on_who_joins_or_on_their_settings():
    model = blocks("did", "variable")
    options = [{}, {"left_to_right": True}, {"confidence": 0.3, "top_p": 0.8}, {"steps": 2, "natural_repeats": True}]
    jobs = [
        ([Template.of_prompt(prompt, model.tokenizer)], model.sampler_settings(max_tokens=30, **chosen), 5)
        for prompt, chosen in zip(PROMPTS, options, strict=True)
    ]
    batch = model.new_batch()
    ids, texts = [], {}
    for job in jobs:
        ids += model.start(batch, *job)
        for _ in range(3):
            texts |= batch.step()
    while batch:
        texts |= batch.step()
    assert [texts[id].tokens[1:] for id in ids] == [model.fill(*job)[0].tokens for job in jobs]


@each_kind
def test_bans_hold_and_a_template_with_no_blank_comes_back(name):
    model = Model(blocks(name))
    banned = list(range(0, 256, 2))
    assert all(token % 2 or token == 256 for one in model.generate(3, ban=banned, seed=0) for token in one.tokens)
    assert [
        one.text for one in model.infill(["whole", "open___"], max_tokens=1, ban=[*range(98, 257), *range(97)])
    ] == ["whole", "opena"]


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        ("a___b", {}, "a model with objective.block writes only after a prompt"),
        ("a___", {"lengths": [3]}, "did in blocks cannot fill a blank to a given length"),
        ("a___", {"max_tokens": MAX_SLIDING_TOKENS + 1}, "max-tokens must be at most 65,536"),
        ("a___", {"confidence": 0}, "confidence must be above 0"),
        ("a___", {"confidence": 0.5, "left_to_right": True}, "takes no confidence"),
        ("a___", {"sampler": "examples.confident_first:ConfidentFirst"}, "this model is did in blocks"),
    ],
)
def test_what_blocks_cannot_do_is_refused(template, options, message):
    with pytest.raises(InputError, match=message):
        Model(blocks()).infill(template, **options)


def test_options_for_blocks_are_refused_elsewhere():
    for options in ({"confidence": 0.5}, {"left_to_right": True}):
        with pytest.raises(InputError, match=r"trained with objective.block"):
            Model(model_of()).generate(**options)
    with pytest.raises(InputError, match=r"objective.next_token_weight above 0"):
        Model(model_of(keys={"objective.block": 2, "objective.next_token_weight": 0})).generate(left_to_right=True)


ASCII = {"ban": [*range(97), *range(123, 257)]}


def test_a_chat_grows_by_whole_blocks():
    model = blocks(length=64)
    conversation = Conversation(model, model.sampler_settings(max_tokens=14, **ASCII), 0, None)
    texts = list(dict.fromkeys(answer.text for answer in conversation.answer("Hi")))
    assert texts == [texts[-1][:length] for length in (0, 4, 8, 12, 14)]


def test_the_server_streams_blocks_and_a_stop_ends_the_sample_early():
    model = blocks()
    whole = Model(model).generate(prompt="a", max_tokens=90, seed=3, **ASCII)[0].fills[0]
    asked = {"model": "small", "prompt": "a", "seed": 3, "extra_body": ASCII}
    with served(model) as server:
        chunks = [one.choices[0] for one in server.client.completions.create(stream=True, max_tokens=90, **asked)]
        stopped = server.client.completions.create(stop=whole[9:12], max_tokens=60_000, **asked)
        status, refusal = server.ask("/v1/completions", {"prompt": "a", "suffix": "b"})
    assert "".join(chunk.text for chunk in chunks) == whole
    assert len(chunks) > 2 and chunks[-1].finish_reason == "length"
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (whole[: whole.index(whole[9:12])], "stop")
    assert stopped.usage.completion_tokens <= 12
    assert status == 400 and "objective.block" in refusal["error"]["message"]
