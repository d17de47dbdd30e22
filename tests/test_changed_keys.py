"""Every key, changed at a resume, takes effect or is refused."""

import shutil

import pytest

from did_megatron.errors import InputError
from did_megatron.recipes.loading import default_keys
from helpers import contents, metrics, prepared, saved_steps, slow, start_of, train, train_each

BASE = {"optimizer.schedule": "wsd", "optimizer.decay_fraction": 0.5, "train.ema_decay": 0.1, "checkpoint.every": 2}
REFUSED = {
    "run.seed": 1,
    "run.init_from": "nowhere",
    "run.branch_from": "nowhere",
    "data.train": "OTHER",
    "data.seq_len": 20,
    "data.mode": "fixed",
    "data.long_documents": "truncate",
    "model.layers": 1,
    "model.width": 16,
    "model.base_width": 16,
    "model.heads": 4,
    "model.style": "llama",
    "model.mlp_width": 8,
    "model.time_width": 4,
    "model.kv_heads": 1,
    "model.head_dim": 4,
    "model.attention_bias": "qkv",
    "model.qk_norm": True,
    "model.norm_eps": 1e-6,
    "model.tanh_gelu": True,
    "model.tied_embeddings": True,
    "model.rope_base": 500,
    "model.rope_scaling": "8,1,4,16",
    "model.learned_positions": 32,
    "model.short_conv": True,
    "model.head_bias": True,
    "objective.absolute_rates": True,
    "train.batch_ramp": 3,
    "objective.prior_length": 9,
    "objective.right_token": True,
    "objective.length_fraction": 0.5,
    "objective.neighbour_gates": True,
    "objective.block": 4,
    "objective.name": "masked",
    "optimizer.name": "examples.lion:Lion",
}
# A checkpoint holds the state that these act on, so each is run: the rest of the run must come out otherwise.
CHANGE_THE_RESULT = {
    "data.valid": "OTHER",
    "data.skip_steps": 4,
    "model.dropout": 0.5,
    "objective.schedule": "cosine",
    "objective.min_t": 0.5,
    "objective.weighting": "simple",
    "objective.pinned_fraction": 0,
    "objective.spans": "mixed",
    "train.steps": 7,
    "train.tokens": 1200,
    "train.epochs": 5,
    "train.flops": 1e8,
    "train.batch_size": 3,
    "train.batch_tokens": 50,
    "train.precision": "bf16",
    "train.ema_decay": "null",
    "optimizer.lr": 0.1,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 5,
    "optimizer.warmup_fraction": 0.9,
    "optimizer.final_lr_ratio": 0.9,
    "optimizer.decay_fraction": 0.1,
    "optimizer.beta1": 0.1,
    "optimizer.beta2": 0.1,
    "optimizer.eps": 0.1,
    "optimizer.weight_decay": 5,
    "optimizer.clip_norm": 0.01,
    "checkpoint.every": 1,
    "checkpoint.keep": 1,
    "checkpoint.keep_every": 5,
    "eval.every": 1,
    "eval.sequences": 5,
    "log.every": 3,
}
# A checkpoint holds nothing of these. Each start reads them from its recipe, and they have tests of their own.
READ_AT_EACH_START = {
    "run.dir": "elsewhere",
    "run.device": "auto",
    "run.check_memory": False,
    "data.new_mix": True,
    "data.retries": 1,
    "data.cache_dir": "cache",
    "data.cache_gib": 1,
    "data.assumed_vocab_size": 5,
    "train.micro_batch_tokens": 30,
    "train.activation_checkpointing": True,
    "train.max_bad_steps": 2,
    "train.callbacks": "examples.keep_best:KeepBest",
    "optimizer.spike_ratio": 3,
    "parallel.processes": 2,
    "parallel.tp": 2,
    "parallel.sequence": True,
    "parallel.pp": 2,
    "parallel.interleave": 2,
    "parallel.zero": 2,
    "parallel.offload": True,
    "parallel.reduce_precision": "bf16",
    "parallel.timeout": 50,
    "kernels.attention": "sdpa",
    "kernels.n_ratio": "cpp",
    "kernels.products": "torch",
    "kernels.norm": "apex",
    "kernels.optimizer": "apex",
    "kernels.compile": True,
    "kernels.check": False,
    "eval.samples": 3,
    "eval.sample_steps": 2,
    "eval.sample_grid": "cosine",
    "log.layers_every": 2,
    "log.mlflow": True,
    "log.mlflow_uri": "sqlite:///other.db",
    "log.mlflow_experiment": "other",
    "log.profile_steps": 5,
}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("other") / "shards", ["other text", "and more of it"])


@pytest.fixture(scope="module")
def at_step_2(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("changed") / "run"
    train(folder, data, BASE | {"data.valid": data})
    for step in (4, 6):
        shutil.rmtree(folder / f"checkpoints/step-{step:08d}")
    return folder


def test_no_key_is_forgotten():
    # test_converting.py, test_fp8.py, test_mirror.py and test_blocks.py change these in runs that can have them.
    others = ["objective.shift", "model.norm_bias", "kernels.fp8", "checkpoint.mirror"]
    others += ["objective.lean", "objective.block_draws", "objective.next_token_weight"]
    assert sorted([*REFUSED, *CHANGE_THE_RESULT, *READ_AT_EACH_START, *others]) == sorted(default_keys())


@pytest.mark.parametrize("key", REFUSED)
def test_refused_by_name(key, at_step_2, data, other):
    with pytest.raises(InputError, match=f"^cannot resume {at_step_2}: {key} "):
        start_of(at_step_2, data, BASE | {key: other if REFUSED[key] == "OTHER" else REFUSED[key]})


@pytest.mark.parametrize("key", READ_AT_EACH_START)
def test_announced_and_handed_on(key, at_step_2, data, tmp_path):
    value = shutil.copytree(at_step_2, tmp_path / "elsewhere") if key == "run.dir" else READ_AT_EACH_START[key]
    start = start_of(at_step_2, data, BASE | {"data.valid": data, key: value})
    assert start.notes[0] == "resuming from step 2"
    assert [note.split()[0] for note in start.notes[1:] if not note.startswith("callbacks.")] == [key]
    assert start.inputs.recipe.flat()[key] in (value, str(value), (value,))


QUICK = ["optimizer.lr", "optimizer.beta2", "train.batch_size", "train.ema_decay"]


@pytest.mark.parametrize("names", [QUICK, slow([key for key in CHANGE_THE_RESULT if key not in QUICK])])
def test_the_others_change_the_result(names, at_step_2, data, other, tmp_path):
    changes = {"nothing": {}, "again": {}}
    changes |= {key: {key: other if CHANGE_THE_RESULT[key] == "OTHER" else CHANGE_THE_RESULT[key]} for key in names}
    for name in changes:
        shutil.copytree(at_step_2, tmp_path / name)
    base = BASE | {"data.valid": data, "eval.samples": 0}
    log = train_each((tmp_path / name, data, base | keys) for name, keys in changes.items()).stderr

    def result(name):
        figures = [(line["step"], line["loss"], line.get("valid_bound")) for line in metrics(tmp_path / name)]
        last = max((tmp_path / name).glob("checkpoints/step-*"))
        return figures, saved_steps(tmp_path / name), {k: v for k, v in contents(last).items() if "safetensors" in k}

    assert result("again") == result("nothing")
    assert [key for key in names if result(key) == result("nothing") or f"\n{key} was " not in log] == []
