"""One transformer layer over a pack of sequences, in either block style."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from did_megatron.model.architecture import Architecture
from did_megatron.ops.attention import Attend
from did_megatron.ops.compiling import Dropout, compiled_for_any_size
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.segments import Segments
from did_megatron.parallel.layers import ColumnLinear, RowLinear, TensorParallel
from did_megatron.parallel.megatron import BaseTransformerLayer, MegatronModule, TransformerConfig

NORM_EPS = 1e-5


class Context(NamedTuple):
    """What all layers share for one pack."""

    attend: Attend
    cos: Tensor  # rotary angles, [tokens, 1, head size / 2]
    sin: Tensor
    time: Tensor | None  # the time embedding of each of the `segments`
    segments: Segments | None  # with `time`: of the tokens that this rank holds between the matrix products


class Norm(nn.Module):
    def __init__(self, architecture: Architecture, kernels: Kernels) -> None:
        super().__init__()
        width = architecture.settings.width
        self.weight = nn.Parameter(torch.empty(width))
        self.bias = nn.Parameter(torch.empty(width)) if architecture.settings.style == "gpt" else None
        self.kernels = kernels

    def forward(self, x: Tensor) -> Tensor:
        shape = self.weight.shape
        if self.kernels.norm == "apex":
            # Apex's modules quietly fall back to torch when compiled; its functions do not.
            from apex.normalization.fused_layer_norm import fused_layer_norm_affine, fused_rms_norm_affine

            if self.bias is None:
                return fused_rms_norm_affine(x, self.weight, shape, NORM_EPS)
            return fused_layer_norm_affine(x, self.weight, self.bias, shape, NORM_EPS)
        if self.bias is None:
            return F.rms_norm(x, shape, self.weight, NORM_EPS)
        if not torch.is_grad_enabled():
            return F.layer_norm(x, shape, self.weight, self.bias, NORM_EPS)
        # Given bf16, the CPU kernel would add up the weight's gradient in bf16.
        return F.layer_norm(x.float(), shape, self.weight.float(), self.bias.float(), NORM_EPS).to(x.dtype)


class Modulation(nn.Linear):
    """adaLN: from each sequence's time, a shift and a scale for a norm's output, and if `gated` a residual gate."""

    def __init__(self, architecture: Architecture, gated: bool) -> None:
        settings = architecture.settings
        self.parts = 3 if gated else 2
        super().__init__(settings.time_width, self.parts * settings.width)

    def modulate(self, x: Tensor, context: Context) -> tuple[Tensor, list[Tensor]]:
        assert context.segments is not None
        # Spread in float32, so that the backward pass does not add up a thousand tokens in bf16.
        shift, scale, *gate = self(context.time).float().chunk(self.parts, -1)
        shift, scale, *gate = (context.segments.repeat(part) for part in (shift, 1 + scale, *gate))
        return torch.addcmul(shift, x, scale).to(x.dtype), gate


def rotate(x: Tensor, context: Context) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = context.cos, context.sin
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: TransformerConfig, architecture: Architecture, tp: TensorParallel) -> None:
        super().__init__()
        width, self.head_size = architecture.settings.width, architecture.settings.head_size
        self.qkv = ColumnLinear(config, tp, width, 3 * width, bias=False)
        self.out = RowLinear(config, tp, width, width, bias=False)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        # Head by head, so that any run of whole heads is a tensor-parallel shard.
        query, key, value = self.qkv(x).unflatten(-1, (-1, 3, self.head_size)).unbind(-2)
        return self.out(context.attend(rotate(query, context), rotate(key, context), value).flatten(1))


class Mlp(nn.Module):
    def __init__(self, config: TransformerConfig, architecture: Architecture, tp: TensorParallel) -> None:
        super().__init__()
        settings = architecture.settings
        width, inner, gpt = settings.width, settings.inner_width, settings.style == "gpt"
        self.gate = None if gpt else ColumnLinear(config, tp, width, inner, bias=False)
        self.up = ColumnLinear(config, tp, width, inner, bias=gpt)
        self.out = RowLinear(config, tp, inner, width, bias=gpt)

    def forward(self, x: Tensor, _: Context) -> Tensor:
        return self.out(F.gelu(self.up(x)) if self.gate is None else F.silu(self.gate(x)) * self.up(x))


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, architecture: Architecture, kernels: Kernels, tp: TensorParallel) -> None:
        super().__init__()
        self.tp = tp
        self.norm = Norm(architecture, kernels)
        self.modulation = Modulation(architecture, gated=True) if architecture.sees_time else None
        self.branch = branch
        self.dropout = Dropout(architecture.settings.dropout)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.modulation is None:
            return x + self.dropout(self.branch(self.tp.enter(self.norm(x)), context))
        modulated, (gate,) = self.modulation.modulate(self.norm(x), context)
        return torch.addcmul(x, gate, self.dropout(self.branch(self.tp.enter(modulated), context))).to(x.dtype)


class Layer(MegatronModule, BaseTransformerLayer):
    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        architecture: Architecture,
        kernels: Kernels,
        tp: TensorParallel,
        recompute: bool,
        **_: Any,
    ) -> None:
        super().__init__(config)
        self.layer_number = layer_number
        self.attention = Residual(Attention(config, architecture, tp), architecture, kernels, tp)
        self.mlp = Residual(Mlp(config, architecture, tp), architecture, kernels, tp)
        self.kernels, self.recompute = kernels, recompute

    def __call__(self, hidden_states: Tensor, context: Context, **_: Any) -> tuple[Tensor, Context]:
        # Megatron passes keywords, and ZeRO-3 learns that a layer's backward pass is over from positional inputs.
        return super().__call__(hidden_states, context=context), context

    def forward(self, hidden_states: Tensor, context: Context) -> Tensor:
        compiled = self.kernels.compile if self.training else self.kernels.compile_inference
        # The same on all ranks: ZeRO 2 and 3 need their gradients to come in one order.
        run = compiled_for_any_size(_run) if compiled else _run
        # Not Megatron's recomputation, which in some versions does not pass `context` on.
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(run, self, hidden_states, context, use_reentrant=False)
        return run(self, hidden_states, context)


def _run(layer: Layer, x: Tensor, context: Context) -> Tensor:
    return layer.mlp(layer.attention(x, context), context)
