"""A linear map whose three products are those of `products.py`, eager or compiled."""

from typing import Any

import torch
from torch import Tensor

from did_megatron.ops.gradient_sums import has_sum, sum_of
from did_megatron.ops.products import add_weight_gradient, product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, kernel: str) -> Tensor:
    """[rows, inputs] to [rows, outputs]. If the weight has a `GradientSum`, its gradient is added there."""
    if kernel != "torch" and torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, kernel, has_sum(weight))
    # Compiled, this is plain PyTorch. Sampling is short of time to launch kernels, and an operator would add to it.
    return product(x, weight, bias, kernel)


def _gradients(gradient: Tensor, x: Tensor, weight: Tensor, kernel: str, is_summed: bool) -> list[Tensor]:
    """The gradient of `x`, and then that of the weight unless it goes to its sum."""
    x_gradient = product(gradient, weight.T, None, kernel)
    if is_summed:
        sum_of(weight).add_product(gradient, x, kernel)
        return [x_gradient]
    weight_gradient = weight.new_empty(weight.shape)
    add_weight_gradient(weight_gradient, gradient, x, kernel, overwrite=True)
    return [x_gradient, weight_gradient]


# A compiled graph holds them as operators. It cannot see the sum, and keeps the operator for the gradient of `x`.
_product_operator = torch.library.custom_op("did::product", product, mutates_args=())
_product_operator.register_fake(lambda x, weight, *_: x.new_empty(x.shape[0], weight.shape[0]))
_gradients_operator = torch.library.custom_op("did::linear_backward", _gradients, mutates_args=())


@_gradients_operator.register_fake
def _(gradient: Tensor, x: Tensor, weight: Tensor, kernel: str, is_summed: bool) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in ([x] if is_summed else [x, weight])]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kernel: str, is_summed: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.kernel = kernel
        ctx.is_summed = is_summed
        ctx.has_bias = bias is not None
        return (_product_operator if torch.compiler.is_compiling() else product)(x, weight, bias, kernel)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        run = _gradients_operator if torch.compiler.is_compiling() else _gradients
        gradients = run(gradient, x, weight, ctx.kernel, ctx.is_summed)
        weight_gradient = None if ctx.is_summed else gradients[1]
        return gradients[0], weight_gradient, gradient.sum(0) if ctx.has_bias else None, None, None
