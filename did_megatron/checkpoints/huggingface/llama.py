"""Llama, whose config SmolLM2 has too, and Mistral."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, model_validator

from did_megatron.checkpoints.huggingface.family import Family, TensorRule
from did_megatron.errors import InputError
from did_megatron.recipes.schema import ModelSettings


class RopeConfig(BaseModel):
    rope_type: Literal["default", "llama3"] = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: float | None = None
    partial_rotary_factor: float = Field(1, ge=1, le=1)
    factor: float | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None

    @property
    def scaling(self) -> tuple[Any, ...]:
        values = self.factor, self.low_freq_factor, self.high_freq_factor, self.original_max_position_embeddings
        return values if self.rope_type == "llama3" else ()

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if None in self.scaling:
            raise InputError("llama3 needs factor, low_freq_factor, high_freq_factor and the original length")
        return self


class Llama(Family):
    PREFIX, EMBEDDING, BUFFERS = "model.", "embed_tokens.weight", (".rotary_emb.inv_freq",)

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: PositiveInt
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    rope_parameters: RopeConfig | None = None  # since transformers 5; before it, the next two
    rope_theta: float = 10_000
    rope_scaling: RopeConfig | None = None
    partial_rotary_factor: float = Field(1, ge=1, le=1)
    rope_interleaved: Literal[False] = False
    hidden_act: Literal["silu", "swish"] = "silu"
    mlp_bias: Literal[False] = False

    def settings(self) -> ModelSettings:
        rope, heads = self.rope_scaling or self.rope_parameters or RopeConfig(), self.num_attention_heads  # type: ignore[call-arg]
        return ModelSettings(
            layers=self.num_hidden_layers,
            width=self.hidden_size,
            heads=heads,
            style="llama",
            mlp_width=self.intermediate_size,
            kv_heads=None if self.num_key_value_heads == heads else self.num_key_value_heads,
            head_dim=None if self.head_dim == self.hidden_size / heads else self.head_dim,
            attention_bias="all" if self.attention_bias else "none",
            norm_eps=self.rms_norm_eps,
            tied_embeddings=self.tie_word_embeddings,
            rope_base=rope.rope_theta or self.rope_theta,
            rope_scaling=rope.scaling,
        )

    def longest(self) -> int:
        return self.max_position_embeddings

    def body_rules(self) -> Iterator[tuple[str, TensorRule]]:
        yield "norm.weight", TensorRule("norm.weight", (self.hidden_size,))
        rules = dict(_layer_rules(self.settings()))
        for layer in range(self.num_hidden_layers):
            for name, rule in rules.items():
                yield f"layers.{layer}.{name}", rule._replace(ours=f"block.layers.{layer}.{rule.ours}")


class Mistral(Llama):
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131_072
    sliding_window: PositiveInt | None = 4096

    def window(self) -> int | None:
        return self.sliding_window


def _layer_rules(model: ModelSettings) -> Iterator[tuple[str, TensorRule]]:
    width, inner, size = model.width, model.inner_width, model.head_size
    yield "input_layernorm.weight", TensorRule("attention.norm.weight", (width,))
    for kind, heads in zip("qkv", (model.heads, model.query_groups, model.query_groups), strict=True):
        theirs, ours = f"self_attn.{kind}_proj", "attention.branch.qkv"
        yield f"{theirs}.weight", TensorRule(f"{ours}.weight", (heads * size, width), qkv=kind)
        if model.attention_bias != "none":
            yield f"{theirs}.bias", TensorRule(f"{ours}.bias", (heads * size,), qkv=kind)
    if model.qk_norm:
        yield "self_attn.q_norm.weight", TensorRule("attention.branch.query_norm.weight", (size,))
        yield "self_attn.k_norm.weight", TensorRule("attention.branch.key_norm.weight", (size,))
    yield "self_attn.o_proj.weight", TensorRule("attention.branch.out.weight", (width, model.heads * size))
    if model.attention_bias == "all":
        yield "self_attn.o_proj.bias", TensorRule("attention.branch.out.bias", (width,))
    yield "post_attention_layernorm.weight", TensorRule("mlp.norm.weight", (width,))
    yield "mlp.gate_proj.weight", TensorRule("mlp.branch.gate.weight", (inner, width))
    yield "mlp.up_proj.weight", TensorRule("mlp.branch.up.weight", (inner, width))
    yield "mlp.down_proj.weight", TensorRule("mlp.branch.out.weight", (width, inner))
