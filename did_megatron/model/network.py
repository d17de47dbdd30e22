"""The network: a pack of noisy sequences in, a rate and a token distribution for every gap out."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from did_megatron.model.architecture import Architecture
from did_megatron.model.layer import Context, Layer, Modulation, Norm
from did_megatron.ops.attention import packed_attention
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.packing import Packing
from did_megatron.parallel import megatron
from did_megatron.seeds import derive_seed

TIME_FEATURES = 256
MIN_SURVIVAL = 0.001


class Outputs(NamedTuple):
    """Row i speaks for the gap after token i."""

    hidden: Tensor  # for the token head, which is applied only to the rows that need it
    rate_logit: Tensor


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


class Network(megatron.MegatronModule):
    """Its weights mean nothing until `initialize` or a checkpoint sets them."""

    model_type = megatron.ModelType.encoder_or_decoder

    def __init__(self, architecture: Architecture, kernels: Kernels, recompute: bool = False) -> None:
        settings = architecture.settings
        config = megatron.transformer_config(settings.layers, settings.width, settings.heads)
        super().__init__(config)
        self.architecture, self.kernels = architecture, kernels
        with torch.random.fork_rng(devices=[]):  # nn.Linear draws from the caller's generator
            self.embedding = megatron.Embedding(config, architecture.padded_vocab_size, settings.width)
            self.time = TimeEmbedding(settings.time_width) if architecture.sees_time else None
            self.block = megatron.transformer_block(
                config, Layer, architecture=architecture, kernels=kernels, recompute=recompute
            )
            self.norm = Norm(architecture, kernels)
            self.modulation = Modulation(architecture, gated=False) if architecture.sees_time else None
            # A softmax over the gaps, as at fixed length, cannot see a bias.
            self.rate_head = nn.Linear(settings.width, 1, bias=architecture.sees_time)
            self.token_head = megatron.ColumnLinear(config, settings.width, architecture.padded_vocab_size, bias=False)

    def forward(self, tokens: Tensor, packing: Packing, deleted: Tensor) -> Outputs:
        """`deleted` is the noise level of each sequence: the chance that a token has been deleted."""
        angles = _angles(packing.position, self.architecture.settings.head_size // 2)[:, None]
        context = Context(
            attend=packed_attention(self.kernels.attention, packing, self.architecture.seq_len),
            cos=angles.cos(),
            sin=angles.sin(),
            sequence=packing.sequence,
            time=None if self.time is None else self.time(deleted),
        )
        hidden = self.norm(self.block(hidden_states=self.embedding(tokens), attention_mask=None, context=context))
        if self.modulation is not None:
            hidden, _ = self.modulation.modulate(hidden, context)
        # The logit is exponentiated, so bf16 would be too coarse.
        rate_logit = F.linear(hidden.float(), *(p.float() for p in self.rate_head.parameters()))
        return Outputs(hidden, rate_logit.squeeze(-1))

    def set_input_tensor(self, received: list[Tensor | None]) -> None:
        """Megatron's schedule hands over the previous pipeline stage's output here."""
        self.block.set_input_tensor(received[0])

    def parameters_and_rows(self) -> Iterator[tuple[str, nn.Parameter, int]]:
        """Each parameter with its number of real rows. The rest pad the vocabulary, stay zero and are never saved."""
        for name, parameter in self.named_parameters():
            padded = name in ("embedding.weight", "token_head.weight")
            yield name, parameter, self.architecture.vocab_size if padded else len(parameter)

    @torch.no_grad()
    def initialize(self, seed: int) -> None:
        for name, parameter, rows in self.parameters_and_rows():
            parameter.zero_()
            if name.endswith("norm.weight"):
                parameter.fill_(1)
            elif name.endswith("weight") and "modulation" not in name:  # adaLN-zero: each layer starts as the identity
                generator = torch.Generator().manual_seed(derive_seed(seed, "weights", name))
                parameter[:rows] = torch.randn(parameter[:rows].shape, generator=generator) * self._initial_std(name)

    def _initial_std(self, name: str) -> float:
        std = math.sqrt(0.4 / self.get_parameter(name).shape[1])  # near GPT-2's 0.02 at its width
        # Without adaLN's gates, the residual stream would grow with depth from the start.
        if name.endswith("out.weight") and not self.architecture.sees_time:
            return std / math.sqrt(self.architecture.settings.layers)
        return std
