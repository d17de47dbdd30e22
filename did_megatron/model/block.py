"""One pre-norm transformer block over a pack of sequences, in the GPT or the Llama style."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from did_megatron.model.architecture import Architecture
from did_megatron.model.embeddings import apply_rope
from did_megatron.model.modules import LayerLinear, Linear, Norm
from did_megatron.ops.attention import Attend
from did_megatron.ops.compiling import Dropout, compiled_for_any_size
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.segments import Segments


class Context(NamedTuple):
    """What all blocks share for one pack."""

    attend: Attend
    rope: tuple[Tensor, Tensor] | None  # the cosines and sines of its angles: each [tokens, 1, head size / 2]
    time: Tensor | None  # [segments, time width]
    segments: Segments | None  # which row of `time` each token takes
    neighbours: Tensor | None = None  # whether its sequence goes on to its left, and to its right: [tokens, 2]


class Modulation(Linear):
    """adaLN: each sequence's time gives a shift and a scale for a norm's output, and if `gated` a residual gate."""

    def __init__(self, architecture: Architecture, gated: bool) -> None:
        settings = architecture.settings
        super().__init__(settings.time_width, (3 if gated else 2) * settings.width)


def modulate(x: Tensor, modulation: Tensor, segments: Segments | None) -> tuple[Tensor, list[Tensor]]:
    """Shifts and scales `x` by a `Modulation`'s output, and returns it with each token's gate, if there is one."""
    assert segments is not None
    # Repeated in float32, so that the backward pass does not add up a thousand tokens in bf16.
    shift, scale, *gate = modulation.float().split(x.shape[1], -1)  # each [segments, width]
    shift, scale, *gate = (segments.repeat(part) for part in (shift, 1 + scale, *gate))  # each [tokens, width]
    return torch.addcmul(shift, x, scale).to(x.dtype), gate


class ShortConv(nn.Module):
    """Adds a depthwise convolution over each token's two neighbours, which attention would first have to find."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, width))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        assert context.neighbours is not None
        left = torch.where(context.neighbours[:, :1], x.roll(1, 0), 0)
        right = torch.where(context.neighbours[:, 1:], x.roll(-1, 0), 0)
        return x.addcmul(left, self.weight[0]).addcmul(right, self.weight[1])


class Attention(nn.Module):
    """Grouped-query self-attention within each sequence of the pack."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        settings = architecture.settings
        self.head_size, self.group_size = settings.head_size, settings.heads // settings.query_groups
        self.conv = ShortConv(settings.width) if settings.short_conv else None
        self.qkv = LayerLinear(settings.width, architecture.qkv_width, bias=settings.attention_bias != "none")
        self.out = LayerLinear(architecture.attention_width, settings.width, bias=settings.attention_bias == "all")
        self.query_norm, self.key_norm = (
            nn.RMSNorm(self.head_size, settings.norm_eps) if settings.qk_norm else nn.Identity() for _ in range(2)
        )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x if self.conv is None else self.conv(x, context=context)
        # The rows of `qkv` go group by group, so that any run of whole groups is a tensor-parallel shard.
        groups = self.qkv(x).unflatten(-1, (-1, self.group_size + 2, self.head_size))
        query, key, value = (part.flatten(1, 2) for part in groups.split([self.group_size, 1, 1], -2))
        query, key = self.query_norm(query), self.key_norm(key)  # [tokens, heads or groups, head size]
        if context.rope:
            query, key = apply_rope(query, *context.rope), apply_rope(key, *context.rope)
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                value = value.clone()  # or the backward pass would keep all of `groups` for it
        return self.out(context.attend(query, key, value).flatten(1))


class Mlp(nn.Module):
    """A GELU MLP with biases in the GPT style, and SwiGLU in the Llama style."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        settings = architecture.settings
        width, inner, gpt = settings.width, settings.inner_width, settings.style == "gpt"
        self.conv = ShortConv(width) if settings.short_conv else None
        self.gate = None if gpt else LayerLinear(width, inner, bias=False)
        self.up = LayerLinear(width, inner, bias=gpt)
        self.out = LayerLinear(inner, width, bias=gpt)
        self.gelu = nn.GELU("tanh" if settings.tanh_gelu else "none")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x if self.conv is None else self.conv(x, context=context)
        return self.out(self.gelu(self.up(x)) if self.gate is None else F.silu(self.gate(x)) * self.up(x))


class Residual(nn.Module):
    """`x + branch(norm(x))`, or with a time input `x + gate * branch(shift + scale * norm(x))`."""

    def __init__(self, branch: nn.Module, architecture: Architecture, kernels: Kernels) -> None:
        super().__init__()
        self.norm = Norm(architecture, kernels)
        self.modulation = Modulation(architecture, gated=True) if architecture.spec.time_input else None
        self.branch = branch
        self.dropout = Dropout(architecture.settings.dropout)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.modulation is None:
            return x + self.dropout(self.branch(self.norm(x), context))
        modulated, (gate,) = modulate(self.norm(x), self.modulation(context.time), context.segments)
        return torch.addcmul(x, gate, self.dropout(self.branch(modulated, context))).to(x.dtype)


class TransformerBlock(nn.Module):
    """Attention and then an MLP, on hidden states [tokens, width]. It is the unit that is compiled and recomputed."""

    def __init__(self, architecture: Architecture, kernels: Kernels, activation_checkpointing: bool) -> None:
        super().__init__()
        self.attention = Residual(Attention(architecture), architecture, kernels)
        self.mlp = Residual(Mlp(architecture), architecture, kernels)
        self.kernels, self.activation_checkpointing = kernels, activation_checkpointing

    def forward(self, x: Tensor, context: Context) -> Tensor:
        run = compiled_for_any_size(run_block) if self.kernels.compiles(self.training) else run_block
        if self.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(run, self, x, context, use_reentrant=False)
        return run(self, x, context)


def run_block(block: TransformerBlock, x: Tensor, context: Context) -> Tensor:
    return block.mlp(block.attention(x, context), context)


class FinalNorm(Norm):
    """The norm after the last block, compiled together with its modulation."""

    def forward(self, x: Tensor, modulation: Tensor | None = None, segments: Segments | None = None) -> Tensor:
        run = compiled_for_any_size(_run_final_norm) if self.kernels.compiles(self.training) else _run_final_norm
        return run(self, x, modulation, segments)


def _run_final_norm(norm: Norm, x: Tensor, modulation: Tensor | None, segments: Segments | None) -> Tensor:
    normed = Norm.forward(norm, x)
    return normed if modulation is None else modulate(normed, modulation, segments)[0]
