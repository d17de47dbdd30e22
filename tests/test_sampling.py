import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch

import did_megatron
from did_megatron.console import printable
from did_megatron.core import samplers as sampling
from did_megatron.core import state as sampler_state
from did_megatron.core.batch import PinnedSequences
from did_megatron.core.config import SamplerSettings
from did_megatron.core.randomness import draw_tokens, hashed_uniform
from did_megatron.core.samplers import SampleBatch, Sampler
from did_megatron.core.state import SamplerState
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.data_pipeline.tokenizer import Tokenizer
from did_megatron.generation.inference import InferenceModel
from did_megatron.generation.pretrained import Model
from did_megatron.generation.templates import Template
from did_megatron.ops.kernels import Kernels
from did_megatron.tensor_shards import shards_of
from helpers import assert_near, needs_gpu, objective_of, random_network, saved, small_recipe, train, write_index


def uniform(count):
    return torch.rand(count, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def random_model(mode):
    recipe = small_recipe({"data.mode": mode})
    return Model(InferenceModel(random_network(recipe, 257).eval(), objective_of(recipe), Tokenizer.named("bytes")))


@pytest.mark.parametrize("steps", [1, 3, 50])
@pytest.mark.parametrize("prompt", ["", "é: ", "x" * 23])
def test_lengths_and_prompts(steps, prompt):
    fixed, variable = (
        random_model(mode).generate(20, prompt=prompt, steps=steps, seed=0) for mode in ("fixed", "variable")
    )
    assert {len(sample.tokens) for sample in fixed} == {23}
    assert max(len(sample.tokens) for sample in variable) <= 23
    for sample in fixed + variable:
        assert sample.tokens[: len(prompt.encode())] == list(prompt.encode())
        assert max(sample.tokens, default=0) <= 256
        written = bytes(token for token in sample.tokens if token != 256).decode(errors="replace")
        broken = "\ufffd" * sample.met_cap  # characters that a cap cut in two are left out
        assert sample.text.replace(broken, "") == written.replace(broken, "")


def test_score_takes_lists():
    model = random_model("variable")

    def score(text, prompt=""):
        return model.score(text, prompt=prompt, draws=4)

    assert score(["a", "bc"]) == [score("a"), score("bc")]
    assert score(("a",), "x") == [score("a", "x")]
    assert score("a", ["x", ""]) == [score("a", "x"), score("a")]
    assert score(["a", "bc"], ["x", "y"]) == [score("a", "x"), score("bc", "y")]
    for arguments, message in [
        ((["a", "b"], ["x"]), "not 1 for 2"),
        (([],), "there is no text"),
        ((["a", "b" * 23], "x"), "text 2 with its prompt has 24 tokens"),
    ]:
        with pytest.raises(ValueError, match=message):
            score(*arguments)


@pytest.mark.parametrize("value", [None, 3, b"a", ["a", None], [["a"]], {"text": "a"}], ids=repr)
def test_what_is_not_text_is_refused(value):
    model = random_model("variable")
    for call in (model.score, model.infill, lambda x: model.score("a", prompt=x), lambda x: model.generate(prompt=x)):
        with pytest.raises(ValueError, match="must be a string, not"):
            call(value)


def test_a_sample_costs_one_vocabulary_row_a_token(monkeypatch):
    rows, project = [], Kernels.token_log_probs
    monkeypatch.setattr(
        Kernels, "token_log_probs", lambda self, hidden, *rest: rows.append(len(hidden)) or project(self, hidden, *rest)
    )
    samples = random_model("variable").generate(10, steps=40, seed=0)
    assert sum(rows) == sum(len(sample.tokens) for sample in samples) > 0


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"data.mode": "fixed"},
        {"objective.name": "masked"},
        {"objective.name": "ilm"},
        {"objective.name": "examples.uniform_diffusion:UniformDiffusion"},
    ],
    ids=str,
)
def test_a_sample_is_the_same_whoever_joins_or_leaves_its_batch(keys):
    recipe = small_recipe(keys)
    network, objective = random_network(recipe, 257).eval(), objective_of(recipe)
    options = [
        {"steps": 9},
        {"steps": 3, "grid": "adaptive", "top_k": 5},
        {"steps": 14, "grid": "cosine", "temperature": 0.5, "natural_repeats": True},
        {"steps": 30},
        {"steps": 6, "top_p": 0.7},
    ]
    requests = [
        (
            PinnedSequences.after_prompts(Sequences.of([[256, *range(n)]]), n),
            np.array([24 - n]),
            SamplerSettings(**one),
            [n],
        )
        for n, one in enumerate(options)
    ]
    sampler, finished = SampleBatch(network, Sampler(objective)), {}
    for request in requests:
        sampler.add(*request)
        finished |= sampler.step()
    sampler.remove([3])
    while sampler:
        finished |= sampler.step()
    alone = {n: sampling.sample(network, Sampler(objective), *requests[n])[0][:2] for n in (0, 1, 2, 4)}
    assert {n: text[:2] for n, text in finished.items() if n != 3} == alone
    assert len({tuple(tokens[1 + n :]) for n, (tokens, _) in alone.items()}) > 2


