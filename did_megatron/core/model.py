"""The transformer, from its layers to its heads. Each part declares the roles of its parameters, which start at zero.

One forward pass serves training, a pipeline's stages, sampling and cached decoding.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .batch import CLOSED, FREE, UNTOLD, Attend, ModelInput
from .config import LENGTH_BUCKETS, LENGTH_FEATURES, TIME_FEATURES, Architecture
from .plain_kernels import PlainKernels, Shifts, Vocabulary

MAX_NOISE = 1 - 0.001
# How many logits exist at once. A CPU wants them near its cache, and a GPU wants products large enough to fill it.
CHUNK_LOGITS = {"cpu": 2**22 + 2**21, "cuda": 2**27}
_AVERAGED = 256  # ids, evenly spaced, whose mean output vector stands for the whole vocabulary's
_TILE = 64  # rows. Whole tiles suit a GPU's products, and keep each chunk's slices aligned.


@dataclass(frozen=True)
class ParameterRole:
    """How training treats a parameter. Nothing is inferred from a parameter's name."""

    # Initialisation: a normal distribution.
    mean: float = 0.0
    std: float = 0.0
    # The optimizer. Muon takes the parameters that have `matrix_rows`: the heights of the matrices whose rows
    # alternate in the parameter. It orthogonalises each of those by itself.
    decays: bool = False
    lr_scale: float = 1.0  # muP's factor on the learning rate, for an optimizer whose steps are sized as Adam's are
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


class Featured(Component):
    """A matrix on features that its module makes. It is no `nn.Linear`, whose input an adapter such as LoRA reads."""

    def __init__(self, inputs: int, outputs: int, role: ParameterRole, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.parameter_roles = {"weight": role, "bias": ParameterRole()}

    def linear(self, x: Tensor) -> Tensor:
        return self.kernels.linear(x, self.weight, self.bias)


class LayerLinear(Linear):
    """A matrix of a layer's attention or MLP."""

    def forward(self, x: Tensor) -> Tensor:
        return self.kernels.layer_linear(x, self.weight, self.bias)


def _into_branch(architecture: Architecture, outputs: int, bias: bool, parts: tuple[int, ...] = ()) -> LayerLinear:
    role = random_matrix(architecture.width, lr_scale=architecture.mup_scale, matrix_rows=parts or (outputs,), split=0)
    return LayerLinear(architecture.width, outputs, role, bias)


def _out_of_branch(architecture: Architecture, inputs: int, bias: bool) -> LayerLinear:
    # Without adaLN's gates, the residual stream would grow with depth from the start.
    divisor = 1.0 if architecture.spec.time_input else math.sqrt(architecture.layers)
    role = random_matrix(inputs, divisor, lr_scale=architecture.mup_scale, matrix_rows=(architecture.width,), split=1)
    return LayerLinear(inputs, architecture.width, role, bias)


class Embedding(Component, nn.Embedding):
    def __init__(self, rows: int, width: int, role: ParameterRole) -> None:
        super().__init__(rows, width)
        self.parameter_roles = {"weight": role}


class Norm(Component):
    """LayerNorm in the GPT style. RMSNorm in the Llama style, where a bias is optional."""

    def __init__(self, architecture: Architecture, size: float = 1.0) -> None:
        """The output starts at `size`, and its parameters learn in proportion."""
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(architecture.width))
        self.bias = nn.Parameter(torch.zeros(architecture.width)) if architecture.has_norm_bias else None
        self.parameter_roles = {"weight": ParameterRole(mean=size, lr_scale=size), "bias": ParameterRole(lr_scale=size)}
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

    def __init__(self, architecture: Architecture, gated: bool, lr_scale: float = 1.0) -> None:
        super().__init__(architecture.time_width, (3 if gated else 2) * architecture.width, ZERO_MATRIX)
        self.parameter_roles = {name: replace(role, lr_scale=lr_scale) for name, role in self.parameter_roles.items()}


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


