"""The checkpoints of the paper's code and of RADD, against their networks written out in plain torch."""

import json
import os

import numpy as np
import pytest
import torch

import did_megatron
from did_megatron.checkpoints import authors
from did_megatron.checkpoints.weights import find_weights
from did_megatron.core.batch import FREE, OPEN, ModelInput, Packing
from did_megatron.generation.inference import InferenceModel
from did_megatron.launchers.tokenizers_by_name import find_tokenizer
from helpers import CPU, UNSET, metrics, prepared, slow, train
from small_tokenizers import tokenizer_of
from their_checkpoints import LENGTH, config_of, outputs_of, random_state, save_for_the_hub, save_run

TOKENS = tokenizer_of("byte-level").info.vocab_size
NO_SHAPE = {f"model.{leaf}": UNSET for leaf in ("layers", "width", "heads", "time_width")}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tokenizer_of("byte-level").store_in(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


def their_run(folder, kind, tokenizer, **changes):
    raw, ema = (random_state(kind, TOKENS, seed, changes.get("tie_weight")) for seed in (0, 1))
    return save_run(folder, config_of(kind, TOKENS, **changes), raw, ema, tokenizer), {"raw": raw, "ema": ema}


@torch.no_grad()
def assert_same_outputs(name, kind, state, weights="auto"):
    model = InferenceModel.of(find_weights(name, weights), CPU)
    for count, noise in ((1, 0.999), (9, 0.4), (LENGTH - 1, 0.001)):
        tokens = torch.from_numpy(np.random.default_rng(count).integers(0, TOKENS, count))
        tokens[1::3] = TOKENS if kind == "radd" else 0
        roles, packing, level = (
            torch.tensor([OPEN] + [FREE] * (count - 1)),
            Packing.of(torch.tensor([count]), CPU),
            torch.tensor([noise]),
        )
        outputs = model.network(ModelInput(tokens, roles, packing, level))
        log_p, log_rate = outputs_of(kind, state, tokens, noise)
        assert model.network.token_log_probs(outputs.hidden)[:, :TOKENS].numpy() == pytest.approx(
            log_p.numpy(), abs=1e-4
        )
        if kind != "radd":
            ours = model.objective.log_rates(outputs, roles, packing, level, torch.tensor([LENGTH - count]))
            assert ours.numpy() == pytest.approx(log_rate.numpy(), abs=1e-4)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("kind", ["fixed", "variable"])
def test_a_run_of_the_papers_code_and_its_export(kind, is_tied, tokenizer, tmp_path, did):
    run, states = their_run(tmp_path / "run", kind, tokenizer, tie_weight=is_tied)
    assert_same_outputs(run, kind, states["ema"])
    assert_same_outputs(run / "checkpoints-meta/checkpoint.pth", kind, states["raw"], "raw")
    assert "the ema weights of step 70" in did("export", run, "--out", tmp_path / "export").out
    assert_same_outputs(tmp_path / "export", kind, states["ema"])
    assert np.isfinite(did_megatron.load(run).score("The dog", draws=4).log_prob)
    assert find_tokenizer(str(run)).same_as(tokenizer_of("byte-level"))


@pytest.mark.parametrize("is_nested", [False, True])
def test_radd_as_the_hub_holds_it_and_as_a_run(is_nested, tokenizer, tmp_path, did):
    state, config = random_state("radd", TOKENS, 0), config_of("radd", TOKENS)
    folder = save_for_the_hub(tmp_path / "hub", {"config": config} if is_nested else config, state, tokenizer)
    assert_same_outputs(folder, "radd", state)
    assert find_weights(folder).recipe.objective.name == "masked"
    assert did("sample", folder, "--steps", 3).out
    run, states = their_run(tmp_path / "run", "radd", tokenizer, final_layer="seqnorm")
    assert_same_outputs(run, "radd", states["ema"])


def test_with_no_tokenizer_beside_it_the_size_says_which(tokenizer, tmp_path, monkeypatch, did):
    folder = save_for_the_hub(tmp_path / "hub", config_of("radd", TOKENS), random_state("radd", TOKENS, 0), tokenizer)
    (folder / "tokenizer.json").unlink()
    assert f"put its tokenizer.json in {folder}" in did("sample", folder, status=2).err
    monkeypatch.setitem(authors._TOKENIZERS, TOKENS, str(tokenizer))
    assert find_weights(folder).tokenizer.info.vocab_size == TOKENS
    assert json.loads(did("plan", "radd-small", f"run.init_from={folder}", "--json").out)["parameters"] < 50_000


@pytest.mark.parametrize(
    ("kind", "keys", "ranks"),
    [
        ("variable", {"parallel.tp": 2}, 2),
        slow("fixed", {"parallel.zero": 3}, 2),
        slow("radd", {"objective.name": "masked"}, 1),
    ],
)
def test_training_goes_on_from_their_weights(kind, keys, ranks, tokenizer, tmp_path):
    run, states = their_run(tmp_path / "theirs", kind, tokenizer)
    data = prepared(tmp_path / "data", ["The dog ran, and the dogs ran."] * 20, tokenizer)
    settings = NO_SHAPE | keys | {"run.init_from": run, "train.steps": 1, "optimizer.lr": 1e-12, "eval.samples": 0}
    assert "converting" not in train(tmp_path / "ours", data, settings, ranks).stderr
    assert metrics(tmp_path / "ours")[0]["grad_norm"] > 0
    assert_same_outputs(tmp_path / "ours", kind, states["ema"])


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("fixed", {"final_layer": "csoftmax"}, "final_layer=csoftmax, which our models cannot represent"),
        ("fixed", {"final_layer": "linear"}, "final_layer=linear"),
        ("fixed", {"scaled_rope": True}, "scaled_rope=true"),
        ("variable", {"dummy_class": True}, "dummy_class=true"),
        ("variable", {"noise": {"type": "geometric"}}, "noise.type=geometric"),
        ("radd", {"training": {"varylen": True}}, "training.varylen=true"),
        ("fixed", {"model": {"hidden_size": 32}}, "model.n_blocks is required"),
        ("fixed", {"model": config_of("fixed", 0)["model"] | {"n_blocks": 1}}, "the tensor blocks.1.norm1.weight"),
        ("fixed", {"model": config_of("fixed", 0)["model"] | {"n_heads": 2}}, "rotary_emb.inv_freq"),
    ],
)
def test_other_layouts_are_refused_by_name(kind, changes, message, tokenizer, tmp_path, did):
    assert message in did("sample", their_run(tmp_path / "run", kind, tokenizer, **changes)[0], status=2).err


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_is_never_run_and_a_bad_file_is_named(tokenizer, tmp_path, did):
    run, states = their_run(tmp_path / "run", "fixed", tokenizer)
    file = run / "checkpoints-meta/checkpoint.pth"
    whole = file.read_bytes()
    torch.save({"model": states["raw"], "optimizer": _Trap(tmp_path / "trap")}, file)
    assert "would run posix.mkdir" in did("sample", run, status=2).err
    assert not (tmp_path / "trap").exists()
    torch.save([1, 2], file)
    assert "is not a checkpoint of DID's or RADD's code" in did("sample", run, status=2).err
    for content in (whole[: len(whole) // 2], b""):
        file.write_bytes(content)
        assert str(file) in did("sample", run, status=2).err
    file.write_bytes(whole)
    (run / ".hydra/config.yaml").unlink()
    assert "needs the Hydra config" in did("sample", run, status=2).err
