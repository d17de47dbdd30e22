"""Each kernel's results and gradients beside those of plain torch, which runs on the CPU in float64."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.core.batch import Packing, PinnedSequences
from did_megatron.core.config import BackboneSpec
from did_megatron.core.layers import Norm, ParameterRole
from did_megatron.core.plain_kernels import Vocabulary
from did_megatron.diagnostics.paper_algorithm import PaperKernels
from did_megatron.objectives.built_in import DID
from did_megatron.ops.gradient_sums import GradientSum, attach_sum
from did_megatron.ops.head import SparseTargets, training_chunk_rows
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.segments import Segments
from did_megatron.optim import build_optimizer, optimizer_for
from did_megatron.recipes.schema import Recipe

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.02}
FP8_TOLERANCE = 0.1  # e5m2 keeps two bits of a gradient's mantissa
N_RATIO_TOLERANCE = 0.01  # the plain table holds float32 logarithms
_LENGTHS = torch.tensor([1, 300, 17, 2, 129, 640, 64, 1])
_TOKENS = int(_LENGTHS.sum())
_CPU = torch.device("cpu")


def n_ratio_error(recipe: Recipe, clean: PinnedSequences, kernels: Kernels, device: torch.device) -> float:
    batch = DID.of(recipe, 257, 256).corrupt(clean, np.linspace(0.02, 0.98, len(clean)), np.random.default_rng(0))
    entries = [tensor.cpu() for tensor in kernels.n_ratios(clean, batch.noisy, device)]
    return largest_difference(entries, PaperKernels().n_ratios(clean, batch.noisy, _CPU))


def largest_difference(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """The largest difference between two lists of N-ratios: absolute for ratios under 1, else relative."""
    gap, token, ratio = (torch.cat(pair) for pair in zip(first, second, strict=True))
    if not len(gap):
        return 0.0
    _, entry = (gap * (token.max() + 1) + token).unique(return_inverse=True)

    def summed(values: Tensor) -> Tensor:
        return torch.zeros_like(ratio).index_add_(0, entry, values)

    sign = torch.where(torch.arange(len(ratio), device=ratio.device) < len(first[0]), 1, -1)
    return float((summed(sign * ratio).abs() / (summed(ratio) / 2).clamp(min=1)).max())


def attention_error(kernel: str, device: torch.device, dtype: torch.dtype) -> float:
    """Attention's error in both patterns, at the head sizes of the shipped recipes, and with grouped heads."""

    def error(size: int, causal: bool, sharing: int) -> float:
        def parts(groups: Tensor) -> list[Tensor]:
            """Query, key and value, as the model cuts them from [tokens, groups, heads of a group, head size]."""
            return [part.flatten(1, 2) for part in groups.split([sharing, 1, 1], 2)]

        def one(sequence: Tensor) -> Tensor:
            q, k, v = (part.transpose(0, 1) for part in parts(sequence))
            k, v = (shared.repeat_interleave(sharing, 0) for shared in (k, v))
            later = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool).triu(1) & causal
            return ((q @ k.mT / size**0.5).masked_fill(later, -torch.inf).softmax(-1) @ v).transpose(0, 1)

        def plain(groups: Tensor) -> Tensor:
            return torch.cat([one(sequence) for sequence in groups.split(_LENGTHS.tolist())])

        attend = Kernels(attention=kernel).packed_attention(Packing.of(_LENGTHS, device), 1024, causal)
        return _error(lambda groups: attend(*parts(groups)), plain, [(_TOKENS, 2, sharing + 2, size)], device, dtype)

    return _worst([error(64, False, 1), error(128, False, 4), error(64, True, 1), error(64, True, 3)])


def product_error(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> float:
    """A layer's linear map's error over two passes, whose gradients meet in the weight's fp32 sum."""
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 1024, 512), (2, 1024, 768), (768, 512), (768,)
    inputs, upstream, weight, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    x, own_weight, own_bias = (tensor.to(device, copy=True).requires_grad_() for tensor in (inputs, weight, bias))
    total = GradientSum(torch.full(weight.shape, torch.nan, device=device))  # the first pass must overwrite it
    attach_sum(own_weight, total)
    outputs = torch.stack([kernels.layer_linear(one, own_weight, own_bias) for one in x])
    outputs.backward(upstream.to(device))
    if own_weight.grad is not None:
        total.add(own_weight.grad)
    assert x.grad is not None
    exact = [tensor.double() for tensor in (inputs, upstream, weight, bias)]
    return _worst(
        [
            _relative(outputs.detach(), F.linear(exact[0], exact[2], exact[3])),
            _relative(x.grad, exact[1] @ exact[2]),
            _relative(total.total, (exact[1].mT @ exact[0]).sum(0)),
        ]
    )


