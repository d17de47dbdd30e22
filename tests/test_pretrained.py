"""transformers' models, read by us, against transformers itself."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import did_megatron
from causal_lms import CONFIGS, IDS, NO_SHAPE, our_log_probs, random_sequences, save_model, their_log_probs
from did_megatron.checkpoints.loading import load_weights
from did_megatron.checkpoints.weights import find_weights
from did_megatron.core.batch import NoisyBatch, PinnedSequences
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.errors import InputError
from did_megatron.generation.inference import InferenceModel
from did_megatron.launchers.demo_text import sentences
from did_megatron.ops.kernels import Kernels
from did_megatron.parallel.engine import run_schedule
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.model_stage import ModelStage
from did_megatron.parallel.world import as_rank, joined_world
from did_megatron.recipes.schema import ParallelSettings
from helpers import CPU, forked, objective_of, prepared, slow, start_of


def opened(name):
    return InferenceModel.of(find_weights(name), CPU)


def assert_equal_to(model, actual, sequences, tolerance=1e-5):
    expected = torch.cat([their_log_probs(model, tokens, actual.shape[1]) for tokens in sequences])
    assert (actual - expected).abs().max() <= tolerance


def assert_reads_as(model, folder):
    assert_equal_to(model, our_log_probs(opened(folder).network, random_sequences()), random_sequences())


@pytest.mark.parametrize("family", CONFIGS)
def test_log_probabilities_and_parameters_equal_transformers(family, causal_lm):
    folder = causal_lm(family).folder
    model = causal_lm(family).model
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert_reads_as(model, folder)
    spare = (model.config.vocab_size - IDS) * 32
    pins = 2 * 32
    assert opened(folder).network.architecture.parameters == model.num_parameters() - spare + pins


def _save_log_probs(folders, settings, out):
    def work(ranks):
        with joined_world(ranks, "cpu", 100) as world:
            layout = Mesh.start(ParallelSettings(**settings), world)
            for number, weights in enumerate(map(find_weights, folders)):
                objective = objective_of(weights.recipe, IDS)
                networks = [ModelStage(objective.architecture, Kernels(), stage) for stage in layout.stages]
                load_weights(weights, networks)
                clean = PinnedSequences.after_prompts(Sequences.of(random_sequences()))
                pack = objective.micro_batch(networks[0], NoisyBatch(clean, clean, np.ones(3)), 4, CPU)

                def save(network, pack, number=number):
                    logits = network.token_logits(network(pack).hidden)
                    if layout.reports:
                        torch.save(logits[:-4].log_softmax(-1), out / f"{number}.pt")
                    return logits.sum()

                with torch.no_grad():
                    run_schedule(networks, [pack], save, lambda work, *arguments: work(*arguments))
        return 0

    return as_rank(work)


@pytest.mark.parametrize("settings", [slow({"tp": 2, "pp": 2}), {"tp": 2, "sequence": True}, slow({"pp": 2})])
def test_and_under_tensor_and_pipeline_parallelism(settings, causal_lm, tmp_path):
    folders = [causal_lm(family).folder for family in CONFIGS]
    ranks = settings.get("tp", 1) * settings.get("pp", 1)
    result = forked(_save_log_probs, folders, settings, tmp_path, ranks=ranks)
    assert result.statuses == [0] * ranks, result.stderr
    for number, family in enumerate(CONFIGS):
        assert_equal_to(causal_lm(family).model, torch.load(tmp_path / f"{number}.pt"), random_sequences())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_real_model_equals_transformers(name):
    if not isinstance(weights := huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str):
        pytest.skip(f"needs `hf download {name} config.json tokenizer.json model.safetensors`")
    import transformers

    folder = weights.rpartition("/")[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours = opened(folder)
    tokens = torch.tensor([ours.tokenizer.info.bos, *ours.tokenizer.encode([" ".join(sentences()[:12])])[0].tolist()])
    assert_equal_to(model, our_log_probs(ours.network, [tokens]), [tokens], 1e-3)


def edit_config(folder, changes, removed=()):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in removed}))


def edit_tensors(folder, change):
    save_file(
        change({k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}), folder / "model.safetensors"
    )


def test_the_config_of_transformers_4_with_a_byte_order_mark(causal_lm, tmp_path):
    folder = shutil.copytree(causal_lm("llama").folder, tmp_path / "old")
    rope = dict(CONFIGS["llama"]["rope_parameters"])
    edit_config(folder, {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}, ["rope_parameters", "head_dim"])
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    assert_reads_as(causal_lm("llama").model, folder)


def test_bf16_weights_with_no_prefix_a_stored_mask_and_a_tied_head(tmp_path):
    model = save_model(tmp_path, "gpt2").bfloat16().float()

    def as_others_save_them(tensors):
        plain = {key.removeprefix("transformer."): value.bfloat16() for key, value in tensors.items()}
        return plain | {"h.0.attn.bias": torch.ones(1, 1, 64, 64), "lm_head.weight": plain["wte.weight"].clone()}

    edit_tensors(tmp_path, as_others_save_them)
    assert_reads_as(model, tmp_path)


def test_a_tokenizer_with_no_special_tokens_gets_a_separator_of_the_mean_logit(tmp_path):
    model = save_model(tmp_path, "llama", specials=())
    (tokens,) = random_sequences([9])
    actual = our_log_probs(opened(tmp_path).network, [tokens])
    assert_equal_to(model, actual[:, :IDS].log_softmax(-1), [tokens])
    torch.testing.assert_close(actual[:, IDS], actual[:, :IDS].mean(1))


def test_a_hub_name_opens_and_exports(causal_lm, did, tmp_path, monkeypatch):
    """From the client's own cache, with the network off."""
    repository = tmp_path / "hub/models--someone--model"
    shutil.copytree(causal_lm("qwen3").folder, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    did("export", "someone/model", "--out", tmp_path / "export")
    assert_reads_as(causal_lm("qwen3").model, tmp_path / "export")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"model_type": "gemma"}, "has model_type=gemma, and we read gpt2, llama, mistral, qwen2, qwen3"),
        ("llama", {"hidden_act": "relu"}, 'has hidden_act="relu", which we do not implement'),
        ("llama", {"mlp_bias": True}, "has mlp_bias=true"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4}}, 'rope_type="yarn"'),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, 'rope_type="linear"'),
        ("llama", {"rope_scaling": {"rope_type": "llama3"}}, "cannot use the config.json .*low_freq_factor"),
        ("qwen3", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ("qwen2", {"quantization_config": {"bits": 4}}, "has quantization_config="),
        ("qwen2", {"auto_map": {"AutoModel": "own.Code"}}, "has auto_map="),
        ("qwen2", {"num_key_value_heads": 3}, "kv_heads=3 must divide the 4 heads"),
        ("qwen2", {"num_hidden_layers": 10**9}, "more than the limit of 10,000 layers"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "has scale_attn_by_inverse_layer_idx=true"),
        ("gpt2", {"n_layer": 1}, r"has the tensor transformer.h.1.\S+, for which its config.json has no place"),
        ("gpt2", {"n_layer": 3}, "lacks 12 of its tensors, such as h.2.ln_1.weight"),
        ("gpt2", {"n_positions": 32}, r"wpe.weight as F32 \[64, 32\], and its config.json implies floats \[32, 32\]"),
        ("llama", {"hidden_size": "wide"}, "cannot use the config.json .*hidden_size"),
        ("llama", {"tie_word_embeddings": True}, "a lm_head.weight that is not its embedding"),
    ],
)
def test_what_we_do_not_honour_is_refused_by_name(family, changes, message, causal_lm, tmp_path):
    edit_config(folder := shutil.copytree(causal_lm(family).folder, tmp_path / "model"), changes)
    with pytest.raises(InputError, match=message):
        did_megatron.load(folder)


