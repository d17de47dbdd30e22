"""Measures each fast kernel's error against its plain version, which runs on the CPU in float64."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from did_megatron.core.batch import CLOSED, FREE, OPEN, Packing, PinnedSequences, Sight
from did_megatron.core.model import ParameterRole
from did_megatron.core.plain_kernels import PlainKernels, Vocabulary
from did_megatron.ops.gradient_sums import GradientSum, attach_sum, has_sum, sum_of
from did_megatron.ops.head import training_chunk_rows
from did_megatron.ops.kernels import Kernels
from did_megatron.optim import build_optimizer, optimizer_for
from did_megatron.recipes.schema import Recipe

_LENGTHS = torch.tensor([1, 300, 17, 2, 129, 640, 64, 1])  # of a pack's sequences


def largest_difference(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    """The largest difference between two sparse tables of N-ratios: absolute for ratios under 1, else relative."""
    gap, token, ratio = (torch.cat([one.cpu(), other.cpu()]) for one, other in zip(first, second, strict=True))
    _, entry = (gap * 2**32 + token).unique(return_inverse=True)
    signed = torch.cat([first[2].cpu(), -second[2].cpu()])
    errors = entry.bincount(signed).abs() / (entry.bincount(ratio) / 2).clamp(min=1)
    return float(errors.numpy().max(initial=0))


def n_ratio_error(kernels: Kernels, device: torch.device, clean: PinnedSequences) -> float:
    """The N-ratio's error, on sequences that lose from 2% to 98% of their tokens."""
    survives = np.random.default_rng(0).random(len(clean.tokens)) > clean.per_token(np.linspace(0.02, 0.98, len(clean)))
    survives[clean.offsets[:-1]] = True
    kept = clean.keep(survives)
    expected = PlainKernels().n_ratios(clean, kept, torch.device("cpu"))
    return largest_difference(kernels.n_ratios(clean, kept, device), expected)


