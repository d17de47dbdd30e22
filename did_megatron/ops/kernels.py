"""Replaces the core's plain operations with the fast ones that a run has chosen."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.core.batch import Attend, Packing, PinnedSequences, Sight, upload
from did_megatron.core.plain_kernels import TILE_ROWS, PlainKernels, Shifts, Vocabulary
from did_megatron.ops import FLEX_TILE, FP8_MULTIPLE, attention, head, pointwise, sdpa, tiled_attention
from did_megatron.ops.compiling import compiled_for_any_size
from did_megatron.ops.linear import linear
from did_megatron.ops.n_ratio import n_ratio
from did_megatron.ops.products import product
from did_megatron.ops.segments import Segments


@dataclass(frozen=True)
class Kernels(PlainKernels):
    """The implementations that a run uses. The defaults run on any device."""

    attention: str = "sdpa"
    n_ratio: str = "cpp"
    norm: str = "torch"
    optimizer: str = "torch"
    compile: bool = False
    compile_inference: bool = False  # a run's validations and samples are too brief to repay compiling
    products: str = "torch"
    fp8: str = "off"  # or "on", or on a CPU "emulated"

    def __str__(self) -> str:
        return (
            f"attention {self.attention}, N-ratio {self.n_ratio}, products {self.products}, norm {self.norm}, "
            f"optimizer {self.optimizer}, FP8 {self.fp8}, torch.compile {'on' if self.compile else 'off'}"
        )

    @property
    def pack_multiple(self) -> int:
        """What must divide the number of tokens in a training pack."""
        return FLEX_TILE if self.attention == "flex" else 1 if self.fp8 == "off" else FP8_MULTIPLE

    def compiled(self, function: Callable[..., Any], training: bool) -> Callable[..., Any]:
        return compiled_for_any_size(function) if (self.compile if training else self.compile_inference) else function

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return linear(x, weight, bias, self.products)

    def layer_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # FP8 is only for training, so that a validation gives the bound of the model that a checkpoint holds.
        if self.fp8 == "off" or not torch.is_grad_enabled():
            return self.linear(x, weight, bias)
        from did_megatron.ops.fp8 import fp8_linear

        return fp8_linear(x, weight, bias, self.fp8)

    # Apex's modules quietly fall back to torch when they are compiled. Its functions do not.

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        if self.norm == "apex":
            from apex.normalization.fused_layer_norm import fused_layer_norm_affine

            return fused_layer_norm_affine(x, weight, bias, weight.shape, eps)
        if not torch.is_grad_enabled():
            return F.layer_norm(x, weight.shape, weight, bias, eps)
        # Given bf16, the CPU kernel would add up the weight's gradient in bf16.
        return F.layer_norm(x.float(), weight.shape, weight.float(), bias.float(), eps).to(x.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if self.norm == "apex":
            from apex.normalization.fused_layer_norm import fused_rms_norm_affine

            return fused_rms_norm_affine(x, weight, weight.shape, eps)
        return F.rms_norm(x, weight.shape, weight, eps)

    def dropout(self, x: Tensor, module: Any) -> Tensor:
        return pointwise.dropout(x, module)

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return PlainKernels.rotate(self, x, cos, sin)
        return pointwise.Rotation.apply(x, cos, sin)

    def segments(self, packing: Packing, first: int, count: int) -> Segments:
        return Segments.of(packing, first, count)

    def sdpa(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
        return sdpa.widened_sdpa(query, key, value, mask, causal)

    def packed_attention(self, packing: Packing, max_seqlen: int, causal: bool) -> Attend:
        if self.attention in ("sdpa", "flex"):  # in blocks, only a sample's prompt comes here
            return functools.partial(sdpa.attend, sdpa.group_by_length(packing), causal)
        return functools.partial(attention.flash_kernel(self.attention), packing.cu_seqlens, max_seqlen, causal)

    def block_attention(self, sight: Sight, device: torch.device) -> Attend:
        if self.attention == "flex":
            from did_megatron.ops.flex import flex_kernel  # it imports the compiler

            return flex_kernel(sight, device)
        tiles = torch.from_numpy(sight.tiles(TILE_ROWS[device.type]).ravel())
        return functools.partial(tiled_attention.attend, tiles, upload(sight.ranges, device))

    def token_rows(self, tokens: Tensor, weight: Tensor, vocabulary: Vocabulary) -> Tensor:
        if vocabulary.group is None:
            return super().token_rows(tokens, weight, vocabulary)
        return head.sharded_token_rows(tokens, weight, vocabulary)

    def token_log_probs(
        self, hidden: Tensor, weight: Tensor, vocabulary: Vocabulary, bias: Tensor | None = None
    ) -> Tensor:
        return head.log_softmax(product(hidden, weight, bias, self.products), vocabulary)

    def sparse_targets(self, rows: Tensor, tokens: Tensor, vocabulary: Vocabulary) -> Any:
        return head.SparseTargets.of(rows, tokens, vocabulary)

    def cross_entropy(
        self,
        hidden: Tensor,
        weight: Tensor,
        vocabulary: Vocabulary,
        targets: Any,
        mass: Tensor,
        shifts: Shifts | None = None,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        with_gradient = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
        options = with_gradient, self.products, self.compile
        return head.SparseCrossEntropy.apply(hidden, weight, bias, vocabulary, targets, mass, *options, *shifts or ())

    def n_ratios(self, clean: PinnedSequences, kept: PinnedSequences, device: torch.device) -> tuple[Tensor, ...]:
        place = device if self.n_ratio == "cuda" else torch.device("cpu")
        entries = n_ratio(
            torch.from_numpy(clean.tokens).to(place),
            torch.from_numpy(clean.segment_offsets),
            torch.from_numpy(kept.tokens).to(place),
            torch.from_numpy(kept.segment_offsets),
        )
        return tuple(tensor.to(device) for tensor in entries)
