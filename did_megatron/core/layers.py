"""The transformer's parts, up to one block. Each declares the roles of its parameters, which start at zero."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .batch import Attend
from .config import Architecture
from .plain_kernels import PlainKernels


@dataclass(frozen=True)
class ParameterRole:
    """How training treats a parameter. Nothing is inferred from a parameter's name."""

    # Initialisation: a normal distribution.
    mean: float = 0.0
    std: float = 0.0
    # The optimizer. Muon takes the parameters that have `matrix_rows`: the heights of the matrices whose rows
    # alternate in the parameter. It orthogonalises each of those by itself.
    decays: bool = False
    matrix_rows: tuple[int, ...] = ()
    # Sharding.
    split: int | None = None  # the dimension that tensor parallelism splits
    has_partial_gradient: bool = False  # the parameter is not split, but each rank sees only part of its gradient
    real_rows: int | None = None  # the rows after these only pad the vocabulary, and are never stored
    tied_to: str | None = None  # the name of the parameter that this one is a copy of


ZERO_MATRIX = ParameterRole(decays=True)


def random_matrix(inputs: int, divisor: float = 1.0, **options: Any) -> ParameterRole:
    """The role of a matrix that starts at random. At GPT-2's width the deviation is near GPT-2's 0.02."""
    return ParameterRole(std=math.sqrt(0.4 / inputs) / divisor, decays=True, **options)


class Component(nn.Module):
    """A module that runs on the model's kernels, and has a role for each parameter that it holds directly."""

    kernels = PlainKernels()
    parameter_roles: Mapping[str, ParameterRole] = {}
    weight: Any
    bias: Any

    def reset_parameters(self) -> None:
        """Draws nothing, since weights are initialised or loaded later, shard by shard."""
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class Linear(Component, nn.Linear):
    def __init__(self, inputs: int, outputs: int, role: ParameterRole, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.parameter_roles = {"weight": role, "bias": ParameterRole(split=0 if role.split == 0 else None)}

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.weight, self.bias)


class LayerLinear(Linear):
    """A matrix of a layer's attention or MLP."""

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.layer_linear(x, self.weight, self.bias)


def _into_branch(architecture: Architecture, outputs: int, bias: bool, parts: tuple[int, ...] = ()) -> LayerLinear:
    role = random_matrix(architecture.width, matrix_rows=parts or (outputs,), split=0)
    return LayerLinear(architecture.width, outputs, role, bias)


def _out_of_branch(architecture: Architecture, inputs: int, bias: bool) -> LayerLinear:
    # Without adaLN's gates, the residual stream would grow with depth from the start.
    divisor = 1.0 if architecture.spec.time_input else math.sqrt(architecture.layers)
    role = random_matrix(inputs, divisor, matrix_rows=(architecture.width,), split=1)
    return LayerLinear(inputs, architecture.width, role, bias)


class Embedding(Component, nn.Embedding):
    def __init__(self, rows: int, width: int, role: ParameterRole) -> None:
        super().__init__(rows, width)
        self.parameter_roles = {"weight": role}


class Norm(Component):
    """LayerNorm in the GPT style. RMSNorm in the Llama style, where a bias is optional."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(architecture.width))
        self.bias = nn.Parameter(torch.zeros(architecture.width)) if architecture.has_norm_bias else None
        self.parameter_roles = {"weight": ParameterRole(mean=1), "bias": ParameterRole()}
        self.is_rms = architecture.style == "llama"
        self.eps = architecture.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        if self.bias is None:
            return self.kernels.rms_norm(x, self.weight, self.eps)
        if self.is_rms:
            return self.kernels.rms_norm(x, self.weight, self.eps) + self.bias
        return self.kernels.layer_norm(x, self.weight, self.bias, self.eps)


class HeadNorm(Component, nn.RMSNorm):
    """RMSNorm on each head's query or key."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture.head_size, architecture.norm_eps)
        self.parameter_roles = {"weight": ParameterRole(mean=1, has_partial_gradient=True)}


class Dropout(Component):
    """Dropout that also keeps its mode in a tensor, so that one compiled graph serves with it on and off."""

    is_on: Tensor

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p
        self.register_buffer("is_on", torch.tensor(True, device="cpu"), persistent=False)

    def train(self, mode: bool = True) -> "Dropout":
        self.is_on.fill_(mode)
        return super().train(mode)

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.dropout(x, self) if self.p else x


class Context(NamedTuple):
    """What a block needs to know of the pack, besides its hidden states."""

    attend: Attend
    rope: tuple[Tensor, Tensor] | None  # cosines and sines: each [tokens, 1, head size / 2]
    time: Tensor | None  # [segments, time width]
    segments: Any  # gives each token its segment's row of `time`
    neighbours: Tensor | None  # as from `Packing.neighbours`


class Modulation(Linear):
    """adaLN-zero: the time gives a shift and a scale for a norm's output, and if `gated` a gate for the branch."""

    def __init__(self, architecture: Architecture, gated: bool) -> None:
        super().__init__(architecture.time_width, (3 if gated else 2) * architecture.width, ZERO_MATRIX)


