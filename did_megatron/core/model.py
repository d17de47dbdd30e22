"""The transformer. One forward pass serves training, a pipeline's stages, sampling and cached decoding."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .batch import CLOSED, FREE, UNTOLD, ModelInput
from .config import LENGTH_BUCKETS, LENGTH_FEATURES, TIME_FEATURES, Architecture
from .layers import (
    ZERO_MATRIX,
    Component,
    Context,
    Embedding,
    FinalNorm,
    Linear,
    Modulation,
    ParameterRole,
    TransformerBlock,
    random_matrix,
)
from .plain_kernels import PlainKernels, Vocabulary

MAX_NOISE = 1 - 0.001
# How many logits exist at once. A CPU wants them near its cache, and a GPU wants products large enough to fill it.
CHUNK_LOGITS = {"cpu": 2**22 + 2**21, "cuda": 2**27}
_TILE = 64  # rows. Whole tiles suit a GPU's products, and keep each chunk's slices aligned.


class Outputs(NamedTuple):
    """The network's outputs for each token. An objective decides whether a row describes a token or a gap."""

    hidden: Tensor  # [tokens, width]; the token head is applied only to the rows that need it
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


class LengthEmbedding(Linear):
    """Sinusoidal features of the log of what each token's blank lacks: [tokens] to [tokens, width]. Zero if untold."""

    def __init__(self, width: int) -> None:
        super().__init__(LENGTH_FEATURES, width, ZERO_MATRIX, bias=False)

    def forward(self, lacking: Tensor) -> Tensor:
        # The fastest wave tells 9 from 10, and the slowest turns less than halfway over all lengths.
        speeds = 16 * _frequencies(LENGTH_FEATURES // 2, 128, lacking.device)
        angles = lacking.clamp(min=0).log1p()[:, None] * speeds
        features = torch.cat([angles.cos(), angles.sin()], -1) * (lacking != UNTOLD)[:, None] / len(speeds) ** 0.5
        return super().forward(features.to(self.weight.dtype))


class ExtraHead(Linear):
    """[tokens, width] to [tokens, extra logits]. It computes in float32, since a rate's logit is exponentiated."""

    def forward(self, hidden: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.float()
        return F.linear(hidden.float(), self.weight.float(), bias)


class TokenHead(Linear):
    """The output matrix [padded vocabulary, width]. `project` gets the weight, to fuse a loss with the product."""

    def forward(self, hidden: Tensor, project: Callable[[Tensor, Tensor], Any] | None = None) -> Any:
        return project(hidden, self.weight) if project else super().forward(hidden)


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
        embedding_role = random_matrix(width, split=0, real_rows=architecture.input_vocab_size)
        self.embedding: Any = Embedding(rows, width, embedding_role)
        table_rows = architecture.learned_positions
        self.positions = Embedding(table_rows, width, random_matrix(width)) if table_rows else None
        self.pins = Linear(2, width, ZERO_MATRIX, bias=False)  # stays zero in a run that pins nothing but BOS
        self.length_embedding = LengthEmbedding(width) if spec.told_lengths else None
        self.time = TimeEmbedding(architecture.time_width) if spec.time_input else None
        layers = {
            str(index): TransformerBlock(architecture, activation_checkpointing) for index in range(architecture.layers)
        }
        self.block = nn.ModuleDict({"layers": nn.ModuleDict(layers)})
        self.norm = FinalNorm(architecture)
        self.modulation = Modulation(architecture, gated=False) if spec.time_input else None
        extras = spec.extra_logits
        self.rate_head = ExtraHead(width, extras, random_matrix(width), bias=spec.time_input) if extras else None
        self.length_head = Linear(width, LENGTH_BUCKETS, ZERO_MATRIX) if spec.told_lengths else None
        self.right_token = Linear(width, width, ZERO_MATRIX, bias=False) if spec.right_token else None
        head_role = random_matrix(width, split=0, real_rows=architecture.vocab_size)
        if architecture.tied_embeddings:
            head_role = replace(embedding_role, tied_to="embedding.weight")
        self.token_head: Any = TokenHead(width, rows, head_role, bias=False)
        if architecture.tied_embeddings:
            self.token_head.weight = self.embedding.weight
        self.use(kernels)

    def forward(self, inputs: ModelInput) -> Any:
        """Returns the `Outputs` of a pack."""
        packing = inputs.packing
        positions = packing.position if inputs.positions is None else inputs.positions
        x, time = self.embed(inputs, positions)  # [tokens, width], [segments, time width]
        rope = None if self.architecture.learned_positions else _rope(positions, self.architecture)
        neighbours = packing.neighbours() if self.architecture.short_conv else None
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
        if self.positions is not None:
            last = self.positions.num_embeddings - 1  # only a filler sequence is longer than the table
            places = places + self.positions(positions.clamp(max=last))
        if self.length_embedding is not None:
            lacking = torch.full_like(inputs.tokens, UNTOLD) if inputs.lacking is None else inputs.lacking
            places = places + self.length_embedding(self.sharding.own_tokens(lacking))
        return x + places, None if self.time is None else self.time(inputs.noise)

    def read_out(self, inputs: ModelInput, x: Tensor, context: Context) -> Any:
        """Turns the last block's hidden states into `Outputs`."""
        right = None if self.right_token is None else self.sharding.own_tokens(self._right_tokens(inputs))
        modulation = None if self.modulation is None else self.modulation(context.time)
        hidden = self.norm(x, modulation=modulation, segments=context.segments)
        logits = x.new_empty(len(inputs.tokens), 0)
        if self.rate_head is not None:
            logits = self.sharding.all_tokens(self.rate_head(hidden))
        if self.length_head is not None:
            logits = torch.cat([logits, self.sharding.all_tokens(self.length_head(hidden))], 1)
        if self.right_token is not None:
            hidden = hidden + self.right_token(right)
        return Outputs(self.sharding.all_tokens(hidden), logits)

    def _right_tokens(self, inputs: ModelInput) -> Tensor:
        """An embedding of the token after each row, or zeros at a sequence's end: [tokens, width]."""
        # It comes from the head's matrix, since a pipeline's last stage has no other.
        rows = self.token_head(inputs.tokens.roll(-1), partial(self.kernels.token_rows, vocabulary=self.vocabulary))
        return F.rms_norm(rows, rows.shape[1:], eps=1e-7) * (inputs.packing.position.roll(-1) > 0)[:, None]

    def cross_entropy(self, hidden: Tensor, targets: Any, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `-sum(weights * log p)` over the targets, and each target's `log p` with no gradient."""
        project = partial(self.kernels.cross_entropy, vocabulary=self.vocabulary, targets=targets, mass=weights)
        return self.token_head(hidden, project)

    def token_logits(self, hidden: Tensor) -> Tensor:
        """All logits of these rows: [rows, width] to [rows, vocabulary]."""
        return self.token_head(hidden)[:, : self.vocabulary.size]

    def token_log_probs(self, hidden: Tensor) -> Tensor:
        """For inference: [rows, width] to [rows, padded vocabulary]. Call it on `chunk_rows` rows at a time."""
        return self.kernels.token_log_probs(hidden, self.token_head.weight, self.vocabulary)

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