def head_error(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> float:
    """The sparse head's error, with GPT-2's vocabulary, and rows for three chunks."""
    vocabulary, generator = Vocabulary(50_257, 0, 50_304), torch.Generator().manual_seed(0)
    count = 2 * training_chunk_rows(torch.empty(vocabulary.rows, 32, device=device)) + 9
    row = torch.arange(0, 2 * count, 2).repeat_interleave(2)
    token = torch.randperm(vocabulary.size, generator=generator)[: len(row)]
    mass = torch.rand(len(row), generator=generator)
    targets = SparseTargets.of(row.to(device), token.to(device), vocabulary)

    def ours(hidden: Tensor, weight: Tensor) -> Tensor:
        return kernels.cross_entropy(hidden, weight / 8, vocabulary, targets, mass.to(device))[0]

    def plain(hidden: Tensor, weight: Tensor) -> Tensor:
        log_p = F.linear(hidden[::2], weight[: vocabulary.size] / 8).log_softmax(-1)
        return -(mass * log_p[row // 2, token]).sum()

    return _error(ours, plain, [(2 * count, 32), (vocabulary.rows, 32)], device, dtype)


def segment_error(device: torch.device) -> float:
    segments, sequence = Segments.of(Packing.of(_LENGTHS, device), 0, _TOKENS), torch.repeat_interleave(_LENGTHS)
    return _error(segments.repeat, lambda values: values[sequence], [(len(_LENGTHS) + 1, 96)], device, torch.float32)


def norm_error(recipe: Recipe, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> float:
    """The error of LayerNorm and RMSNorm."""

    def plain(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        x = x if bias is None else x - x.mean(-1, keepdim=True)
        return x / (x.square().mean(-1, keepdim=True) + recipe.model.norm_eps).sqrt() * weight + (
            0 if bias is None else bias
        )

    def error(style: str) -> float:
        norm = Norm(recipe.changed({"model.style": style}).model.architecture(1, 1, BackboneSpec()))
        norm.kernels = kernels
        shapes = {name: tuple(parameter.shape) for name, parameter in norm.named_parameters()}

        def ours(x: Tensor, *weights: Tensor) -> Tensor:
            return torch.func.functional_call(norm, dict(zip(shapes, weights, strict=True)), x)

        return _error(ours, plain, [(_TOKENS, recipe.model.width), *shapes.values()], device, dtype)

    return _worst([error("gpt"), error("llama")])


def optimizer_error(recipe: Recipe, device: torch.device) -> float:
    """AdamW's error in how far three steps move a matrix and a vector."""
    recipe, generator = recipe.changed({"optimizer.lr": 0.1, "optimizer.weight_decay": 0.1}), torch.Generator()
    settings = optimizer_for(recipe).settings
    start = [torch.randn(shape, generator=generator) for shape in ((300, 70), (70,))]
    ours, plain = [tensor.to(device, copy=True) for tensor in start], [tensor.double() for tensor in start]
    groups = [{"params": plain[:1], "weight_decay": settings.weight_decay}, {"params": plain[1:], "weight_decay": 0}]
    betas = settings.beta1, settings.beta2
    optimizers = (
        build_optimizer(recipe, {ours[0]: ParameterRole(decays=True), ours[1]: ParameterRole()}),
        torch.optim.AdamW(groups, settings.lr, betas, settings.eps, foreach=False),
    )
    for _ in range(3):
        for first, second in zip(ours, plain, strict=True):
            gradient = torch.randn(first.shape, generator=generator)
            first.grad, second.grad = gradient.to(device), gradient.double()
        for optimizer in optimizers:
            optimizer.step()
    return _worst([_relative(a.cpu() - old, b - old) for a, b, old in zip(ours, plain, start, strict=True)])


def _error(
    ours: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    shapes: Sequence[tuple[int, ...]],
    device: torch.device,
    dtype: torch.dtype,
) -> float:
    """The largest relative error over the result and each input's gradient, on random inputs of these shapes."""
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    places = (device, dtype), (_CPU, torch.float64)
    inputs = [[x.to(*place, copy=True).requires_grad_() for x in values] for place in places]
    results = ours(*inputs[0]), plain(*inputs[1])
    upstream = torch.randn(results[1].shape, generator=generator).to(dtype)
    actual, expected = (
        [result.detach(), *torch.autograd.grad(result, given, upstream.to(result))]
        for result, given in zip(results, inputs, strict=True)
    )
    return _worst(list(itertools.starmap(_relative, zip(actual, expected, strict=True))))


def _relative(actual: Tensor, expected: Tensor) -> float:
    return float((actual.to(expected) - expected).norm() / expected.norm())


def _worst(errors: list[float]) -> float:
    return float(np.max(errors))  # Python's max may drop a NaN
