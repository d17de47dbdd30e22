"""The network: a pack of noisy sequences in, a rate and a token distribution for every gap out."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from did_megatron.model.architecture import TIME_FEATURES, Architecture
from did_megatron.model.layer import Context, Layer, Modulation, Norm
from did_megatron.model.roles import CLOSED, FREE
from did_megatron.ops.attention import packed_attention
from did_megatron.ops.head import SparseTargets, Vocabulary, sparse_cross_entropy
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.packing import Packing
from did_megatron.ops.segments import Segments
from did_megatron.parallel import layers, megatron
from did_megatron.parallel.pieces import Piece, Place
from did_megatron.seeds import derive_seed

MIN_SURVIVAL = 0.001


class Outputs(NamedTuple):
    """Row i speaks for the gap after token i, or in a masked model for its place."""

    hidden: Tensor  # for the token head, which is applied only to the rows that need it
    logits: Tensor  # [tokens, the architecture's `gap_logits`]

    @property
    def rate_logit(self) -> Tensor:
        return self.logits[:, 0]

    @property
    def stop_logit(self) -> Tensor:
        return self.logits[:, 1]


def _angles(positions: Tensor, count: int) -> Tensor:
    frequencies = 10_000 ** (-torch.arange(count, device=positions.device) / count)
    return positions[:, None] * frequencies


class TimeEmbedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(TIME_FEATURES, width), nn.Linear(width, width)

    def forward(self, deleted: Tensor) -> Tensor:
        angles = _angles(-torch.log1p(-deleted.clamp(max=1 - MIN_SURVIVAL)), TIME_FEATURES // 2)
        features = torch.cat([angles.cos(), angles.sin()], -1).to(self.first.weight.dtype)
        return F.silu(self.second(F.silu(self.first(features))))


class PinEmbedding(nn.Linear):
    """Says which tokens are pinned, and which gaps closed. It stays zero in a run that pins nothing but BOS."""

    def __init__(self, width: int) -> None:
        super().__init__(2, width, bias=False)

    def embed(self, roles: Tensor, position: Tensor) -> Tensor:
        return self(torch.stack([(roles != FREE) & (position > 0), roles == CLOSED], -1).to(self.weight.dtype))


class RateHead(nn.Linear):
    def forward(self, hidden: Tensor) -> Tensor:
        # The logit is exponentiated, so bf16 would be too coarse.
        bias = None if self.bias is None else self.bias.float()
        return F.linear(hidden.float(), self.weight.float(), bias)


class TokenHead(layers.ColumnLinear):
    def __init__(self, network: "Network") -> None:
        tp, self.vocabulary, self.kernels = network.part.tp, network.vocabulary, network.kernels
        super().__init__(network.config, tp, network.config.hidden_size, self.vocabulary.rows * tp.size, bias=False)

    def forward(self, hidden: Tensor, targets: SparseTargets, mass: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return sparse_cross_entropy(hidden, self.weight, self.vocabulary, targets, mass, self.kernels.compile)


class Network(megatron.MegatronModule):
    """The model, or a rank's part of it. Its weights are zero until `initialize` or a checkpoint sets them."""

    model_type = megatron.ModelType.encoder_or_decoder

    def __init__(
        self, architecture: Architecture, kernels: Kernels, recompute: bool = False, part: layers.Part = layers.WHOLE
    ) -> None:
        settings, timed, tp = architecture.settings, architecture.sees_time, part.tp
        config = layers.transformer_config(settings.layers, settings.width, settings.heads, part)
        super().__init__(config)
        self.architecture, self.kernels, self.part = architecture, kernels, part
        self.vp_stage = part.chunk if part.chunks > 1 else None  # Megatron's schedule reads it
        rows = architecture.padded_vocab_size(tp.size) // tp.size
        self.vocabulary = Vocabulary(architecture.vocab_size, tp.rank * rows, rows, tp.group)
        with torch.random.fork_rng(devices=[]):  # nn.Linear draws from the caller's generator
            if part.is_first:
                self.embedding = layers.Embedding(config, tp, rows * tp.size, settings.width)
                self.pins = PinEmbedding(settings.width)
                self.time = TimeEmbedding(settings.time_width) if timed else None
            self.block = layers.transformer_block(
                config, part, Layer, architecture=architecture, kernels=kernels, tp=tp, recompute=recompute
            )
            if part.is_last:
                self.norm = Norm(architecture, kernels)
                self.modulation = Modulation(architecture, gated=False) if timed else None
                # A softmax over the gaps, as at fixed length, cannot see a bias.
                logits = architecture.gap_logits
                self.rate_head = RateHead(settings.width, logits, bias=timed) if logits else None
                self.token_head = TokenHead(self)
        self.places = [(parameter, self._place(name, parameter)) for name, parameter in self.named_parameters()]
        for parameter in self.parameters():
            parameter.detach().zero_()
            if tp.size > 1 and not _is_split(parameter):
                parameter.register_hook(tp.agree_on_gradient)
        self._received: Tensor | None = None

    def forward(self, tokens: Tensor, roles: Tensor, packing: Packing, deleted: Tensor) -> Outputs | Tensor:
        """`deleted` is the noise level of each sequence: the chance that a token has been deleted.

        A part that does not end the model returns its message for the next one.
        """
        tp = self.part.tp
        if self.part.is_first:
            hidden = self.embedding(tokens) + self.pins.embed(tp.own_tokens(roles), tp.own_tokens(packing.position))
            time = None if self.time is None else self.time(deleted)
        else:
            hidden, time = self._open_message(packing)
        angles = _angles(packing.position, self.architecture.settings.head_size // 2)[:, None]
        first = tp.rank * len(hidden) if tp.splits_tokens else 0
        context = Context(
            attend=packed_attention(self.kernels.attention, packing, max(self.architecture.seq_len, 2 * tp.size)),
            cos=angles.cos(),
            sin=angles.sin(),
            time=None if time is None else F.pad(time, (0, 0, 0, 1)),  # for the empty last segment
            segments=None if time is None else Segments.of(packing, first, len(hidden)),
        )
        hidden = self.block(hidden_states=hidden, attention_mask=None, context=context)
        if not self.part.is_last:
            return hidden if time is None else torch.cat([hidden, _as_rows(time, hidden.shape[1])])
        hidden = self.norm(hidden)
        if self.modulation is not None:
            hidden, _ = self.modulation.modulate(hidden, context)
        if self.rate_head is None:
            return Outputs(tp.all_tokens(hidden), hidden.new_empty(len(tokens), 0))
        return Outputs(tp.all_tokens(hidden), tp.all_tokens(self.rate_head(hidden)))

    @contextlib.contextmanager
    def using(self, kernels: Kernels) -> Iterator[None]:
        """The same weights on other kernels, for a while."""
        own, users = self.kernels, [module for module in self.modules() if hasattr(module, "kernels")]
        for module in users:
            module.kernels = kernels
        try:
            yield
        finally:
            for module in users:
                module.kernels = own

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        """Megatron's schedule hands over the previous part's message here."""
        self._received = received[0]

    def message_rows(self, packing: Packing) -> int:
        """A message between parts is the hidden states, and then the time embeddings folded into further rows."""
        return self._token_rows(packing) + math.ceil(self._time_size(packing) / self.architecture.settings.width)

    def _token_rows(self, packing: Packing) -> int:
        return len(packing.sequence) // (self.part.tp.size if self.part.tp.splits_tokens else 1)

    def _time_size(self, packing: Packing) -> int:
        return len(packing.lengths) * self.architecture.settings.time_width * self.architecture.sees_time

    def _open_message(self, packing: Packing) -> tuple[Tensor, Tensor | None]:
        assert self._received is not None
        message, tokens, size = self._received.squeeze(1), self._token_rows(packing), self._time_size(packing)
        self._received = None
        hidden, rest = message.split([tokens, len(message) - tokens])
        return hidden, rest.flatten()[:size].view(len(packing.lengths), -1).clone() if size else None

    def _place(self, name: str, parameter: Tensor) -> Place:
        tp, shape, corner = self.part.tp, list(parameter.shape), [0, 0]
        if _is_split(parameter):
            dim = parameter.partition_dim  # type: ignore[attr-defined]
            corner[dim], shape[dim] = tp.rank * shape[dim], tp.size * shape[dim]
        real_rows = {"embedding.weight": self.architecture.input_ids, "token_head.weight": self.architecture.vocab_size}
        shape[0] = real_rows.get(name, shape[0])  # the other rows are padding, which stays zero
        if name.startswith("block.layers."):
            index, rest = name.split(".", 3)[2:]
            name = f"block.layers.{self.part.run * len(self.block.layers) + int(index)}.{rest}"
        is_copy = tp.rank > 0 and not _is_split(parameter)
        return Place(name, tuple(shape), corner[0], corner[1], parameter[0].numel(), is_copy)

    def pieces(self) -> Iterator[Piece]:
        """Views of the weights."""
        for parameter, place in self.places:
            yield from place.pieces(parameter.detach().view(-1))

    def initialize(self, seed: int) -> None:
        """Each tensor is drawn whole, so its values do not depend on the layout."""
        for parameter, place in self.places:
            if place.name.endswith("norm.weight"):
                parameter.detach().fill_(1)
            # adaLN-zero: each layer starts as the identity.
            elif place.name.endswith("weight") and "modulation" not in place.name and place.name != "pins.weight":
                generator = torch.Generator().manual_seed(derive_seed(seed, "weights", place.name))
                whole = torch.randn(place.shape, generator=generator) * self._initial_std(place)
                for piece in place.pieces(parameter.detach().view(-1)):
                    piece.take_overlap(Piece(place.name, 0, 0, whole))

    def _initial_std(self, place: Place) -> float:
        std = math.sqrt(0.4 / place.shape[1])  # near GPT-2's 0.02 at its width
        # Without adaLN's gates, the residual stream would grow with depth from the start.
        if place.name.endswith("out.weight") and not self.architecture.sees_time:
            return std / math.sqrt(self.architecture.settings.layers)
        return std


def _is_split(parameter: Tensor) -> bool:
    return getattr(parameter, "tensor_model_parallel", False)


def _as_rows(values: Tensor, width: int) -> Tensor:
    return F.pad(values.flatten(), (0, -values.numel() % width)).view(-1, width)