def modulate(x: Tensor, modulation: Tensor, segments: Any) -> tuple[Tensor, list[Tensor]]:
    """Shifts and scales `x` by a `Modulation`'s output. Also returns each token's gate, if there is one."""
    # Repeated in float32, so that the backward pass does not add up a thousand tokens in bf16.
    shift, scale, *gate = modulation.float().split(x.shape[1], -1)  # each [segments, width]
    shift, scale, *gate = (segments.repeat(part) for part in (shift, 1 + scale, *gate))  # each [tokens, width]
    return torch.addcmul(shift, x, scale).to(x.dtype), gate


class ShortConv(Component):
    """Adds a depthwise convolution over each token's two neighbours, which attention would have to learn to find."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, width))
        self.parameter_roles = {"weight": ParameterRole(decays=True, has_partial_gradient=True)}

    def forward(self, x: Tensor, context: Context) -> Tensor:
        assert context.neighbours is not None
        left = torch.where(context.neighbours[:, :1], x.roll(1, 0), 0)
        right = torch.where(context.neighbours[:, 1:], x.roll(-1, 0), 0)
        return x.addcmul(left, self.weight[0]).addcmul(right, self.weight[1])


class Attention(Component):
    """Grouped-query self-attention."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.head_size = architecture.head_size
        self.group_size = architecture.heads // architecture.query_groups
        self.conv = ShortConv(architecture.width) if architecture.short_conv else None
        # The rows go group by group, so that any run of whole groups is a tensor-parallel shard.
        group_rows = (self.group_size * self.head_size, self.head_size, self.head_size)
        bias = architecture.attention_bias
        self.qkv = _into_branch(architecture, architecture.qkv_width, bias != "none", group_rows)
        self.out = _out_of_branch(architecture, architecture.attention_width, bias == "all")
        self.query_norm = HeadNorm(architecture) if architecture.qk_norm else nn.Identity()
        self.key_norm = HeadNorm(architecture) if architecture.qk_norm else nn.Identity()

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x if self.conv is None else self.conv(x, context=context)
        groups = self.qkv(x).unflatten(-1, (-1, self.group_size + 2, self.head_size))
        query, key, value = (part.flatten(1, 2) for part in groups.split([self.group_size, 1, 1], -2))
        query = self.query_norm(query)  # [tokens, heads, head size]
        key = self.key_norm(key)  # [tokens, groups, head size]
        if context.rope:
            query = self.kernels.rotate(query, *context.rope)
            key = self.kernels.rotate(key, *context.rope)
            if torch.is_grad_enabled() and not torch.compiler.is_compiling():
                value = value.clone()  # or the backward pass would keep all of `groups` for it
        return self.out(context.attend(query, key, value).flatten(1))


class Mlp(Component):
    """A GELU MLP with biases in the GPT style. SwiGLU in the Llama style."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        is_gpt = architecture.style == "gpt"
        self.conv = ShortConv(architecture.width) if architecture.short_conv else None
        self.gate = None if is_gpt else _into_branch(architecture, architecture.inner_width, bias=False)
        self.up = _into_branch(architecture, architecture.inner_width, bias=is_gpt)
        self.out = _out_of_branch(architecture, architecture.inner_width, bias=is_gpt)
        self.gelu = nn.GELU("tanh" if architecture.tanh_gelu else "none")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = x if self.conv is None else self.conv(x, context=context)
        return self.out(self.gelu(self.up(x)) if self.gate is None else F.silu(self.gate(x)) * self.up(x))


class Residual(Component):
    """`x + branch(norm(x))`, or with a time input `x + gate * branch(shift + scale * norm(x))`."""

    def __init__(self, branch: nn.Module, architecture: Architecture) -> None:
        super().__init__()
        self.norm = Norm(architecture)
        self.modulation = Modulation(architecture, gated=True) if architecture.spec.time_input else None
        self.branch = branch
        self.dropout = Dropout(architecture.dropout)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if self.modulation is None:
            return x + self.dropout(self.branch(self.norm(x), context))
        modulated, (gate,) = modulate(self.norm(x), self.modulation(context.time), context.segments)
        return torch.addcmul(x, gate, self.dropout(self.branch(modulated, context))).to(x.dtype)


class TransformerBlock(Component):
    """Attention and then an MLP, on hidden states [tokens, width]. It is the unit that is compiled and recomputed."""

    def __init__(self, architecture: Architecture, activation_checkpointing: bool) -> None:
        super().__init__()
        self.attention = Residual(Attention(architecture), architecture)
        self.mlp = Residual(Mlp(architecture), architecture)
        self.activation_checkpointing = activation_checkpointing

    def forward(self, x: Tensor, context: Context, is_compilable: bool = True) -> Tensor:
        run = self.kernels.compiled(run_block, self.training) if is_compilable else run_block
        if self.activation_checkpointing and torch.is_grad_enabled():
            return checkpoint(run, self, x, context, use_reentrant=False)
        return run(self, x, context)


def run_block(block: TransformerBlock, x: Tensor, context: Context) -> Tensor:
    return block.mlp(block.attention(x, context), context)


class FinalNorm(Norm):
    """The norm after the last block. It is compiled together with its modulation."""

    def forward(self, x: Tensor, modulation: Tensor | None = None, segments: Any = None) -> Tensor:
        return self.kernels.compiled(_run_final_norm, self.training)(self, x, modulation, segments)


def _run_final_norm(norm: Norm, x: Tensor, modulation: Tensor | None, segments: Any) -> Tensor:
    normed = Norm.forward(norm, x)
    return normed if modulation is None else modulate(normed, modulation, segments)[0]
