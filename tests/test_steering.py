"""Lengths, bans and biases hold in every sample, by every way to sample, and bad ones are refused."""

import json
import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import LogitsProcessorList, SuppressTokensLogitsProcessor

import did_megatron
from did_megatron.core.batch import ModelInput, Packing
from did_megatron.core.config import UNLIMITED, parse_lengths
from did_megatron.errors import InputError
from did_megatron.generation.pretrained import Model
from did_megatron.generation.templates import Template
from examples.confident_first import ConfidentFirst
from helpers import CPU, ROOT, saved, slow, start_of, train_each
from small_servers import model_of, served
from small_tokenizers import KINDS

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's `completions`

TOLD = {"objective.length_fraction": 0.5}
MODELS = {
    "released v1": lambda: did_megatron.load(ROOT / "tests/released/v1/export")._inference,
    "released v2": lambda: did_megatron.load(ROOT / "tests/released/v2/checkpoint")._inference,
    "told": lambda: model_of(length=24, keys=TOLD),
    "fixed": lambda: model_of(mode="fixed", length=24),
    "told and fixed": lambda: model_of(mode="fixed", length=24, keys=TOLD),
    "another sampler": lambda: model_of(length=24, keys=TOLD).with_sampler(ConfidentFirst),
    "masked": lambda: model_of("masked", length=24),
}


