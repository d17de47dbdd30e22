"""FlashAttention 4 as an operator, which a compiled graph can hold.

PyTorch's own adapter does not serve: in 2.11 its backward pass refuses the window that `varlen_attn` passes, and it
expects two results from a kernel that now gives five.
"""

from typing import Any

import torch
from torch import Tensor


def _lengths(cu_seqlens: Tensor, max_seqlen: int) -> dict[str, Any]:
    return {
        "cu_seqlens_q": cu_seqlens,
        "cu_seqlens_k": cu_seqlens,
        "max_seqlen_q": max_seqlen,
        "max_seqlen_k": max_seqlen,
    }


@torch.library.custom_op("did::flash_attn_4", mutates_args=())
def attend(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_seqlen: int, causal: bool
) -> tuple[Tensor, Tensor]:
    """Returns attention's output, and the log of each softmax's denominator."""
    from flash_attn.cute.interface import _flash_attn_fwd

    output, lse, *_ = _flash_attn_fwd(
        query, key, value, causal=causal, return_lse=True, **_lengths(cu_seqlens, max_seqlen)
    )
    return output.contiguous(), lse.contiguous()


@torch.library.custom_op("did::flash_attn_4_backward", mutates_args=())
def _gradients(tensors: list[Tensor], cu_seqlens: Tensor, max_seqlen: int, causal: bool) -> list[Tensor]:
    from flash_attn.cute.interface import _flash_attn_bwd

    gradients = _flash_attn_bwd(*tensors, causal=causal, **_lengths(cu_seqlens, max_seqlen))
    return [gradient.contiguous() for gradient in gradients[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.max_seqlen, ctx.causal = inputs
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, cu_seqlens, output, lse = ctx.saved_tensors
    return (
        *_gradients([query, key, value, output, upstream, lse], cu_seqlens, ctx.max_seqlen, ctx.causal),
        None,
        None,
        None,
    )


attend.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)))
attend.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(lambda tensors, *_: [tensor.new_empty(tensor.shape) for tensor in tensors[:3]])
