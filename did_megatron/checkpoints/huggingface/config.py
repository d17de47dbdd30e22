"""Translates the config.json of a transformers model into our settings."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from did_megatron.errors import InputError
from did_megatron.recipes.keys import explain
from did_megatron.recipes.schema import MAX_SEQ_LEN, ModelSettings, Recipe

_MODEL_TYPES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_MAX_LAYERS = 10_000
LLAMA3_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class PretrainedInfo:
    """What the config.json of a transformers model says."""

    model: ModelSettings
    vocab_size: int
    max_positions: int  # the length that the model was made for
    window: int | None  # how many tokens back attention sees, if any layer limits that
    objective_family: str = "causal"

    @property
    def recipe(self) -> Recipe:
        data = {"train": ".", "seq_len": max(2, min(self.max_positions, self.window or MAX_SEQ_LEN, MAX_SEQ_LEN))}
        sections = {"run": {"dir": "."}, "data": data, "model": self.model, "train": {"precision": "fp32"}}
        return Recipe.model_validate(sections | {"objective": {"name": self.objective_family}})


def parse_config(text: bytes, name: str) -> PretrainedInfo | None:
    """Returns None for a file that is not transformers'. The reader of exports then says what is wrong with it."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or "format" in fields or "model_type" not in fields:
        return None
    if fields["model_type"] not in _MODEL_TYPES:
        raise InputError(f"{name} has model_type={fields['model_type']}, and we read {', '.join(_MODEL_TYPES)}")
    from transformers import AutoConfig

    try:
        if max(fields.get("num_hidden_layers", 0), fields.get("n_layer", 0)) > _MAX_LAYERS:
            raise InputError(f"it has more than the limit of {_MAX_LAYERS:,} layers")
        config = AutoConfig.for_model(**fields).to_dict()  # with its defaults, and older fields under today's names
        _require(config, quantization_config=[None], auto_map=[None], per_layer_config=[None, {}], is_causal=[True])
        return _gpt2(config) if config["model_type"] == "gpt2" else _llama(config)
    except Exception as error:  # transformers' errors share no base class
        problem = explain(error, {}, "model.") if isinstance(error, ValidationError) else " ".join(str(error).split())
        raise InputError(f"cannot use the config.json of {name}: {problem}") from None


def _require(config: dict[str, Any], **supported: list[Any]) -> None:
    for field, values in supported.items():
        if field in config and config[field] not in values:
            raise InputError(f"it has {field}={json.dumps(config[field])[:80]}, which we do not implement")


def _gpt2(config: dict[str, Any]) -> PretrainedInfo:
    _require(config, activation_function=["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"], pruned_heads=[{}])
    _require(config, scale_attn_weights=[True], scale_attn_by_inverse_layer_idx=[False], add_cross_attention=[False])
    model = ModelSettings(
        layers=config["n_layer"],
        width=config["n_embd"],
        heads=config["n_head"],
        style="gpt",
        mlp_width=config["n_inner"],
        attention_bias="all",
        norm_eps=config["layer_norm_epsilon"],
        tanh_gelu=config["activation_function"] != "gelu",
        tied_embeddings=config["tie_word_embeddings"],
        learned_positions=config["n_positions"],
    )
    return PretrainedInfo(model, config["vocab_size"], config["n_positions"], window=None)


def _llama(config: dict[str, Any]) -> PretrainedInfo:
    """Llama and its variants. Mistral has a sliding window, Qwen2 has QKV biases, and Qwen3 has QK-norm."""
    family = config["model_type"]
    heads = config["num_attention_heads"]
    rope = config["rope_parameters"]
    _require(config, hidden_act=["silu", "swish"], mlp_bias=[False], rope_interleaved=[False])
    _require(rope, rope_type=["default", "llama3"], partial_rotary_factor=[1])
    model = ModelSettings(
        layers=config["num_hidden_layers"],
        width=config["hidden_size"],
        heads=heads,
        style="llama",
        mlp_width=config["intermediate_size"],
        kv_heads=None if config["num_key_value_heads"] == heads else config["num_key_value_heads"],
        head_dim=None if config.get("head_dim") == config["hidden_size"] / heads else config.get("head_dim"),
        attention_bias="qkv" if family == "qwen2" else "all" if config.get("attention_bias") else "none",
        qk_norm=family == "qwen3",
        norm_eps=config["rms_norm_eps"],
        tied_embeddings=config["tie_word_embeddings"],
        rope_base=rope["rope_theta"],
        rope_scaling=tuple(rope[field] for field in LLAMA3_SCALING if rope["rope_type"] == "llama3"),
    )
    has_window = family == "mistral" or "sliding_attention" in (config.get("layer_types") or [])
    window = config.get("sliding_window") if has_window else None
    return PretrainedInfo(model, config["vocab_size"], config["max_position_embeddings"], window)
