"""Qwen2 and Qwen2.5, which are Llama with QKV biases, and Qwen3, which has QK-norm in their place."""

from typing import Literal

from pydantic import PositiveInt

from did_megatron.checkpoints.huggingface.llama import Llama
from did_megatron.recipes.schema import ModelSettings


class _Qwen(Llama):
    num_key_value_heads: int | None = 32
    max_position_embeddings: int = 32_768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    max_window_layers: int = 28  # the first that has the window
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def window(self) -> int | None:
        types = self.layer_types
        slides = "sliding_attention" in types if types else self.max_window_layers < self.num_hidden_layers
        return self.sliding_window if self.use_sliding_window and slides else None


class Qwen2(_Qwen):
    def settings(self) -> ModelSettings:
        return super().settings().model_copy(update={"attention_bias": "qkv"})


class Qwen3(_Qwen):
    head_dim: int | None = 128

    def settings(self) -> ModelSettings:
        return super().settings().model_copy(update={"qk_norm": True})
