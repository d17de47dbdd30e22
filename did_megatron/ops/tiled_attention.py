"""Attention in blocks on `scaled_dot_product_attention`, a tile of rows at a time. It runs on any device.

The backward pass computes each tile again. So no mask is kept, and memory grows only with the number of rows.
"""

from typing import Any

import torch
from torch import Tensor

from did_megatron.core.plain_kernels import PlainKernels, tiles_of
from did_megatron.ops.products import widened


def attend(tiles: Tensor, ranges: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """`tiles` and `ranges` are a `Sight`'s. The first is on the host, and flat."""
    return (_operator if torch.compiler.is_compiling() else _Eager.apply)(query, key, value, tiles, ranges)


def _attend_tile(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    return PlainKernels().masked_attention(widened(query), widened(key), widened(value), mask)


def _forward(query: Tensor, key: Tensor, value: Tensor, tiles: Tensor, ranges: Tensor) -> Tensor:
    output = query.new_empty(query.shape)
    for rows, seen, mask in tiles_of(tiles.view(-1, 6).tolist(), ranges):
        output[rows] = _attend_tile(query[rows], key[seen], value[seen], mask)
    return output


def _gradients(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, tiles: Tensor, ranges: Tensor
) -> list[Tensor]:
    sums = [x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32)) for x in (query, key, value)]
    # An operator's body runs with autograd switched off, at a deeper level than `enable_grad` reaches.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        for rows, seen, mask in tiles_of(tiles.view(-1, 6).tolist(), ranges):
            q, k, v = (widened(x).detach().requires_grad_() for x in (query[rows], key[seen], value[seen]))
            gradients = torch.autograd.grad(_attend_tile(q, k, v, mask), (q, k, v), upstream[rows].to(q.dtype))
            sums[0][rows] = gradients[0]
            sums[1][seen] += gradients[1]
            sums[2][seen] += gradients[2]
    return [total.to(query.dtype) for total in sums]


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


class _Eager(torch.autograd.Function):
    """The same as the operator, whose first call would import the compiler."""

    forward = staticmethod(_forward)
    setup_context = staticmethod(_save)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(upstream, *ctx.saved_tensors), None, None


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients_operator(upstream, *ctx.saved_tensors), None, None


# The tiles differ from pack to pack, so a compiled graph holds operators that hide them.
_operator = torch.library.custom_op("did::tiled_sdpa", _forward, mutates_args=())
_gradients_operator = torch.library.custom_op("did::tiled_sdpa_backward", _gradients, mutates_args=())
_operator.register_fake(lambda query, *_: query.new_empty(query.shape))
_operator.register_autograd(_backward, setup_context=_save)
_gradients_operator.register_fake(lambda _, *inputs: [tensor.new_empty(tensor.shape) for tensor in inputs[:3]])
