"""FlashAttention 4 as an operator, which a compiled graph can hold.

PyTorch's own adapter does not serve: in 2.11 its backward pass refuses the window that `varlen_attn` passes, and it
expects two results from a kernel that now gives five.
"""

from typing import Any

import torch
from torch import Tensor


def _packing(offsets: Tensor, max_length: int) -> dict[str, Any]:
    return {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": max_length, "max_seqlen_k": max_length}


@torch.library.custom_op("did::flash_attn_4", mutates_args=())
def attend(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, max_length: int) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's denominator."""
    from flash_attn.cute.interface import _flash_attn_fwd

    output, lse, *_ = _flash_attn_fwd(query, key, value, return_lse=True, **_packing(offsets, max_length))
    return output.contiguous(), lse.contiguous()


@torch.library.custom_op("did::flash_attn_4_backward", mutates_args=())
def _gradients(tensors: list[Tensor], offsets: Tensor, max_length: int) -> list[Tensor]:
    from flash_attn.cute.interface import _flash_attn_bwd

    return [gradient.contiguous() for gradient in _flash_attn_bwd(*tensors, **_packing(offsets, max_length))[:3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.max_length = inputs
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    query, key, value, offsets, output, lse = ctx.saved_tensors
    return *_gradients([query, key, value, output, upstream, lse], offsets, ctx.max_length), None, None


attend.register_fake(lambda q, *_: (q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)))
attend.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(lambda tensors, *_: [tensor.new_empty(tensor.shape) for tensor in tensors[:3]])
