"""A causal model as one of transformers' own classes, which any engine serves with none of our code."""

from typing import Any

import torch
from torch import Tensor

from did_megatron.checkpoints.huggingface.config import LLAMA3_SCALING, PretrainedInfo
from did_megatron.checkpoints.huggingface.source import HEAD, tensor_targets
from did_megatron.recipes.schema import ModelSettings

_CLASSES = {
    "gpt2": "GPT2LMHeadModel",
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}


def obstacle(model: ModelSettings, tensors: dict[str, Tensor]) -> str | None:
    """Why no class of transformers computes what this causal model does, if none does."""
    is_gpt = model.style == "gpt"
    has_plain_heads = model.query_groups == model.heads and model.heads * model.head_size == model.width
    obstacles = {
        "it has learned to tell a prompt from an answer, through its pins": bool(tensors["pins.weight"].any()),
        "it has model.head_bias": model.head_bias,
        "it has model.norm_bias": bool(model.norm_bias),
        "the gpt style needs model.learned_positions": is_gpt and not model.learned_positions,
        "GPT-2 has no model.qk_norm, kv_heads or head_dim": is_gpt and (model.qk_norm or not has_plain_heads),
        "Llama has no model.learned_positions": not is_gpt and bool(model.learned_positions),
        "Llama's heads must divide its width": model.width % model.heads > 0,
        "Qwen has model.qk_norm or attention_bias=qkv, not both": model.qk_norm and model.attention_bias == "qkv",
    }
    return next(filter(obstacles.get, obstacles), None)


def native_settings(model: ModelSettings) -> ModelSettings:
    """The same network with the biases that GPT-2 always has. They are zero."""
    return model.model_copy(update={"attention_bias": "all"}) if model.style == "gpt" else model


def native_config(model: ModelSettings, vocab_size: int, seq_len: int) -> dict[str, Any]:
    fields = _gpt2(model) if model.style == "gpt" else _llama(model, seq_len)
    shared = {"vocab_size": vocab_size, "tie_word_embeddings": model.tied_embeddings}
    return {"architectures": [_CLASSES[fields["model_type"]]]} | fields | shared


def _gpt2(model: ModelSettings) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "n_layer": model.layers,
        "n_embd": model.width,
        "n_head": model.heads,
        "n_inner": model.mlp_width,
        "n_positions": model.learned_positions,
        "layer_norm_epsilon": model.norm_eps,
        "activation_function": "gelu_new" if model.tanh_gelu else "gelu",
        "resid_pdrop": model.dropout,
        "embd_pdrop": 0.0,
        "attn_pdrop": 0.0,
    }


def _llama(model: ModelSettings, seq_len: int) -> dict[str, Any]:
    """RoPE goes under its older names, which transformers and the engines all read."""
    fields: dict[str, Any] = {
        "model_type": "qwen3" if model.qk_norm else "qwen2" if model.attention_bias == "qkv" else "llama",
        "num_hidden_layers": model.layers,
        "hidden_size": model.width,
        "intermediate_size": model.inner_width,
        "num_attention_heads": model.heads,
        "num_key_value_heads": model.query_groups,
        "head_dim": model.head_size,
        "attention_bias": model.attention_bias == "all",
        "hidden_act": "silu",
        "rms_norm_eps": model.norm_eps,
        "max_position_embeddings": seq_len,
        "rope_theta": model.rope_base,
    }
    if model.rope_scaling:
        *factors, length = model.rope_scaling
        scaling = dict(zip(LLAMA3_SCALING, [*factors, round(length)], strict=True))
        fields["rope_scaling"] = {"rope_type": "llama3"} | scaling
    return fields


def native_tensors(model: ModelSettings, vocab_size: int, ours: dict[str, Tensor]) -> dict[str, Tensor]:
    """Our tensors under transformers' names and in its layout: the inverse of reading them."""
    prefix = "transformer." if model.style == "gpt" else "model."
    theirs = {}
    for key, target in tensor_targets(PretrainedInfo(model, vocab_size, 0, None)):
        if key == HEAD and model.tied_embeddings:
            continue
        values = torch.zeros(target.shape, dtype=ours["embedding.weight"].dtype)
        rows_first = values.T if target.is_transposed else values
        for rows, row in target.row_blocks if target.name in ours else ():
            rows_first[rows] = ours[target.name][row:][: len(rows_first[rows])]
        theirs[key if key == HEAD else prefix + key] = values
    return theirs
