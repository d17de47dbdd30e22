"""Bidirectional attention within each sequence of a pack."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.ops.packing import Packing

# Takes query, key and value, each [tokens, heads, head size].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
# PyTorch can put these behind its own operator, so they compile as it does.
_BEHIND_TORCH = {"flash-attn-3": "FA3", "flash-attn-4": "FA4"}


def packed_attention(kernel: str, packing: Packing, max_length: int) -> Attend:
    """Attention for one pack, shared by all layers. `max_length` may be any constant at or above the longest length."""
    if kernel == "sdpa":
        return functools.partial(_sdpa, _group_by_length(packing))
    if (version := _BEHIND_TORCH.get(kernel)) and torch.nn.attention.current_flash_attention_impl() != version:
        torch.nn.attention.activate_flash_attention_impl(version)
    flash = _flash_attn if kernel == "flash-attn" else _torch_flash
    torch._dynamo.maybe_mark_dynamic(packing.offsets, 0)
    return functools.partial(flash, packing.offsets, max_length)


def _flash_attn(offsets: Tensor, max_length: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(query, key, value, offsets, offsets, max_length, max_length, causal=False)


def _torch_flash(offsets: Tensor, max_length: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    output = varlen_attn(query, key, value, offsets, offsets, max_length, max_length)
    assert isinstance(output, Tensor)
    return output


@dataclass(frozen=True)
class _Groups:
    """A pack laid out as a few rectangles, each holding sequences of nearly one length."""

    masks: list[Tensor]  # per rectangle, [sequences, 1, 1, length]: which slots are real
    token_of_slot: Tensor
    slot_of_token: Tensor


def _group_by_length(packing: Packing) -> _Groups:
    """One call a sequence would be all overhead for short ones, and one rectangle would be half padding."""
    lengths, order = packing.lengths.sort(descending=True, stable=True)
    starts = (packing.lengths.cumsum(0) - packing.lengths)[order]
    masks, tokens = [], []
    first = 0
    while first < len(lengths):
        longest = int(lengths[first])
        end = int((lengths >= longest - longest // 8 - 12).sum())
        places, own = torch.arange(longest), lengths[first:end, None]
        masks.append(places < own)
        # Spare slots repeat the sequence's own last token, so nothing leaks in from a neighbour, not even a NaN.
        tokens.append((starts[first:end, None] + places.minimum(own - 1)).flatten())
        first = end
    token_of_slot = torch.cat(tokens)
    real_slots = torch.cat([mask.flatten() for mask in masks]).nonzero().squeeze(1)
    slot_of_token = torch.empty_like(real_slots)
    slot_of_token[token_of_slot[real_slots]] = real_slots
    device = packing.offsets.device
    return _Groups(
        [mask[:, None, None].to(device) for mask in masks], token_of_slot.to(device), slot_of_token.to(device)
    )


@torch.compiler.disable  # the rectangles differ from pack to pack
def _sdpa(groups: _Groups, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    sizes = [mask.numel() for mask in groups.masks]
    split = [tensor.index_select(0, groups.token_of_slot).split(sizes) for tensor in (query, key, value)]
    outputs = []
    for mask, *parts in zip(groups.masks, *split, strict=True):
        q, k, v = (part.unflatten(0, (len(mask), -1)).transpose(1, 2) for part in parts)
        outputs.append(F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, groups.slot_of_token)