def test_a_sequences_cache_follows_it():
    recipe = small_recipe({"objective.name": "masked"})
    network, objective, seen = random_network(recipe, 257).eval(), objective_of(recipe), {}

    def remembering(network, state, next_t):
        for index, name in enumerate(state.ids):
            state.cache[index] = seen[name] = [*(state.cache[index] or []), name]
        return next_t

    objective.sample_step = remembering
    sampler, given = SampleBatch(network, Sampler(objective)), PinnedSequences.after_prompts(Sequences.of([[256]]))
    for steps in (2, 5, 1):
        sampler.add(given, np.array([4]), SamplerSettings(steps), [0])
        sampler.step()
    while sampler:
        sampler.step()
    assert seen == {0: [0] * 2, 1: [1] * 5, 2: [2]}


def test_the_random_numbers_are_splitmix64s():
    # The first outputs for the seed 1234567, are well known; the rest follow in Python's integers.
    def output(seed, index):
        z = (seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    assert [output(1234567, index) for index in range(2)] == [6457827717110365317, 3203168211198807973]
    for seed in (1234567, 2**63 - 1, -5):
        drawn = hashed_uniform(torch.tensor(seed), torch.arange(50))
        assert drawn.tolist() == [(output(seed, index) >> 11) / 2**53 for index in range(50)]


def test_the_gaps_that_stay_when_room_is_short_are_a_random_subset():
    given = PinnedSequences.after_prompts(Sequences.of([[0] * 4] * 4000))
    network = random_network(small_recipe({}), 7)
    state = SamplerState.of(network, range(4000), given, given.lengths + 1, SamplerSettings(), range(4000))
    luck, chance = state.uniform("gap"), torch.tensor([1, 1, 1, 50.0]).repeat(4000)
    gaps, counts = sampling.TauLeaping.within_room(state, state.find(luck < chance), luck, chance)
    assert counts.tolist() == [1] * 4000
    assert (gaps // 4).tolist() == list(range(4000))
    assert (torch.bincount(gaps % 4) / 4000).tolist() == pytest.approx([0.25] * 4, abs=0.03)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0, 15, 50, 5, 30, 0]),
        ({"temperature": 0.5}, [0, 225, 2500, 25, 900, 0]),
        ({"temperature": 0}, [0, 0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0, 50, 0, 30, 0]),
        ({"top_p": 0.85}, [0, 15, 50, 0, 30, 0]),
    ],
)
def test_token_frequencies(options, weights):
    log_probs = torch.tensor([0, 0.15, 0.5, 0.05, 0.3, 0]).log().expand(50_000, -1)
    counts = draw_tokens(log_probs, SamplerSettings(**options), uniform(50_000)).bincount(minlength=6)
    assert (counts / 50_000).tolist() == pytest.approx([weight / sum(weights) for weight in weights], rel=0.1)


@pytest.mark.parametrize(
    ("options", "after_1_and_2", "after_3"),
    [
        ({}, [0, 0.15, 0.5, 0.05, 0.3], [0, 0.15, 0.5, 0.05, 0.3]),
        ({"temperature": 0}, [0, 0, 0.65, 0, 0.35], [0, 0, 0.95, 0.05, 0]),
        ({"top_p": 0.8}, [0, 0.15, 0.5, 0, 0.35], [0, 0, 0.95 * 5 / 8, 0.05, 0.95 * 3 / 8]),
        (
            {"temperature": 0.5},
            [0, 0.65 * 9 / 109, 0.65 * 100 / 109, 0.35 / 37, 0.35 * 36 / 37],
            [0, 0.95 * 9 / 145, 0.95 * 100 / 145, 0.05, 0.95 * 36 / 145],
        ),
    ],
    ids=str,
)
def test_natural_repeats_keep_their_chance_and_the_rest_is_sharpened(monkeypatch, options, after_1_and_2, after_3):
    log_probs = torch.tensor([0, 0.15, 0.5, 0.05, 0.3]).log()
    monkeypatch.setattr(Kernels, "token_log_probs", lambda self, hidden, *_: log_probs.expand(len(hidden), -1))
    monkeypatch.setattr(sampler_state, "chunk_rows", lambda _: 4999)
    # The last two texts leave only repeats to draw, and none.
    given = PinnedSequences.after_prompts(Sequences.of([[0, 1, 2], [0, 3], [0, 1, 2, 3, 4], [0]] * 5000))
    network, settings = random_network(small_recipe({}), 5), SamplerSettings(natural_repeats=True, **options)
    state = SamplerState.of(network, range(20_000), given, given.lengths + 1, settings, range(20_000))
    drawn = state.draw_tokens(network, torch.from_numpy(given.offsets[:-1])).view(-1, 4)
    plain = draw_tokens(log_probs.expand(5000, -1), SamplerSettings(**options), uniform(5000)).bincount(minlength=5)
    for tokens, expected in zip(drawn.T, [after_1_and_2, after_3, *[(plain / 5000).tolist()] * 2], strict=True):
        assert (tokens.bincount(minlength=5) / 5000).tolist() == pytest.approx(expected, abs=0.025)


