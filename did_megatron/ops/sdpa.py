"""Packed attention on PyTorch's `scaled_dot_product_attention`, which runs on any device and in any precision."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from did_megatron.ops.packing import Packing


def group_by_length(packing: Packing) -> list[Tensor]:
    """Lays a pack out as a few rectangles, each holding sequences of nearly one length.

    One call a sequence would be all overhead for short ones, and one rectangle would be half padding.
    """
    lengths, order = packing.lengths.sort(descending=True, stable=True)
    starts = (packing.lengths.cumsum(0) - packing.lengths)[order]
    masks, tokens = [], []
    first = 0
    while first < len(lengths):
        longest = int(lengths[first])
        end = int((lengths >= longest - longest // 8 - 12).sum())
        places, own = torch.arange(longest), lengths[first:end, None]
        masks.append(places < own)
        # Spare slots repeat the sequence's own last token, so nothing leaks in from a neighbour, not even a NaN.
        tokens.append((starts[first:end, None] + places.minimum(own - 1)).flatten())
        first = end
    token_of_slot, is_real = torch.cat(tokens), torch.cat([mask.flatten() for mask in masks])
    real_slots = is_real.nonzero().squeeze(1)
    slot_of_token = torch.empty_like(real_slots)
    slot_of_token[token_of_slot[real_slots]] = real_slots
    device = packing.cu_seqlens.device
    shapes = torch.tensor([size for mask in masks for size in mask.shape])  # stays on the host
    return [shapes, *(tensor.to(device) for tensor in (is_real, token_of_slot, slot_of_token))]


def attend(groups: list[Tensor], causal: bool, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return (_operator if torch.compiler.is_compiling() else _attend_by_group)(query, key, value, groups, causal)


def _attend_by_group(query: Tensor, key: Tensor, value: Tensor, groups: list[Tensor], causal: bool) -> Tensor:
    shapes, is_real, token_of_slot, slot_of_token = groups
    counts, lengths = shapes.view(-1, 2).T
    sizes = (counts * lengths).tolist()
    split = [tensor.index_select(0, token_of_slot).split(sizes) for tensor in (query, key, value)]
    outputs = []
    for count, mask, *parts in zip(counts.tolist(), is_real.split(sizes), *split, strict=True):
        q, k, v = (part.unflatten(0, (count, -1)).transpose(1, 2) for part in parts)
        # Spare slots come last, so causal attention needs no mask for them.
        pattern = {"is_causal": True} if causal else {"attn_mask": mask.view(count, 1, 1, -1)}
        output = F.scaled_dot_product_attention(q, k, v, **pattern)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, slot_of_token)


# The rectangles differ from pack to pack, so a compiled graph holds an operator that hides them.
_operator = torch.library.custom_op("did::sdpa", _attend_by_group, mutates_args=())


@torch.library.custom_op("did::sdpa_backward", mutates_args=())
def _gradients(
    upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, groups: list[Tensor], causal: bool
) -> list[Tensor]:
    # An operator's body runs with autograd switched off, at a deeper level than `enable_grad` reaches.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        query, key, value = inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
        return list(torch.autograd.grad(_attend_by_group(query, key, value, groups, causal), inputs, upstream))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3], *inputs[3])
    ctx.causal = inputs[4]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    query, key, value, *groups = ctx.saved_tensors
    return *_gradients(upstream, query, key, value, groups, ctx.causal), [None] * len(groups), None


_operator.register_fake(lambda query, *_: query.new_empty(query.shape))
_operator.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(lambda upstream, *_: [upstream.new_empty(upstream.shape) for _ in range(3)])
