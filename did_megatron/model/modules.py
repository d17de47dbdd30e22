"""The model's smallest parts: linear maps, embeddings and norms. They start at zero, and draw no random numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from did_megatron.model.architecture import Architecture
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.linear import linear


class Linear(nn.Linear):
    kernels = Kernels()  # until a model gives it its own

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, self.kernels.products)

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            nn.init.zeros_(parameter)


class LayerLinear(Linear):
    """A matrix of a layer's attention or MLP."""

    def forward(self, x: Tensor) -> Tensor:
        return layer_linear(x, self.weight, self.bias, self.kernels)


def layer_linear(x: Tensor, weight: Tensor, bias: Tensor | None, kernels: Kernels) -> Tensor:
    """FP8 is for training alone, so that a validation gives the bound of the model that a checkpoint holds."""
    if kernels.fp8 == "off" or not torch.is_grad_enabled():
        return linear(x, weight, bias, kernels.products)
    from did_megatron.ops.fp8 import fp8_linear

    return fp8_linear(x, weight, bias, kernels.fp8)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)


class Norm(nn.Module):
    """LayerNorm in the GPT style, and RMSNorm in the Llama style, where a bias is optional."""

    def __init__(self, architecture: Architecture, kernels: Kernels) -> None:
        super().__init__()
        width = architecture.settings.width
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(width)) if architecture.has_norm_bias else None
        self.is_rms = architecture.settings.style == "llama"
        self.kernels, self.eps = kernels, architecture.settings.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        shape = self.weight.shape
        if self.kernels.norm == "apex":
            # Apex's modules quietly fall back to torch when compiled; its functions do not.
            from apex.normalization.fused_layer_norm import fused_layer_norm_affine, fused_rms_norm_affine

            if self.is_rms:
                return self._shifted(fused_rms_norm_affine(x, self.weight, shape, self.eps))
            return fused_layer_norm_affine(x, self.weight, self.bias, shape, self.eps)
        if self.is_rms or self.bias is None:
            return self._shifted(F.rms_norm(x, shape, self.weight, self.eps))
        if not torch.is_grad_enabled():
            return F.layer_norm(x, shape, self.weight, self.bias, self.eps)
        # Given bf16, the CPU kernel would add up the weight's gradient in bf16.
        return F.layer_norm(x.float(), shape, self.weight.float(), self.bias.float(), self.eps).to(x.dtype)

    def _shifted(self, x: Tensor) -> Tensor:
        return x if self.bias is None else x + self.bias