def attention_error(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> float:
    """Attention's error in both patterns, at the head sizes of the shipped recipes, and with grouped heads."""

    def attend(causal: bool, kernels: PlainKernels, groups: Tensor) -> Tensor:
        return kernels.packed_attention(Packing.of(_LENGTHS, groups.device), 1024, causal)(*_heads_of(groups))

    return _worst(
        _error(partial(attend, causal), kernels, device, dtype, (int(_LENGTHS.sum()), 2, queries + 2, size))
        for size, causal, queries in [(64, False, 1), (128, False, 4), (64, True, 1), (64, True, 3)]
    )


def block_attention_error(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> float:
    """The error of attention in blocks, for texts that have a block of three rows after every fourth token."""
    roles = []
    positions = []
    for length in _LENGTHS.tolist():
        starts = np.arange(0, length, 4)
        roles.append(np.append(np.full(length, CLOSED), np.tile([OPEN, FREE, FREE], len(starts))))
        positions.append(np.append(np.arange(length), starts[:, None] + np.arange(3)))
    sight = Sight.of(np.cumsum([0, *map(len, roles)]), np.concatenate(roles), np.concatenate(positions))

    def attend(kernels: PlainKernels, groups: Tensor) -> Tensor:
        return kernels.block_attention(sight, groups.device)(*_heads_of(groups))

    return _error(attend, kernels, device, dtype, (len(sight.ranges), 2, 4, 64))


def _heads_of(groups: Tensor) -> list[Tensor]:
    """Query, key and value, as the model cuts them from [tokens, groups, heads of a group, head size]."""
    return [part.flatten(1, 2) for part in groups.split([groups.shape[2] - 2, 1, 1], 2)]


def product_error(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> float:
    """The error of a layer's linear map over two passes, whose gradients are added to the weight's fp32 sum."""
    sums = []  # `attach_sum` holds them only weakly

    def two_passes(kernels: PlainKernels, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        sums.append(GradientSum(torch.full(weight.shape, torch.nan, device=weight.device)))  # must be overwritten
        attach_sum(weight, sums[-1])
        return torch.stack([kernels.layer_linear(x, weight, bias) for x in inputs])

    return _error(two_passes, kernels, device, dtype, (2, 1024, 512), (768, 512), (768,))


def head_error(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> float:
    """The sparse head's error, with GPT-2's vocabulary and enough rows for three chunks."""
    vocabulary = Vocabulary(50_257, 0, 50_304)
    count = 2 * training_chunk_rows(torch.empty(vocabulary.rows, 32, device=device)) + 9
    generator = torch.Generator().manual_seed(0)
    rows = torch.arange(0, 2 * count, 2).repeat_interleave(2)
    tokens = torch.randperm(vocabulary.size, generator=generator)[: len(rows)]
    mass = torch.rand(len(rows), generator=generator)

    def loss(kernels: PlainKernels, hidden: Tensor, weight: Tensor) -> Tensor:
        targets = kernels.sparse_targets(rows.to(hidden.device), tokens.to(hidden.device), vocabulary)
        return kernels.cross_entropy(hidden, weight / 8, vocabulary, targets, mass.to(hidden.device))[0]

    return _error(loss, kernels, device, dtype, (2 * count, 32), (vocabulary.rows, 32))


def segment_error(kernels: Kernels, device: torch.device) -> float:
    """The error of repeating each sequence's vector over its tokens, whose gradient is a sum by sequence."""

    def repeat(kernels: PlainKernels, values: Tensor) -> Tensor:
        return kernels.segments(Packing.of(_LENGTHS, values.device), 0, int(_LENGTHS.sum())).repeat(values)

    return _error(repeat, kernels, device, torch.float32, (len(_LENGTHS) + 1, 96))


def norm_error(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> float:
    """The error of LayerNorm and RMSNorm."""
    shapes = (int(_LENGTHS.sum()), 128), (128,), (128,)
    layer = _error(lambda kernels, *inputs: kernels.layer_norm(*inputs, 1e-5), kernels, device, dtype, *shapes)
    rms = _error(lambda kernels, *inputs: kernels.rms_norm(*inputs, 1e-5), kernels, device, dtype, *shapes[:2])
    return _worst([layer, rms])


def optimizer_error(recipe: Recipe, device: torch.device) -> float:
    """AdamW's error in how far three steps move two weights, of which only the first decays."""
    recipe = recipe.changed({"optimizer.lr": 0.1, "optimizer.weight_decay": 0.1})
    settings = optimizer_for(recipe).settings
    start, *gradients = torch.randn(4, 2, 300, 70, generator=torch.Generator().manual_seed(0))
    ours = [weight.to(device, copy=True) for weight in start]
    plain = [weight.double() for weight in start]
    fused = build_optimizer(recipe, {ours[0]: ParameterRole(decays=True), ours[1]: ParameterRole()})
    groups = [{"params": plain[:1], "weight_decay": settings.weight_decay}, {"params": plain[1:], "weight_decay": 0}]
    unfused = torch.optim.AdamW(groups, settings.lr, (settings.beta1, settings.beta2), settings.eps, foreach=False)
    for pair in gradients:
        for weight, gradient in zip([*ours, *plain], [*pair, *pair], strict=True):
            weight.grad = gradient.to(weight, copy=True)
        fused.step()
        unfused.step()
    return _relative(torch.stack(ours).cpu() - start, torch.stack(plain) - start)


def _error(
    work: Callable[..., Tensor], kernels: Kernels, device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]
) -> float:
    """The largest relative error of `work(kernels, *inputs)` and its gradients, on random inputs of these shapes."""

    def results(kernels: PlainKernels, like: Tensor) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        inputs = [torch.randn(shape, generator=generator).to(dtype).to(like).requires_grad_() for shape in shapes]
        output = work(kernels, *inputs)
        output.backward(torch.randn(output.shape, generator=generator).to(dtype).to(output))
        return [output.detach(), *map(_gradient, inputs)]

    actual = results(kernels, torch.empty(0, device=device, dtype=dtype))
    with sdpa_kernel(SDPBackend.MATH):  # so that the reference shares no kernel with a CPU's fused attention
        expected = results(PlainKernels(), torch.empty(0, dtype=torch.float64))
    return _worst(map(_relative, actual, expected))


def _gradient(leaf: Tensor) -> Tensor:
    """The gradient as the engine collects it: a kernel may have written it straight into the leaf's fp32 sum."""
    if not has_sum(leaf):
        assert leaf.grad is not None
        return leaf.grad
    if leaf.grad is not None:
        sum_of(leaf).add(leaf.grad)
    return sum_of(leaf).total


def _relative(actual: Tensor, expected: Tensor) -> float:
    return float((actual.to(expected) - expected).norm() / expected.norm())


def _worst(errors: Iterable[float]) -> float:
    return float(np.max(list(errors)))  # Python's max may drop a NaN