def test_a_draw_is_the_inverse_of_the_distribution_in_float64():
    # Some blocks of ids have no chance at all, and the chances span many orders of magnitude.
    logits = 6 * torch.randn(4000, 640, generator=torch.Generator().manual_seed(0))
    logits[:, :64] = logits[:, 250:400] = logits[:, 600:] = -torch.inf
    log_probs = logits.log_softmax(-1)
    expected = (logits.double().softmax(-1).cumsum(-1) < 1 - uniform(4000)[:, None]).sum(-1)
    assert draw_tokens(log_probs, SamplerSettings(), uniform(4000)).equal(expected)


@pytest.mark.parametrize(("number", "token"), [(1e-12, 127), (2.5e-12, 70), (4e-12, 0)])
def test_a_token_far_below_float32s_resolution_can_be_drawn(number, token):
    probs = torch.zeros(1, 128)
    probs[0, [0, 70, 127]] = torch.tensor([1, 1e-12, 2e-12])
    assert draw_tokens(probs.log(), SamplerSettings(), torch.tensor([number], dtype=torch.float64)).item() == token


def test_the_command_agrees_with_the_library_and_follows_its_seed(did, finished_run):
    def run(*seed):
        output = did("sample", finished_run, "-n", 8, "--steps", 9, "--prompt", "The", "--json", *seed).out
        return [json.loads(line) for line in output.splitlines()]

    samples = did_megatron.load(finished_run / "checkpoints/step-00000006").generate(8, steps=9, prompt="The", seed=5)
    assert run("--seed", 5) == [{"text": sample.text, "tokens": sample.tokens} for sample in samples]
    assert run("--seed", 6) != run("--seed", 5)
    assert run() != run()
    cold = ("--seed", 5, "--temperature", 0.01)
    samples = did_megatron.load(finished_run).generate(
        8, steps=9, prompt="The", seed=5, temperature=0.01, natural_repeats=True
    )
    assert (
        run(*cold, "--natural-repeats") == [{"text": one.text, "tokens": one.tokens} for one in samples] != run(*cold)
    )


def test_inference_takes_the_averaged_weights_if_there_are_any(finished_run, data, tmp_path):
    train(tmp_path, data, {"train.ema_decay": "null", "train.steps": 1})
    with pytest.raises(ValueError, match="has no ema weights"):
        did_megatron.load(tmp_path, weights="ema")
    for run, asked, kind in (
        (finished_run, "auto", "ema"),
        (finished_run, "raw", "weights"),
        (tmp_path, "auto", "weights"),
    ):
        network = did_megatron.load(run, device="cpu", weights=asked)._inference.network
        assert_near({piece.name: piece.values.squeeze(1) for piece in shards_of(network)}, saved(run, kind), 0)


