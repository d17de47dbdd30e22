"""Matrix products, on the library that is quickest for their device, type and size.

`kernel` is a value of `kernels.products`. With `torch`, each is the plain PyTorch expression, and only then
does it record a gradient.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

# Multiplications. oneDNN takes half a millisecond to set up each new shape, which a smaller product does not repay.
SMALLEST_FOR_ONEDNN = 2**28
FEWEST_ROWS_TO_REPACK = 1024
_ONEDNN_ROWS = 4096  # of a weight's gradient at once, since oneDNN copies its operands and its result


@functools.cache
def cpu_has_bf16() -> bool:
    """Whether the CPU has instructions that multiply bf16. Without them, PyTorch's bf16 products crawl."""
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def widened(x: Tensor) -> Tensor:
    """`x` in fp32 if its device cannot multiply its type. Hardware that can also adds up the terms in fp32."""
    return x.float() if x.dtype == torch.bfloat16 and x.device.type == "cpu" and not cpu_has_bf16() else x


def product(x: Tensor, weight: Tensor, bias: Tensor | None, kernel: str) -> Tensor:
    """`x @ weight.T + bias`, from [rows, inputs] to [rows, outputs]."""
    if torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    dtype = x.dtype
    x = widened(x)
    weight = widened(weight)
    bias = None if bias is None else widened(bias)
    if _suits_onednn(x, len(weight), kernel):
        return _onednn_product(x, weight, bias).to(dtype)
    return F.linear(x, weight, bias).to(dtype)


def add_weight_gradient(total: Tensor, gradient: Tensor, x: Tensor, kernel: str, overwrite: bool) -> None:
    """Adds `gradient.T @ x` to `total` [outputs, inputs], which may have a wider type, or overwrites it."""
    if not torch.compiler.is_compiling():
        gradient = widened(gradient)
        x = widened(x)
    beta = 0 if overwrite else 1  # at 0, even a NaN in `total` is ignored
    put = Tensor.copy_ if overwrite else Tensor.add_
    if _suits_onednn(x, len(total), kernel):
        x = x.to_mkldnn()
        for part, columns in zip(total.split(_ONEDNN_ROWS), gradient.split(_ONEDNN_ROWS, 1), strict=True):
            put(part, torch.mkldnn_linear_backward_weights(columns.to_mkldnn(), x, part.float(), False)[0])
    elif total.dtype == x.dtype:
        total.addmm_(gradient.T, x, beta=beta)
    elif kernel != "torch" and total.device.type == "cuda":
        torch.addmm(total, gradient.T, x, out_dtype=total.dtype, beta=beta, out=total)
    else:
        put(total, gradient.T @ x)


def _onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For many rows it is a 1 x 1 convolution, which first repacks the whole weight and is then about 6% faster."""
    if len(x) < FEWEST_ROWS_TO_REPACK:
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    image = x.contiguous()[None, None].permute(0, 3, 1, 2)  # [1, inputs, 1, rows], with the channels last in memory
    zeros = [0, 0]
    ones = [1, 1]
    if weight.is_contiguous():
        result = torch.mkldnn_convolution(image, weight[..., None, None], bias, zeros, ones, ones, 1)
    else:  # the backward pass gives a transposed view
        transposed = torch.ops.mkldnn._convolution_transpose_pointwise
        result = transposed(image, weight.T[..., None, None], bias, zeros, zeros, ones, ones, 1, "none", [], "")
    # A tensor of its own, and no view, since autograd forbids changing a view that a custom function returns.
    return result[0, :, 0].T.contiguous().detach()


def _suits_onednn(x: Tensor, outputs: int, kernel: str) -> bool:
    """PyTorch already gives oneDNN a CPU's bf16 products, and gives MKL those in fp32."""
    return kernel == "onednn" and x.dtype == torch.float32 and x.numel() * outputs >= SMALLEST_FOR_ONEDNN