class Outputs(NamedTuple):
    """The network's outputs for each token. An objective decides whether a row describes a token or a gap."""

    hidden: Tensor  # [tokens, width + gate columns]; the token head is applied only to the rows that need it
    logits: Tensor  # [tokens, extra logits]. With `told_lengths`, a logit for each bucket of lengths follows those


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """A rank's share of a model's matrices and of a pack's tokens. Here it is everything."""

    rank: int = 0
    size: int = 1

    def own_tokens(self, x: Tensor) -> Tensor:
        """This rank's rows of `x`."""
        return x

    def all_tokens(self, x: Tensor) -> Tensor:
        """The inverse of `own_tokens`."""
        return x

    def first_token(self, count: int) -> int:
        """Where this rank's `count` tokens start in the pack."""
        return 0


def chunk_rows(weight: Tensor) -> int:
    """How many rows to project onto this output matrix at once."""
    rows = max(1, CHUNK_LOGITS[weight.device.type] // len(weight))
    return rows // _TILE * _TILE or rows


def _frequencies(count: int, base: float, device: torch.device) -> Tensor:
    """Geometrically spaced, from 1 down towards 1 / base: [count]."""
    return base ** (-torch.arange(count, device=device) / count)


def _rope(positions: Tensor, architecture: Architecture) -> tuple[Tensor, Tensor]:
    """The cosines and sines of RoPE's angles: each [tokens, 1, head size / 2]."""
    speeds = _frequencies(architecture.head_size // 2, architecture.rope_base, positions.device)
    if architecture.rope_scaling:
        # Llama 3 slows the frequencies that turn under `low` times in its original length, and keeps those over `high`.
        factor, low, high, length = architecture.rope_scaling
        kept = ((speeds * length / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        speeds = speeds * (kept + (1 - kept) / factor)
    angles = positions[:, None, None] * speeds
    return angles.cos(), angles.sin()


class TimeEmbedding(Component):
    """Sinusoidal features of -log(1 - noise) through an MLP: [segments] to [segments, time width]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = Linear(TIME_FEATURES, width, random_matrix(TIME_FEATURES))
        self.second = Linear(width, width, random_matrix(width))

    def forward(self, noise: Tensor) -> Tensor:
        sigma = -torch.log1p(-noise.clamp(max=MAX_NOISE))
        angles = sigma[:, None] * _frequencies(TIME_FEATURES // 2, 10_000, noise.device)
        features = torch.cat([angles.cos(), angles.sin()], -1).to(self.first.weight.dtype)
        return F.silu(self.second(F.silu(self.first(features))))


class LengthEmbedding(Featured):
    """Sinusoidal features of the log of what each token's blank lacks: [tokens] to [tokens, width]. Zero if untold."""

    def __init__(self, width: int) -> None:
        super().__init__(LENGTH_FEATURES, width, ZERO_MATRIX, bias=False)

    def forward(self, lacking: Tensor) -> Tensor:
        # The fastest wave tells 9 from 10, and the slowest turns less than halfway over all lengths.
        speeds = 16 * _frequencies(LENGTH_FEATURES // 2, 128, lacking.device)
        angles = lacking.clamp(min=0).log1p()[:, None] * speeds
        features = torch.cat([angles.cos(), angles.sin()], -1) * (lacking != UNTOLD)[:, None] / len(speeds) ** 0.5
        return self.linear(features.to(self.weight.dtype))


class ExtraHead(Linear):
    """[tokens, width] to [tokens, extra logits]. It computes in float32, since a rate's logit is exponentiated."""

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return F.linear(hidden.float(), self.weight.float(), bias)


class NeighbourGates(Featured):
    """Shifts the logits of the two tokens that are already beside a gap, and the gap's rate.

    The token head learns only in gaps that lack a token. In a whole one it names a neighbour, which would be doubled.
    """

    def __init__(self, width: int, vocab_size: int, role: ParameterRole) -> None:
        super().__init__(width, 7, role, bias=True)
        self.log_size = math.log(vocab_size)

    def forward(self, hidden: Tensor, sides: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the shifts of the neighbours' logits [tokens, 2], and that of the rate's logit [tokens, 1].

        `sides` [tokens, 2, width] has the neighbours' output vectors less an average one, or zeros for no neighbour.
        """
        exists = sides.any(-1)
        expected = ((hidden[:, None] * sides).sum(-1) - self.log_size) / 4 * exists  # it grows with their log p
        is_doubled = (tokens[:, :1] == tokens[:, 1:]) & exists[:, 1:]  # such a gap usually lacks something
        shift, slope, rate_slope, if_doubled = self.linear(hidden).split(2, -1)
        rate_shift = (rate_slope * expected).sum(1, keepdim=True) + if_doubled * is_doubled
        return (shift + slope * expected) * exists, rate_shift


def _with_shifts(hidden: Tensor, shifts: Shifts) -> Tensor:
    """Appends the shifts, so that a row of `hidden` stays all that the token head needs. bf16 holds a byte exactly."""
    digits = shifts.tokens[..., None] >> torch.arange(0, 24, 8, device=hidden.device) & 255
    return torch.cat([hidden, shifts.values.to(hidden.dtype), digits.flatten(1).to(hidden.dtype)], 1)


def _without_shifts(hidden: Tensor, width: int) -> tuple[Tensor, Shifts | None]:
    if hidden.shape[1] == width:
        return hidden, None
    own, values, digits = hidden.split([width, 2, 6], 1)
    tokens = (digits.long().unflatten(1, (2, 3)) << torch.arange(0, 24, 8, device=hidden.device)).sum(-1)
    return own, Shifts(tokens, values)


class TokenHead(Linear):
    """The output matrix [padded vocabulary, width]. `project` gets the parameters, to fuse a loss with the product."""

    def __init__(self, width: int, rows: int, role: ParameterRole, bias: bool, vocab_size: int) -> None:
        super().__init__(width, rows, role, bias)
        self.parameter_roles = {"weight": role, "bias": ParameterRole(split=0, real_rows=vocab_size)}

    def forward(self, hidden: Tensor, project: Callable[..., Any] | None = None) -> Any:
        return project(hidden, self.weight, bias=self.bias) if project else super().forward(hidden)


class Transformer(Component):
    """The whole model on one device. Its weights are zero until they are initialised or loaded."""

    def __init__(
        self,
        architecture: Architecture,
        kernels: PlainKernels = Component.kernels,
        activation_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        spec = architecture.spec
        width = architecture.width
        rows = architecture.padded_vocab_size(1)
        self.architecture = architecture
        self.max_seqlen = architecture.seq_len
        self.vocabulary = Vocabulary(architecture.vocab_size, 0, rows)
        self.sharding = Sharding()

        # These attributes' names are the names of the tensors in every checkpoint.
        base_width = architecture.base_width or width
        embedding_role = random_matrix(base_width, split=0, real_rows=architecture.input_vocab_size)
        self.embedding: Any = Embedding(rows, width, embedding_role)
        table_rows = architecture.learned_positions
        self.positions = Embedding(table_rows, width, random_matrix(base_width)) if table_rows else None
        self.pins = Linear(2, width, ZERO_MATRIX, bias=False)  # stays zero in a run that pins nothing but BOS
        self.length_embedding = LengthEmbedding(width) if architecture.has_length_input else None
        self.time = TimeEmbedding(architecture.time_width) if spec.time_input else None
        layers = {
            str(index): TransformerBlock(architecture, activation_checkpointing) for index in range(architecture.layers)
        }
        self.block = nn.ModuleDict({"layers": nn.ModuleDict(layers)})
        # muP's multiplier on the logits lives in the weights, so no forward pass needs it. The heads' matrices hold
        # it, unless the token head is the embedding. Then the final norm does.
        norm_scale = architecture.mup_scale if architecture.tied_embeddings else 1.0
        head_scale = architecture.mup_scale / norm_scale
        random_head = random_matrix(base_width, 1 / head_scale, lr_scale=head_scale)
        zero_head = replace(ZERO_MATRIX, lr_scale=head_scale)
        right_role = replace(ZERO_MATRIX, lr_scale=architecture.mup_scale * norm_scale)
        self.norm = FinalNorm(architecture, norm_scale)
        self.modulation = Modulation(architecture, gated=False, lr_scale=norm_scale) if spec.time_input else None
        extras = spec.extra_logits
        self.rate_head = ExtraHead(width, extras, random_head, bias=spec.time_input) if extras else None
        self.length_head = Linear(width, LENGTH_BUCKETS, zero_head) if spec.told_lengths else None
        self.right_token = Linear(width, width, right_role, bias=False) if spec.right_token else None
        vocab_size = architecture.vocab_size
        self.neighbour_gates = NeighbourGates(width, vocab_size, zero_head) if spec.neighbour_gates else None
        head_role = replace(random_head, split=0, real_rows=vocab_size)
        if architecture.tied_embeddings:
            head_role = replace(embedding_role, tied_to="embedding.weight")
        self.token_head: Any = TokenHead(width, rows, head_role, architecture.head_bias, vocab_size)
        if architecture.tied_embeddings:
            self.token_head.weight = self.embedding.weight
        self.use(kernels)

    def forward(self, inputs: ModelInput) -> Any:
        """Returns the `Outputs` of a pack."""
        packing = inputs.packing
        positions = packing.position if inputs.positions is None else inputs.positions
        x, time = self.embed(inputs, positions)  # [tokens, width], [segments, time width]
        rope = None if self.architecture.learned_positions else _rope(positions, self.architecture)
        neighbours = self._neighbours(inputs) if self.architecture.short_conv else None
        segments = None
        if time is not None:
            segments = self.kernels.segments(inputs.segments or packing, self.sharding.first_token(len(x)), len(x))
            time = F.pad(time, (0, 0, 0, 1))  # or a pack of a single segment would be compiled again
        for block, attend in zip(self.blocks, inputs.attention.for_layers(self, packing), strict=False):
            context = Context(attend, rope, time, segments, neighbours)
            # By keyword, since ZeRO-3 hooks a module's positional inputs.
            x = block(x, context=context, is_compilable=inputs.attention.is_compilable)
        return self.read_out(inputs, x, context)

    def embed(self, inputs: ModelInput, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        """The first block's hidden states, and the time embeddings if the model has a time input."""
        roles = self.sharding.own_tokens(inputs.roles)
        positions = self.sharding.own_tokens(positions)
        x = self.embedding(inputs.tokens)
        flags = torch.stack([(roles != FREE) & (positions > 0), roles == CLOSED], -1)  # [tokens, 2]
        places = self.pins(flags.to(x.dtype))
        if not self.architecture.spec.learns_pins:
            places = places.detach() + 0 * places  # the ranks wait for every parameter's gradient
        if self.positions is not None:
            last = self.positions.num_embeddings - 1  # only a filler sequence is longer than the table
            places = places + self.positions(positions.clamp(max=last))
        if self.length_embedding is not None:
            lacking = torch.full_like(inputs.tokens, UNTOLD) if inputs.lacking is None else inputs.lacking
            places = places + self.length_embedding(self.sharding.own_tokens(lacking))
        return x + places, None if self.time is None else self.time(inputs.noise)

    def read_out(self, inputs: ModelInput, x: Tensor, context: Context) -> Any:
        """Turns the last block's hidden states into `Outputs`."""
        sees_tokens = self.right_token is not None or self.neighbour_gates is not None
        own, right, mean = self._sides_of_gaps(inputs) if sees_tokens else [x] * 3
        modulation = None if self.modulation is None else self.modulation(context.time)
        hidden = self.norm(x, modulation=modulation, segments=context.segments)
        heads = [head(hidden) for head in (self.rate_head, self.length_head) if head is not None]
        if self.right_token is not None:
            hidden = hidden + self.right_token(F.rms_norm(right, right.shape[1:], eps=1e-7))
        if self.neighbour_gates is not None:
            sides = torch.stack([own - mean, (right - mean) * right.any(1, keepdim=True)], 1)
            tokens = self.sharding.own_tokens(torch.stack([inputs.tokens, inputs.tokens.roll(-1)], 1))
            values, rate_shift = self.neighbour_gates(hidden, sides=sides, tokens=tokens)
            hidden = _with_shifts(hidden, Shifts(tokens, values))
            heads[0] = heads[0] + rate_shift
        logits = torch.cat([*map(self.sharding.all_tokens, heads)], 1) if heads else x.new_empty(len(inputs.tokens), 0)
        return Outputs(self.sharding.all_tokens(hidden), logits)

    def _neighbours(self, inputs: ModelInput) -> Tensor:
        """Whether each row may see the one before it, and the one after it: [tokens, 2]."""
        neighbours = inputs.packing.neighbours()
        if not self.architecture.spec.in_blocks:
            return neighbours
        return neighbours & (torch.stack([inputs.roles, inputs.roles.roll(-1)], 1) == FREE)

    def _sides_of_gaps(self, inputs: ModelInput) -> list[Tensor]:
        """The output vectors of each row's token, of the next or zeros if that is unseen, and of an average token."""
        # They come from the head's matrix, since a pipeline's last stage has no other.
        spread = torch.arange(_AVERAGED, device=inputs.tokens.device) * self.vocabulary.size // _AVERAGED

        def look_up(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            return self.kernels.token_rows(tokens, weight, self.vocabulary)

        own, others = self.token_head(torch.cat([inputs.tokens, spread]), look_up).tensor_split([-_AVERAGED])
        right = own.roll(-1, 0) * self._neighbours(inputs)[:, 1:]
        return [self.sharding.own_tokens(own), self.sharding.own_tokens(right), others.mean(0)]

    def cross_entropy(self, hidden: Tensor, targets: Any, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `-sum(weights * log p)` over the targets, and each target's `log p` with no gradient."""
        hidden, shifts = _without_shifts(hidden, self.architecture.width)
        options = {"vocabulary": self.vocabulary, "targets": targets, "mass": weights, "shifts": shifts}
        return self.token_head(hidden, partial(self.kernels.cross_entropy, **options))

    def token_logits(self, hidden: Tensor) -> Tensor:
        """All logits of these rows: [rows, width] to [rows, vocabulary]."""
        hidden, shifts = _without_shifts(hidden, self.architecture.width)
        logits = self.token_head(hidden)[:, : self.vocabulary.size]
        return shifts.added_to(logits) if shifts else logits

    def token_log_probs(self, hidden: Tensor) -> Tensor:
        """For inference: [rows, width] to [rows, padded vocabulary]. Call it on `chunk_rows` rows at a time."""
        hidden, shifts = _without_shifts(hidden, self.architecture.width)
        log_probs = self.kernels.token_log_probs(hidden, self.token_head.weight, self.vocabulary, self.token_head.bias)
        return shifts.added_to(log_probs).log_softmax(-1) if shifts else log_probs

    @property
    def blocks(self) -> list[Any]:
        return list(self.block["layers"].children())

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def use(self, kernels: PlainKernels) -> None:
        """Runs the same weights on other kernels from now on."""
        for module in self.modules():
            if isinstance(module, Component):
                module.kernels = kernels

    def declared_parameters(self) -> Iterator[tuple[str, nn.Parameter, ParameterRole]]:
        """Each parameter once, with its name and its role."""
        for name, parameter in self.named_parameters():
            path, _, leaf = name.rpartition(".")
            owner: Any = self.get_submodule(path)
            yield name, parameter, owner.parameter_roles[leaf]