@pytest.mark.parametrize(
    ("pattern", "spoil", "message"),
    [
        ("tokenizer.json", None, "tokenizer.json is missing"),
        ("model*", None, "Only safetensors are read"),
        ("model-00002*", None, "model-00002.* is missing"),
        ("model-00002*", lambda content: content[:-9], "model-00002.* is damaged"),
        ("*.index.json", lambda content: content.replace(b'"model-0', b'"../model-0'), "files beside it"),
    ],
)
def test_missing_or_damaged_files_are_named(pattern, spoil, message, causal_lm, tmp_path):
    for path in shutil.copytree(causal_lm("llama").folder, tmp_path / "model").glob(pattern):
        path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    with pytest.raises(InputError, match=message):
        did_megatron.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mistral", {"data.seq_len": 49}, "sliding_window=48 is shorter than data.seq_len=49"),
        ("gpt2", {"data.seq_len": 65}, "data.seq_len=65 is more than the model's 64 learned positions"),
        ("qwen2", {"parallel.tp": 4}, "must divide the 2 key and value heads .* could be 1, 2$"),
        ("qwen2", {"model.tied_embeddings": False}, "model.tied_embeddings was true and is now false"),
    ],
)
def test_a_run_that_the_source_does_not_fit_is_refused(family, settings, message, causal_lm, words, tmp_path):
    with pytest.raises(InputError, match=message):
        start_of(tmp_path, words, NO_SHAPE | {"run.init_from": causal_lm(family).folder} | settings)


@pytest.mark.parametrize(("first", "applies"), [(1, True), (2, False)])
def test_qwens_window_counts_only_if_a_layer_has_it(first, applies, tmp_path):
    save_model(tmp_path, "qwen2", use_sliding_window=True, sliding_window=8, max_window_layers=first)
    assert (find_weights(tmp_path).recipe.data.seq_len == 8) == applies


def test_the_datas_tokenizer_must_have_the_sources_ids_however_it_was_saved(causal_lm, data, tmp_path):
    folder = causal_lm("llama").folder
    settings = NO_SHAPE | {"run.init_from": folder, "model.head_dim": 8, "data.mode": "fixed"}
    with pytest.raises(InputError, match=f"another tokenizer .bytes.: prepare it with --tokenizer {folder}"):
        start_of(tmp_path / "run", data, settings)
    (tmp_path / "saved.json").write_text(json.dumps(json.loads((folder / "tokenizer.json").read_text()), indent=3))
    start = start_of(
        tmp_path / "run", prepared(tmp_path / "shards", sentences()[:6], tmp_path / "saved.json"), settings
    )
    assert start.inputs.recipe.model.rope_scaling == (8, 1, 4, 32)
