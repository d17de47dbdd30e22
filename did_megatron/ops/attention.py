"""The FlashAttention kernels, each as attention within the sequences of a pack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from did_megatron.ops.flash_attn_4 import attend as attend_with_flash_4

# The kernel takes shared keys and values as they are. Since torch 2.12 its wrapper must be told to let them through.
_GROUPED: dict[str, Any] = {"enable_gqa": True} if torch.__version__ >= "2.12" else {}


def flash_kernel(name: str) -> Callable[..., Tensor]:
    # PyTorch can put version 3 behind its own operator, which then compiles as usual.
    if name == "flash-attn-3" and torch.nn.attention.current_flash_attention_impl() != "FA3":
        torch.nn.attention.activate_flash_attention_impl("FA3")
    return {"flash-attn": _flash_attn, "flash-attn-4": _flash_attn_4}.get(name, _torch_flash)


def _flash_attn(cu_seqlens: Tensor, max_seqlen: int, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, causal=causal)


def _flash_attn_4(cu_seqlens: Tensor, max_seqlen: int, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend_with_flash_4(q, k, v, cu_seqlens, max_seqlen, causal)[0]


def _torch_flash(cu_seqlens: Tensor, max_seqlen: int, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    window = (-1, 0) if causal else (-1, -1)
    output = varlen_attn(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, window_size=window, **_GROUPED)
    assert isinstance(output, Tensor)
    return output