def random_request(model, rng):
    """A template of ids, some of whose blanks touch, and options under which it can be filled."""
    size = model.tokenizer.info.vocab_size
    blanks = int(rng.integers(1, 4))
    tokens = [rng.integers(0, size, rng.integers(0, 3)).tolist() for _ in range(blanks + 1)]
    least = rng.integers(0, 3, blanks).tolist()
    if sum(map(len, tokens)) + sum(least) > model.room:
        return random_request(model, rng)
    kinds = rng.integers(0, 1 if model.objective.takes_lengths == "exact" else 4, blanks)
    lengths = [(low, (low, low + 3), (low, None), None)[kind] for low, kind in zip(least, kinds, strict=True)]
    options = {
        "ban": rng.choice(size, size // 2, replace=False).tolist(),
        "max_tokens": sum(least) + int(rng.integers(1, 4)) if rng.random() < 0.5 else None,
        "steps": int(rng.choice([1, 3, 12])),
        "grid": rng.choice(["uniform", "adaptive", "cosine"]),
        **[{}, {"temperature": 0}, {"top_p": 0.5, "natural_repeats": True}, {"top_k": 2}][rng.integers(4)],
    }
    return Template([""] * (blanks + 1), tokens, [""] * blanks), lengths, options


@pytest.mark.parametrize("count", [60, slow(1000)])
@pytest.mark.parametrize("name", MODELS)
def test_no_sample_breaks_a_length_or_a_ban(name, count):
    """Requests join a batch that is under way, as in the server."""
    model = MODELS[name]()
    rng = np.random.default_rng(0)
    batch = model.new_batch()
    asked = {}
    texts = {}
    for seed in range(count):
        template, lengths, options = random_request(model, rng)
        settings = model.sampler_settings(**options)
        template = model.checked(template, "the template", settings, lengths)
        (id,) = model.start(batch, [template], settings, seed)
        asked[id] = template, lengths, options, settings
        texts |= batch.step() if seed % 4 == 0 else {}
    while batch:
        texts |= batch.step()
    for id, (template, lengths, options, settings) in asked.items():
        tokens = texts[id].tokens[1:]
        fills = [tokens[place] for place in template.places(texts[id].steps[1:])]
        pieces = zip(template.tokens, [*fills, []], strict=True)
        assert tokens == [token for piece, fill in pieces for token in piece + fill]
        for fill, length in zip(fills, lengths, strict=True):
            low, high = length if isinstance(length, tuple) else (length, length)
            assert (low or 0) <= len(fill) <= (math.inf if high is None else high)
            assert not set(fill) & set(options["ban"])
        assert sum(map(len, fills)) <= (options["max_tokens"] or model.room)
        if id % 10 == 0 and count < 100:  # a sample does not depend on its batch
            assert model.fill([template], settings, id)[0].tokens == tokens


def first_token_chances(model):
    tokens = torch.tensor([model.tokenizer.info.bos])
    with torch.no_grad():
        outputs = model.network(ModelInput(tokens, tokens * 0 + 1, Packing.of(torch.tensor([1]), CPU), torch.ones(1)))
        return model.network.token_logits(outputs.hidden)[0].double().softmax(0).numpy()


def test_a_banned_tokens_share_goes_to_the_others_in_proportion():
    model = model_of(kind="metaspace")
    wanted = first_token_chances(model)
    top, second = wanted.argsort()[:-3:-1].tolist()
    wanted[top] = 0
    wanted[second] *= math.e
    samples = Model(model).generate(4000, lengths=1, ban=[top], logit_bias={second: 1}, seed=0)
    seen = np.bincount([one.tokens[0] for one in samples], minlength=len(wanted)) / 4000
    assert seen[top] == 0 and np.abs(seen - wanted / wanted.sum()).sum() / 2 < 0.03


@pytest.mark.parametrize("kind", KINDS)
def test_a_ban_of_a_text_covers_its_token_with_and_without_a_space(kind):
    model = model_of(kind=kind)
    word = "a" if kind == "bytes" else "dog"
    banned = {token for token, _ in model.sampler_settings(ban=word).biases}
    assert model.tokenizer.encode([f"The {word}"]).tokens[-1] in banned
    assert {model.tokenizer.decode([token]).strip() for token in banned} == {word}
    assert model.sampler_settings(ban=[f" {word}"]) == model.sampler_settings(ban=word)


@pytest.mark.parametrize("objective", ["did", "masked", "ilm", "causal"])
def test_transformers_processors_work_under_every_objective(objective):
    model = Model(model_of(objective, length=12))
    options = {"prompt": "Hi", "seed": 0, "steps": 8}
    processors = LogitsProcessorList([SuppressTokensLogitsProcessor(list(range(200)))])
    processed = model.generate(8, logits_processor=processors, **options)
    assert processed == model.generate(8, ban=range(200), **options) != model.generate(8, **options)


def test_a_processor_sees_the_text_before_its_gap_and_cannot_lift_a_ban():
    def successor(input_ids, scores):
        forced = torch.full_like(scores, -50)
        forced[0, input_ids[0, -1] + 1] = 0
        forced[0, ord("!")] = -25
        return forced

    model = Model(model_of(keys=TOLD))
    (sample,) = model.infill("a___ x___", lengths=[1, 1], logits_processor=successor, ban="y", seed=0)
    assert sample.text == "ab x!"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("3, 2 - 8,any", [(3, 3), (2, 8), (0, UNLIMITED)]),
        ([np.int64(3), [2, 8], None], [(3, 3), (2, 8), (0, UNLIMITED)]),
        ("0,0-0,4-", [(0, 0), (0, 0), (4, UNLIMITED)]),
        (5, [(5, 5)]),
        (["3.0", 3.0, "Any"], [(3, 3), (3, 3), (0, UNLIMITED)]),
        ([(1, 10**30)], [(1, UNLIMITED)]),
    ],
)
def test_the_ways_to_write_lengths(given, expected):
    assert parse_lengths(given, len(expected)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"lengths": [bad, 1]}, "a length is a count") for bad in (-1, 1.5, True, (3, 2), (1, 2, 3), "x", "", {})),
        ({"lengths": [3]}, "one entry for each blank.*: 2, not 1"),
        ({"lengths": "1,2,"}, "2, not 3"),
        ({"lengths": [40, (30, 50)]}, "need at least 70 tokens.*room for 61"),
        ({"lengths": [10**30, 1]}, "need at least"),
        ({"lengths": [3, (2, 8)], "max_tokens": 4}, "need at least 5 tokens.*room for 4"),
        ({"ban": "cat"}, "cannot ban 'cat'"),
        ({"ban": ""}, "cannot ban ''"),
        ({"ban": [257]}, "from 0 to 256"),
        ({"ban": range(256)}, "every token is banned"),
        ({"ban": range(100), "logit_bias": dict.fromkeys(range(100, 256), -100)}, "every token is banned"),
        *(({"logit_bias": {1: bad}}, "from -100 to 100") for bad in (101, math.nan, "1")),
        ({"logit_bias": {"a": 1}}, "a token id"),
        ({"logit_bias": [1]}, "must map"),
        ({"logits_processor": "no"}, "must be a function"),
    ],
)
def test_a_bad_request_is_refused_before_any_work(options, message):
    model = model_of(keys=TOLD)
    model.network.embedding.register_forward_pre_hook(lambda *_: pytest.fail("the network ran"))
    with pytest.raises(ValueError, match=message):
        Model(model).infill("a___b___", **options)


@pytest.mark.parametrize(
    ("processor", "message"), [(lambda _, scores: scores - math.inf, "no token"), (lambda *_: None, "must return")]
)
def test_a_processor_that_leaves_nothing_is_an_error(processor, message):
    with pytest.raises(ValueError, match=message):
        Model(model_of()).generate(lengths=2, logits_processor=processor)


@pytest.mark.parametrize(
    ("objective", "lengths", "message"),
    [("causal", 3, "to a given length"), ("ilm", 3, "to a given length"), ("masked", "2-8", "one exact length")],
)
def test_a_baseline_refuses_the_lengths_that_it_cannot_keep(objective, lengths, message):
    with pytest.raises(ValueError, match=message):
        Model(model_of(objective)).generate(lengths=lengths)


