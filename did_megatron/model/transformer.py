"""The network: a pack of noisy sequences in, a hidden state and some extra logits for every token out."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from did_megatron.model.architecture import Architecture
from did_megatron.model.block import Context, FinalNorm, Modulation, TransformerBlock
from did_megatron.model.embeddings import PinEmbedding, TimeEmbedding, rope_angles
from did_megatron.model.heads import ExtraHead, TokenHead
from did_megatron.model.modules import Embedding, Linear
from did_megatron.model.shards import Placement, TensorShard
from did_megatron.ops.attention import packed_attention
from did_megatron.ops.head import SparseTargets, Vocabulary, sparse_cross_entropy, token_rows
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.packing import Packing
from did_megatron.ops.segments import Segments


class Outputs(NamedTuple):
    """What the network gives for each token. An objective decides whether a row speaks for a token or for a gap."""

    hidden: Tensor  # [tokens, width]; the token head is applied only to the rows that need it
    logits: Tensor  # [tokens, extra logits]


class Transformer(nn.Module):
    """The whole model on one device. Its weights are zero until they are initialised or loaded."""

    def __init__(self, architecture: Architecture, kernels: Kernels, activation_checkpointing: bool = False) -> None:
        super().__init__()
        settings, spec, rows = architecture.settings, architecture.spec, architecture.padded_vocab_size(1)
        self.architecture, self.kernels, self.max_seqlen = architecture, kernels, architecture.seq_len
        self.vocabulary = Vocabulary(architecture.vocab_size, 0, rows)
        blocks = (TransformerBlock(architecture, kernels, activation_checkpointing) for _ in range(settings.layers))

        # These attributes' names are those of the tensors in every checkpoint.
        self.embedding: Any = Embedding(rows, settings.width)
        self.positions = Embedding(settings.learned_positions, settings.width) if settings.learned_positions else None
        self.pins = PinEmbedding(settings.width)
        self.time = TimeEmbedding(settings.time_width) if spec.time_input else None
        self.block = nn.ModuleDict({"layers": nn.ModuleDict({str(index): one for index, one in enumerate(blocks)})})
        self.norm = FinalNorm(architecture, kernels)
        self.modulation = Modulation(architecture, gated=False) if spec.time_input else None
        self.rate_head = ExtraHead(settings.width, spec.extra_logits, spec.time_input) if spec.extra_logits else None
        self.right_token = Linear(settings.width, settings.width, bias=False) if spec.right_token else None
        self.token_head = TokenHead(settings.width, rows, bias=False)
        if settings.tied_embeddings:
            self.token_head.weight = self.embedding.weight
        self.placements = [(weight, self.placement_of(name, weight)) for name, weight in self.named_parameters()]
        self.use(kernels)

    def forward(self, tokens: Tensor, roles: Tensor, packing: Packing, noise: Tensor) -> Outputs:
        """Runs a pack: `tokens` and `roles` are [tokens], and `noise`, from 0 to 1, is [sequences]."""
        x = self.embedding(tokens) + self.embed_places(roles, packing.position)  # [tokens, width]
        time = None if self.time is None else self.time(noise)  # [sequences, time width]
        context = self.context_for(packing, time, 0, len(x))
        return self.run_heads(self.run_blocks(x, context), context, self.right_tokens(tokens, packing))

    def embed_places(self, roles: Tensor, position: Tensor) -> Tensor:
        """What is added to each token's embedding for its role and, without RoPE, its position: [tokens, width]."""
        x = self.pins.embed(roles, position)
        if self.positions is None:
            return x
        return x + self.positions(position.clamp(max=self.positions.num_embeddings - 1))  # only a filler is longer

    def rope_for(self, position: Tensor) -> tuple[Tensor, Tensor] | None:
        if self.architecture.settings.learned_positions:
            return None
        angles = rope_angles(position, self.architecture.settings)
        return angles.cos(), angles.sin()

    def context_for(self, packing: Packing, time: Tensor | None, first: int, count: int) -> Context:
        """The blocks' shared inputs, where the residual stream holds `count` of the pack's tokens from `first` on."""
        return Context(
            attend=packed_attention(self.kernels.attention, packing, self.max_seqlen, self.architecture.spec.causal),
            rope=self.rope_for(packing.position),
            time=None if time is None else F.pad(time, (0, 0, 0, 1)),  # for the empty last segment
            segments=None if time is None else Segments.of(packing, first, count),
            neighbours=packing.neighbours() if self.architecture.settings.short_conv else None,
        )

    @property
    def blocks(self) -> list[Any]:
        return list(self.block["layers"].children())

    def run_blocks(self, x: Tensor, context: Context) -> Tensor:
        for block in self.blocks:
            x = block(x, context=context)  # by keyword: ZeRO-3 hooks a module's positional inputs
        return x

    def right_tokens(self, tokens: Tensor, packing: Packing) -> Tensor | None:
        """The token after each, or zeros at a sequence's end, for a network that is shown it: [tokens, width]."""
        if self.right_token is None:
            return None
        # From the head's matrix, since a pipeline's last stage has no other.
        rows = self.token_head(tokens.roll(-1), partial(token_rows, vocabulary=self.vocabulary))
        return F.rms_norm(rows, rows.shape[1:], eps=1e-7) * (packing.position.roll(-1) > 0)[:, None]

    def run_heads(self, x: Tensor, context: Context, right: Tensor | None = None) -> Outputs:
        modulation = None if self.modulation is None else self.modulation(context.time)
        hidden = self.norm(x, modulation=modulation, segments=context.segments)
        logits = hidden.new_empty(len(hidden), 0) if self.rate_head is None else self.rate_head(hidden)
        return Outputs(hidden if self.right_token is None else hidden + self.right_token(right), logits)

    def cross_entropy(self, hidden: Tensor, targets: SparseTargets, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `-sum(weights * log p)` over the targets, and each one's `log p` [targets] with no gradient."""
        options = {"vocabulary": self.vocabulary, "targets": targets, "mass": weights, "kernels": self.kernels}
        return self.token_head(hidden, partial(sparse_cross_entropy, **options))  # type: ignore[arg-type]

    def token_logits(self, hidden: Tensor) -> Tensor:
        """All the logits of these rows, for a loss that needs them: [rows, width] to [rows, vocabulary]."""
        return self.token_head(hidden)[:, : self.vocabulary.size]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def use(self, kernels: Kernels) -> None:
        for module in self.modules():
            if hasattr(module, "kernels"):
                module.kernels = kernels  # type: ignore[assignment]

    @contextlib.contextmanager
    def using(self, kernels: Kernels) -> Iterator[None]:
        """Runs the same weights on other kernels, for a while."""
        own = self.kernels
        self.use(kernels)
        try:
            yield
        finally:
            self.use(own)

    def placement_of(self, name: str, parameter: Tensor) -> Placement:
        """A whole parameter's placement, which leaves out the rows that pad the vocabulary and stay zero."""
        rows = {"embedding.weight": self.architecture.input_vocab_size, "token_head.weight": self.vocabulary.size}
        return Placement(name, (rows.get(name, len(parameter)), *parameter.shape[1:]), parameter[0].numel())

    def shards(self) -> Iterator[TensorShard]:
        """Views of the weights, through which they can be read or set."""
        for parameter, placement in self.placements:
            yield from placement.shards(parameter.detach().view(-1))
