"""GPT-2 and distilgpt2."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field, PositiveInt

from did_megatron.checkpoints.huggingface.family import Family, TensorRule
from did_megatron.recipes.schema import ModelSettings


class Gpt2(Family):
    PREFIX, EMBEDDING, BUFFERS = "transformer.", "wte.weight", (".attn.bias", ".attn.masked_bias")

    vocab_size: PositiveInt = 50_257
    tie_word_embeddings: bool = True
    n_layer: int = 12
    n_embd: int = 768
    n_head: int = 12
    n_inner: int | None = None
    n_positions: int = 1024
    layer_norm_epsilon: float = 1e-5
    activation_function: Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"] = "gelu_new"
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    add_cross_attention: Literal[False] = False
    pruned_heads: dict[str, list[int]] = Field({}, max_length=0)

    def settings(self) -> ModelSettings:
        return ModelSettings(
            layers=self.n_layer,
            width=self.n_embd,
            heads=self.n_head,
            style="gpt",
            mlp_width=self.n_inner,
            attention_bias="all",
            norm_eps=self.layer_norm_epsilon,
            tanh_gelu=self.activation_function != "gelu",
            tied_embeddings=self.tie_word_embeddings,
            learned_positions=self.n_positions,
        )

    def longest(self) -> int:
        return self.n_positions

    def body_rules(self) -> Iterator[tuple[str, TensorRule]]:
        width, inner = self.n_embd, self.settings().inner_width
        yield "wpe.weight", TensorRule("positions.weight", (self.n_positions, width))
        yield from _norm("ln_f", "norm", width)
        for layer in range(self.n_layer):
            theirs, ours = f"h.{layer}", f"block.layers.{layer}"
            yield from _norm(f"{theirs}.ln_1", f"{ours}.attention.norm", width)
            yield from _linear(f"{theirs}.attn.c_attn", f"{ours}.attention.branch.qkv", width, 3 * width, "qkv")
            yield from _linear(f"{theirs}.attn.c_proj", f"{ours}.attention.branch.out", width, width)
            yield from _norm(f"{theirs}.ln_2", f"{ours}.mlp.norm", width)
            yield from _linear(f"{theirs}.mlp.c_fc", f"{ours}.mlp.branch.up", width, inner)
            yield from _linear(f"{theirs}.mlp.c_proj", f"{ours}.mlp.branch.out", inner, width)


def _norm(theirs: str, ours: str, width: int) -> Iterator[tuple[str, TensorRule]]:
    return ((f"{theirs}.{part}", TensorRule(f"{ours}.{part}", (width,))) for part in ("weight", "bias"))


def _linear(theirs: str, ours: str, inputs: int, outputs: int, qkv: str = "") -> Iterator[tuple[str, TensorRule]]:
    yield f"{theirs}.weight", TensorRule(f"{ours}.weight", (inputs, outputs), is_transposed=True, qkv=qkv)
    yield f"{theirs}.bias", TensorRule(f"{ours}.bias", (outputs,), qkv=qkv)