def test_the_server_gives_the_offline_samples():
    model = model_of(keys=TOLD)
    options = {"seed": 5, "ban": ["e"], "logit_bias": {"97": 4, "98": -100}}
    (filled,) = Model(model).infill("x___y___z", lengths=[3, (2, 8)], **options)
    (between,) = Model(model).infill("x___z", lengths=[(4, 9)], **options)
    with served(model) as server:
        body = {"template": "x___y___z", "lengths": [3, [2, 8]], **options}
        events = server.send("/v1/insertions", body).getresponse().read().decode().split("\n\n")
        last = json.loads(events[-3].removeprefix("data: "))
        assert (last["fills"], last["finish_reason"]) == (filled.fills, "stop")
        more = {"ban": "e", "lengths": "4-9"}
        reply = server.client.completions.create(
            model="m", prompt="x", suffix="z", seed=5, logit_bias=options["logit_bias"], extra_body=more
        )
        assert reply.choices[0].text == between.fills[0]
        messages = [{"role": "user", "content": "Hi"}]
        reply = server.client.chat.completions.create(model="m", messages=messages, extra_body={"lengths": [6]})
        assert reply.usage.completion_tokens == 6
        for bad in ({"lengths": [[3, 2]]}, {"lengths": [99]}, {"ban": [{}]}, {"logit_bias": {"999": 1}}):
            assert server.ask("/v1/completions", bad)[0] == 400


def test_a_records_lengths_replace_the_flags(did, finished_run, tmp_path):
    records = [{"template": "a___b___", "lengths": [1, [2, 2]]}, {"prompt": "c", "lengths": 0}, {"prompt": "d"}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (tmp_path / "in.csv").write_text('template,Lengths\na___b___,"1,2-2"\nc___,0\nd___,\n')
    for name in ("in.jsonl", "in.csv"):
        result = did("sample", finished_run, "--prompts", tmp_path / name, "--lengths", 4, "--json")
        assert [len(json.loads(line)["tokens"]) for line in result.out.splitlines()] == [5, 1, 5]
        assert "cannot plan for them" in result.err
    result = did("sample", finished_run, "--prompts", tmp_path / "in.jsonl", "--lengths", "1,2", status=2)
    assert "in.jsonl, line 3: the prompt: lengths needs one entry" in result.err


def test_the_command_bans_each_text(did, finished_run):
    def letters(*bans):
        lines = did(
            "sample", finished_run, "--lengths", 20, "--top-k", 3, "--seed", 0, "--json", *bans
        ).out.splitlines()
        return Counter(chr(token) for line in lines for token in json.loads(line)["tokens"] if token < 128)

    (first, _), (second, _) = letters().most_common(2)
    assert not {first, second} & set(letters(f"--ban={first}", f"--ban={second}"))


def test_a_trained_model_can_learn_lengths_and_fine_tuning_keeps_them(finished_run, data, tmp_path):
    told, tuned, dropped = (tmp_path / name for name in ("told", "tuned", "dropped"))
    still = {"optimizer.lr": 1e-9, "eval.samples": 0, "train.steps": 2}
    train_each(
        [
            (told, data, {"run.init_from": finished_run, **TOLD}),
            (tuned, data, {"run.init_from": told, **still}),
            (dropped, data, {"run.init_from": told, "objective.length_fraction": 0, **still}),
        ]
    )
    learned = saved(told, "ema")
    assert learned["length_embedding.weight"].any() and learned["length_head.weight"].any()
    torch.testing.assert_close(saved(tuned, "weights"), learned)
    assert saved(dropped, "weights").keys() == saved(finished_run, "weights").keys()
    assert start_of(told, data, {"objective.length_fraction": 0.2, "train.steps": 9}).checkpoint
    with pytest.raises(InputError, match=r"only for objective\.name=did"):
        start_of(tmp_path / "masked", data, {"objective.name": "masked", **TOLD})


@pytest.mark.parametrize(("keys", "noise"), [({}, [2 / 10, 1 / 10]), (TOLD, [1, 1 / 2])])
def test_with_exact_lengths_the_noise_level_is_the_share_that_is_missing(keys, noise):
    model = model_of(keys=keys)
    seen = []
    model.network.time.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].item()))
    Model(model).infill("abcd___efgh", lengths=[2], seed=0)
    assert seen == pytest.approx(noise)


def test_blanks_that_touch_share_their_tokens_within_their_lengths():
    template = Template([""] * 4, [[1], [], [], [2]], [""] * 3).with_lengths([(1, 2), None, 1])
    assert template.gap_lengths == [(2, UNLIMITED)]
    assert template.places([0, 1, 1, 1, 1, 1, 0]) == [slice(1, 3), slice(3, 5), slice(5, 6)]
    assert replace(template, lengths=None).places([0, 1, 1, 0]) == [slice(1, 3), slice(3, 3), slice(3, 3)]
