"""Exports under transformers' Trainer, PEFT, `generate` and own classes, in a process that cannot import us."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import did_megatron
from did_megatron.checkpoints.weights import find_weights
from did_megatron.core.batch import FREE, OPEN, ModelInput, Packing
from did_megatron.core.randomness import derive_seed
from did_megatron.data_pipeline.sequences import Batch, Body
from did_megatron.generation.inference import InferenceModel
from did_megatron.launchers.cli import main
from did_megatron.objectives.elbo import times_for
from did_megatron.objectives.spans import SpanDrawer
from did_megatron.training.corruption import corrupt_for_training
from helpers import CPU, GPT2, QWEN, ROOT, assert_near, start_of, train_each, write_records

GATES = {"objective.length_fraction": 0.5, "objective.neighbour_gates": True}
LEARNERS = {
    "did": QWEN | GATES,
    "did-fixed": {"data.mode": "fixed"},
    "blocks": {"objective.block": 3, "objective.lean": 0.3, "objective.block_draws": 2},
    "masked": GPT2 | {"objective.name": "masked", "objective.weighting": "soft"},
    "ilm": {"objective.name": "ilm"},
    "causal": {"objective.name": "causal"},
}
LLAMA = {"objective.name": "causal", "model.style": "llama", "model.heads": 4, "model.kv_heads": 2}
NATIVE = {
    "GPT2LMHeadModel": {"objective.name": "causal", "model.learned_positions": 32, "model.tied_embeddings": True},
    "LlamaForCausalLM": LLAMA
    | {"model.rope_scaling": "8,1,4,16", "model.attention_bias": "all", "model.base_width": 16},
    "Qwen2ForCausalLM": LLAMA | {"model.attention_bias": "qkv", "model.tied_embeddings": True, "model.rope_base": 500},
    "Qwen3ForCausalLM": LLAMA | {"model.qk_norm": True, "model.head_dim": 16},
}
BODIES = [(b"What? This one.", 5), (b"No prompt", 0), (b"A" * 23, 22), (b"banana", 1)]
IDS = [256, *b"Some text"]
WORDS = "red blue green black white pink gold grey brown cyan lime navy plum rose ruby sand teal mint jade rust"
PAIRS = [(f"{chr(65 + number)}?", f" {word}") for number, word in enumerate(WORDS.split())]
DRAWS = 8


def elsewhere(work, asked):
    """DID_TEST_BARE_PYTHON may name the Python of an environment that really has nothing else."""
    torch.save(asked, work / "in.pt")
    python = os.environ.get("DID_TEST_BARE_PYTHON", sys.executable)
    command = [python, "-I", ROOT / "tests/tuning_in_transformers.py", "in.pt", "out.pt"]
    subprocess.run(command, cwd=work, env=os.environ | {"HF_MODULES_CACHE": str(work / "modules")}, check=True)
    return torch.load(work / "out.pt")


def scoring_of(objective):
    """The noise of `did score --draws 8`, and the weight of each draw."""
    seed = derive_seed(0, "score")
    times = times_for(objective, 1, DRAWS, np.random.default_rng([seed, 0]))
    return {"noise": times.t[0].tolist(), "seed": [seed, 1, 0]}, times.weight[0]


def model_in(folder):
    return InferenceModel.of(find_weights(folder), CPU)


@pytest.fixture(scope="module")
def done(tmp_path_factory, data, words):
    work = tmp_path_factory.mktemp("tuning")
    cases = LEARNERS | NATIVE | {"first": {}, "second": {"run.seed": 1}}
    shared = {"optimizer.lr": 0.01, "eval.samples": 0, "train.steps": 3, "objective.pinned_fraction": 0}
    runs = [
        (work / "runs" / name, words if name in ("first", "second") else data, shared | keys)
        for name, keys in cases.items()
    ]
    train_each(runs)
    for name in cases:
        assert main(["export", str(work / "runs" / name), "--out", str(work / name)]) == 0
    rows = [{"input_ids": [256, *text], "labels": [-100] * (1 + given) + [*text[given:]]} for text, given in BODIES]
    asked = {name: ("loss_and_gradients", str(work / name), rows, 5) for name in LEARNERS}
    asked |= {name: ("native", str(work / name), IDS, f"{name}-again") for name in NATIVE}
    asked |= {f"{name} writes": ("generated", str(work / name)) for name in ("did-fixed", "blocks")}
    asked["merged"] = ("merged", str(work / "first"), str(work / "second"), "merged")
    asked["tuned"] = ("tuned", str(work / "did"), "tuned", PAIRS, 4, scoring_of(model_in(work / "did").objective)[0])
    return SimpleNamespace(work=work, results=elsewhere(work, asked), rows=rows)


@pytest.mark.parametrize("name", LEARNERS)
def test_the_loss_and_gradients_are_the_trainers_on_the_same_noise(name, done):
    model = model_in(done.work / name)
    objective, network = model.objective, model.network.train()
    objective.spans = SpanDrawer(0, False, 24)  # in blocks, drawing no spans still takes random numbers
    texts = [([*text, *[256] * (23 - len(text)) * objective.fixed_length], given) for text, given in BODIES]
    batch = Batch.after(256, [Body(np.array(text), given) for text, given in texts])
    corrupted = corrupt_for_training(objective, batch, np.random.default_rng(5))
    pack = objective.micro_batch(network, corrupted, 2, CPU)
    loss = objective.forward(network, pack).total / corrupted.clean.free_counts.sum()
    loss.backward()
    for theirs, gradients in done.results[name]:
        assert theirs == pytest.approx(loss.item(), rel=1e-5)
        ours = {key: weight.grad[: len(gradients[key])] for key, weight in network.named_parameters()}
        assert_near(gradients, ours, 1e-5)


def test_with_us_installed_the_n_ratio_is_our_op(done, monkeypatch, tmp_path):
    import transformers

    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    model = transformers.AutoModelForCausalLM.from_pretrained(done.work / "did", trust_remote_code=True).train()
    calls, n_ratio = [], did_megatron.n_ratio
    monkeypatch.setattr(did_megatron, "n_ratio", lambda *arrays: calls.append(1) or n_ratio(*arrays), raising=False)

    def loss_of(rows, **options):
        ids, labels = (
            torch.tensor([row[key] + [filler] * (24 - len(row[key])) for row in rows])
            for key, filler in (("input_ids", 256), ("labels", -100))
        )
        return model(ids, labels=labels, seed=5, **options).loss.item()

    assert loss_of(done.rows) == pytest.approx(done.results["did"][0][0], rel=1e-5)  # with no attention mask
    assert calls == [1]
    assert loss_of([{"input_ids": [256, 1], "labels": [-100, -100]}]) == 0
    with pytest.raises(ValueError, match="with no shift"):
        loss_of([{"input_ids": [256, 1, 2], "labels": [1, 2, -100]}])
    with pytest.raises(ValueError, match="takes no past_key_values"):
        loss_of(done.rows, past_key_values=[1])


def assert_same_scores(work, results, did):
    file = write_records(work / "pairs.jsonl", [{"prompt": prompt, "completion": text} for prompt, text in PAIRS[:3]])
    ours = [
        json.loads(line)["log_prob"] for line in did("score", work / "tuned", file, "--draws", DRAWS).out.splitlines()
    ]
    weights = scoring_of(model_in(work / "tuned").objective)[1]
    assert ours == pytest.approx([-(nats.numpy() * weights).mean() for nats in results["nats"]], rel=1e-4, abs=1e-5)


def test_a_merged_lora_opens_here_with_the_same_scores(done, did, data, tmp_path):
    assert_same_scores(done.work, done.results["tuned"], did)
    assert np.isfinite(done.results["tuned"]["eval_loss"])
    before, after = (model_in(done.work / name).network.blocks[0].mlp.branch.up.weight for name in ("did", "tuned"))
    assert not before.allclose(after)
    assert start_of(tmp_path, data, {"run.init_from": done.work / "tuned", "model.heads": 4}).weights


@pytest.mark.slow
def test_lora_teaches_twenty_pairs(tmp_path, data, did):
    keys = {"model.width": 96, "model.heads": 4, "model.time_width": 32, "train.steps": 100, "train.batch_size": 32}
    train_each([(tmp_path / "run", data, keys | {"objective.neighbour_gates": True})])
    did("export", tmp_path / "run", "--out", tmp_path / "export")
    scoring = scoring_of(model_in(tmp_path / "export").objective)[0]
    (results,) = elsewhere(tmp_path, {"": ("tuned", "export", "tuned", PAIRS, 1200, scoring)}).values()
    assert results["answers"] == [answer for _, answer in PAIRS]
    assert results["is_merge_exact"]
    assert_same_scores(tmp_path, results, did)


def test_a_merge_of_two_exports_opens_and_a_bad_file_is_still_caught(done, did, tmp_path):
    first, second = (load_file(done.work / name / "model.safetensors") for name in ("first", "second"))
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    by_hand = shutil.copytree(done.work / "first", tmp_path / "by-hand")
    save_file(mean, by_hand / "model.safetensors")
    for number, folder in enumerate((done.work / "merged", by_hand)):
        did("export", folder, "--out", tmp_path / str(number))
        assert_near(load_file(tmp_path / f"{number}/model.safetensors"), mean, 0)
        assert find_weights(folder).tokenizer.same_as(find_weights(done.work / "first").tokenizer)

    alone = shutil.copytree(done.work / "merged", tmp_path / "alone")
    (alone / "data_tokenizer.json").unlink()  # as the code in an older export leaves it
    assert "call the tokenizer's save_pretrained" in did("sample", alone, status=2).err
    shutil.copy(done.work / "first/tokenizer.json", alone)
    assert did("sample", alone, "--seed", 0).out == did("sample", by_hand, "--seed", 0).out

    def error_with(content):
        (by_hand / "model.safetensors").write_bytes(content)
        return did("sample", by_hand, status=2).err

    whole, theirs = ((done.work / name / "model.safetensors").read_bytes() for name in ("first", "second"))
    assert "its checksum has changed" in error_with(whole[:-4] + b"oops")
    assert "its checksum has changed" in error_with(theirs)
    save_file(mean | {"norm.weight": torch.ones(40)}, by_hand / "model.safetensors")
    assert (
        "has the tensor norm.weight as [40], and its config.json implies [32]" in did("sample", by_hand, status=2).err
    )
    cut = shutil.copytree(done.work / "merged", tmp_path / "cut")
    shard = max(cut.glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    assert f"{shard} is damaged" in did("sample", cut, status=2).err


@pytest.mark.parametrize("name", NATIVE)
def test_a_native_export_has_our_logits_with_no_code(name, done):
    kind, theirs = done.results[name]
    assert (kind, list((done.work / name).glob("*.py"))) == (name, [])
    roles = torch.tensor([OPEN] + [FREE] * (len(IDS) - 1))
    inputs = ModelInput(torch.tensor(IDS), roles, Packing.of(torch.tensor([len(IDS)]), CPU), torch.zeros(1))
    for folder in (done.work / "runs" / name, done.work / name, done.work / f"{name}-again"):
        model = model_in(folder)
        with torch.no_grad():
            torch.testing.assert_close(
                model.network.token_logits(model.network(inputs).hidden), theirs, rtol=1e-4, atol=1e-5
            )
        assert (model.room, model.tokenizer.info.name) == (23, "bytes")


def test_a_native_export_is_checked_and_is_not_forced(done, did, data, tmp_path):
    copy = shutil.copytree(done.work / "LlamaForCausalLM", tmp_path / "copy")
    (copy / "model.safetensors").write_bytes((copy / "model.safetensors").read_bytes()[:-4] + b"oops")
    assert "its checksum has changed" in did("sample", copy, status=2).err
    did("export", done.work / "LlamaForCausalLM", "--remote-code", "--out", tmp_path / "ours")
    assert (tmp_path / "ours/modeling_did.py").exists()


def test_prompts_leave_a_causal_model_native_unless_it_came_with_pins(did, data, tmp_path):
    keys = LLAMA | {"eval.samples": 0, "objective.pinned_fraction": 0.5}
    converted = keys | {"run.init_from": tmp_path / "masked"}
    runs = {"prompted": keys, "masked": keys | {"objective.name": "masked"}, "converted": converted}
    train_each([(tmp_path / name, data, own) for name, own in runs.items()])
    did("export", tmp_path / "prompted", "--out", tmp_path / "native")
    assert not list((tmp_path / "native").glob("*.py"))
    assert "through its pins" in did("export", tmp_path / "converted", "--out", tmp_path / "pinned").err
    assert (tmp_path / "pinned/modeling_did.py").exists()


@pytest.mark.parametrize("name", ["did-fixed", "blocks"])
def test_generate_and_the_pipeline(name, done):
    found, model = done.results[f"{name} writes"], did_megatron.load(done.work / name)

    def ours(n=1, **options):
        return [sample.tokens[3:] for sample in model.generate(n, prompt="The", seed=0, steps=6, **options)]

    (whole,) = found["whole"]
    assert found["whole"] == found["neutral"] == ours()
    assert found["by config"] == [row + [256] * (5 - len(row)) for row in ours(3, top_p=0.9, max_tokens=5)]
    assert found["ended"] == [whole[: whole.index(whole[2]) + 1]]
    prompt, *parts, end = found["streamed"]
    assert (prompt, [[token for part in parts for token in part]], end) == ([256, *b"The"], found["ended"], None)
    assert found["greedy"] == [ours(temperature=0)] * 2
    assert found["processed"] == [[7] * 4]
    for message, option in zip(found["refused"], ("num_beams", "repetition_penalty", "min_new_tokens"), strict=True):
        assert f"cannot apply {option}" in message
    text, (asked, answer) = found["piped"]
    assert text.startswith("The") and (asked["content"], answer["role"]) == ("Hi", "assistant")
