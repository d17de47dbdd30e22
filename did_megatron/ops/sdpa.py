"""Packed attention on PyTorch's `scaled_dot_product_attention`, which runs on any device and in any precision."""

from typing import Any

import torch
from torch import Tensor

from did_megatron.core.batch import Packing, upload
from did_megatron.core.plain_kernels import PlainKernels
from did_megatron.ops.products import widened

_LONG = 256  # from this mean length on, a call for each sequence costs less than moving the tokens


def widened_sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    """SDPA, in fp32 on a CPU that has no bf16 instructions."""
    return PlainKernels().sdpa(widened(query), widened(key), widened(value), mask, causal).to(query.dtype)


def group_by_length(packing: Packing) -> list[Tensor]:
    """Lays a pack out as a few rectangles, each holding sequences of nearly one length.

    A call for each sequence would be all overhead for short ones. A single rectangle would be half padding.
    In a pack of long sequences each is a rectangle by itself, and no token moves.
    """
    is_in_place = len(packing.sequence) >= _LONG * len(packing.lengths)
    order = torch.arange(len(packing.lengths)) if is_in_place else packing.lengths.argsort(descending=True, stable=True)
    lengths = packing.lengths[order]
    starts = (packing.lengths.cumsum(0) - packing.lengths)[order]
    masks = []
    tokens = []
    first = 0
    while first < len(lengths):
        longest = int(lengths[first])
        end = first + 1 if is_in_place else int((lengths >= longest - longest // 8 - 12).sum())
        places = torch.arange(longest)
        own = lengths[first:end, None]
        masks.append(places < own)
        # Spare slots repeat the sequence's own last token, so nothing leaks in from a neighbour, not even a NaN.
        tokens.append((starts[first:end, None] + places.minimum(own - 1)).flatten())
        first = end
    token_of_slot = torch.cat(tokens)
    is_real = torch.cat([mask.flatten() for mask in masks])
    real_slots = is_real.nonzero().squeeze(1)
    slot_of_token = torch.empty_like(real_slots)
    slot_of_token[token_of_slot[real_slots]] = real_slots
    device = packing.cu_seqlens.device
    # Each rectangle's sequences, its length, and whether it has spare slots. These stay on the host.
    shapes = torch.tensor([is_in_place, *(number for mask in masks for number in (*mask.shape, not mask.all()))])
    return [shapes, *(upload(tensor, device) for tensor in (is_real, token_of_slot, slot_of_token))]


def attend(groups: list[Tensor], causal: bool, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (_operator if torch.compiler.is_compiling() else _attend_by_group)(query, key, value, groups, causal)


def _attend_by_group(query: Tensor, key: Tensor, value: Tensor, groups: list[Tensor], causal: bool) -> Tensor:
    shapes, is_real, token_of_slot, slot_of_token = groups
    is_in_place = bool(shapes[0])
    counts, lengths, padded = shapes[1:].view(-1, 3).T
    sizes = (counts * lengths).tolist()
    split = [(x if is_in_place else x.index_select(0, token_of_slot)).split(sizes) for x in (query, key, value)]
    outputs = []
    for count, is_padded, mask, *parts in zip(
        counts.tolist(), padded.tolist(), is_real.split(sizes), *split, strict=True
    ):
        q, k, v = (part.unflatten(0, (count, -1)).transpose(1, 2) for part in parts)
        # Spare slots come last, so causal attention needs no mask for them.
        output = widened_sdpa(q, k, v, mask.view(count, 1, 1, -1) if is_padded and not causal else None, causal)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    slots = torch.cat(outputs)
    return slots if is_in_place else slots.index_select(0, slot_of_token)


# The rectangles differ from pack to pack, so a compiled graph holds an operator that hides them.
_operator = torch.library.custom_op("did::sdpa", _attend_by_group, mutates_args=())


@torch.library.custom_op("did::sdpa_backward", mutates_args=())
def _gradients(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, groups: list[Tensor], causal: bool
) -> list[Tensor]:
    # An operator's body runs with autograd switched off, at a deeper level than `enable_grad` reaches.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        query, key, value = inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
        gradients = torch.autograd.grad(_attend_by_group(query, key, value, groups, causal), inputs, upstream)
    return [gradient.contiguous() for gradient in gradients]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3], *inputs[3])
    ctx.causal = inputs[4]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    query, key, value, *groups = ctx.saved_tensors
    return *_gradients(upstream, query, key, value, groups, ctx.causal), [None] * len(groups), None


_operator.register_fake(lambda query, *_: query.new_empty(query.shape))
_operator.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(lambda _, *inputs: [tensor.new_empty(tensor.shape) for tensor in inputs[:3]])
