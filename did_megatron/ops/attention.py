"""Bidirectional attention within each sequence of a pack."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from did_megatron.ops import flash_attn_4, sdpa
from did_megatron.ops.packing import Packing

# Takes query, key and value, each [tokens, heads, head size].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def packed_attention(kernel: str, packing: Packing, max_length: int) -> Attend:
    """Attention for one pack, shared by all layers. `max_length` may be any constant at or above the longest length."""
    if kernel == "sdpa":
        groups = sdpa.group_by_length(packing)
        for tensor in groups:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return functools.partial(sdpa.attend, groups)
    # PyTorch can put version 3 behind its own operator, which then compiles as before.
    if kernel == "flash-attn-3" and torch.nn.attention.current_flash_attention_impl() != "FA3":
        torch.nn.attention.activate_flash_attention_impl("FA3")
    flash = {"flash-attn": _flash_attn, "flash-attn-4": _flash_attn_4}.get(kernel, _torch_flash)
    torch._dynamo.maybe_mark_dynamic(packing.offsets, 0)
    return functools.partial(flash, packing.offsets, max_length)


def _flash_attn(offsets: Tensor, max_length: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(query, key, value, offsets, offsets, max_length, max_length, causal=False)


def _flash_attn_4(offsets: Tensor, max_length: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return flash_attn_4.attend(query, key, value, offsets, max_length)[0]


def _torch_flash(offsets: Tensor, max_length: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    output = varlen_attn(query, key, value, offsets, offsets, max_length, max_length)
    assert isinstance(output, Tensor)
    return output