@pytest.mark.slow
def test_loading_needs_no_launcher_and_leaves_torch_alone(finished_run):
    program = """
import sys, torch, did_megatron
before, state = (dict(vars(torch.cuda)), torch.zeros), torch.get_rng_state()
did_megatron.load(sys.argv[1], device="cpu").generate(seed=0, steps=2)
assert all(vars(torch.cuda)[name] is value for name, value in before[0].items() if callable(value))
assert torch.zeros is before[1] and torch.equal(state, torch.get_rng_state())
assert not torch.distributed.is_initialized() and not {"deepspeed", "megatron", "mlflow"} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program, finished_run], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt", "x" * 24], "the prompt has 24 tokens"),
        (["--steps", 0], "steps must be at least 1"),
        (["-n", 0], "samples must be at least 1"),
        (["--top-p", 2], "top-p must be"),
        (["--temperature", "nan"], "temperature must be"),
        (["--device", "tpu"], "the device must be"),
        (["--max-tokens", 0], "max-tokens must be"),
        (["--infill", "x" * 12 + "___" + "x" * 12], "the template has 24 tokens"),
        (["--infill", "a _ b"], "the template has no blank"),
        (["--prompts", "absent.txt"], "no such file"),
        (["--html", "absent/page.html"], "a folder that exists"),
    ],
)
def test_bad_options(did, finished_run, options, message):
    assert message in did("sample", finished_run, *options, status=2).err


def test_a_folder_that_holds_no_whole_model(did, finished_run, tmp_path):
    assert "is not a checkpoint" in did("sample", tmp_path, status=2).err
    copy = shutil.copytree(finished_run / "checkpoints/step-00000006", tmp_path / "copy")
    index = (copy / "checkpoint.json").read_text()
    (copy / "checkpoint.json").write_text(index.replace('"heads": 2', '"heads": 4'))
    assert "checkpoint.json is damaged" in did("sample", copy, status=2).err
    for old, new, message in [
        ('"ema-0000', '"../ema-0000', "tensors.ema.0.name"),
        ('"layers": 2', '"layers": 3', "does not hold the ema weights of block.layers.2"),
        ('"width": 32', '"width": 64', "does not hold the ema weights of embedding"),
    ]:
        write_index(copy / "checkpoint.json", json.loads(index.replace(old, new)))
        assert message in did("sample", copy, status=2).err


def test_model_output_cannot_drive_the_terminal(did, finished_run):
    assert printable("a\x1b[2J\r\x9b\n\té") == "a\\x1b[2J\\x0d\\x9b\n\té"
    assert "\x1b" not in did("sample", finished_run, "--prompt", "\x1b[2J").out


@pytest.mark.parametrize("mode", ["fixed", "variable"])
@pytest.mark.parametrize("grid", ["uniform", "adaptive"])
def test_only_blanks_grow(mode, grid):
    templates = ["é___b_c ____", "___a", "a___b", "no blank", "___"]
    samples = random_model(mode).infill(templates, 5, steps=3, grid=grid, max_tokens=9, seed=0)
    for template, sample in zip([text for text in templates for _ in range(5)], samples, strict=True):
        pieces = re.split("___+", template)
        layout = b"(.*)".join(map(str.encode, pieces))
        assert re.fullmatch(layout, sample.text.encode(), re.DOTALL)
        assert len(sample.fills) == len(pieces) - 1
        given = [token for token, step in zip(sample.tokens, sample.steps, strict=True) if not step]
        assert bytes(given).decode() == "".join(pieces)
        # With every new token as a dot, nothing but blanks has changed.
        dotted = bytes(46 if step else token for token, step in zip(sample.tokens, sample.steps, strict=True))
        assert re.fullmatch(layout.replace(b".", rb"\."), dotted)
        new = len(sample.tokens) - len(given)
        assert new == 9 * (len(pieces) > 1) if mode == "fixed" else new <= 9


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeff one, é\r\n\r\ntwo \r\n"),
        ("a", " one, é\ntwo "),
        ("a.jsonl", '{"prompt": " one, é"}\n{"prompt": "two "}'),
        ("a.csv", 'id,prompt\n1," one, é"\n2,two \n'),
    ],
)
def test_prompts_from_a_file(did, finished_run, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    printed = did("sample", finished_run, "--prompts", tmp_path / name, "--steps", 4, "--seed", 0, "--json").out
    expected = did_megatron.load(finished_run).generate(prompt=[" one, é", "two "], steps=4, seed=0)
    assert [json.loads(line)["text"] for line in printed.splitlines()] == [sample.text for sample in expected]


def test_given_text_survives_a_tokenizer_that_adds_spaces_and_drops_case(tmp_path):
    words = ["<unk>", "<s>", "▁the", "▁cat", "▁sat", "s", "▁", "\n"]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(word, -1) for word in words], 0))
    backend.normalizer = tokenizers.normalizers.Lowercase()
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    backend.add_special_tokens(["<s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer.named(str(tmp_path))
    template = Template.parse("The ___s ___ ___ SAT", "___", tokenizer)
    assert template.tokens == [[2], [5], [], [4]]
    fills = template.fills([[2, 3, 5, 2, 3, 4][place] for place in template.places([0, 1, 0, 1, 1, 0])], tokenizer)
    assert (fills, template.text(fills)) == (["cat", "the cat", ""], "The cats the cat  SAT")


@needs_gpu
@pytest.mark.parametrize("mode", ["fixed", "variable"])
def test_inference_on_a_gpu_follows_the_cpu(mode):
    cpu, gpu = random_model(mode), random_model(mode)
    gpu._inference.network.cuda()
    assert gpu.score("sat", prompt="The").log_prob == pytest.approx(cpu.score("sat", prompt="The").log_prob, rel=1e-3)
    assert gpu.generate(temperature=0, max_tokens=1)[0].tokens == cpu.generate(temperature=0, max_tokens=1)[0].tokens
    lengths = [
        sum(len(sample.tokens) for sample in model.infill("a___b___", 500, steps=8, grid="adaptive", seed=0))
        for model in (gpu, cpu)
    ]
    assert lengths[0] == pytest.approx(lengths[1], rel=0.15)
