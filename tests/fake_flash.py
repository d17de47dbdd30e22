"""Packed attention in plain torch, and behind the interfaces of FlashAttention."""

import itertools
import sys
import types
from pathlib import Path

import torch

FLASH_ATTN = Path(__file__).parents[1] / ".venv-gpu/flash-attn"  # `make rehearse` installs it


def _probabilities(q, k, causal):
    later = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).triu(1) & causal
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(later, -torch.inf).softmax(-1)


def _for_each_query(query, *shared):
    return (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in shared)


def plain_attention(query, key, value, offsets, causal=False):
    outputs, (key, value) = [], _for_each_query(query, key, value)
    for start, end in itertools.pairwise(offsets.tolist()):
        q, k, v = (x[start:end].transpose(0, 1) for x in (query, key, value))
        outputs.append((_probabilities(q, k, causal) @ v).transpose(0, 1))
    return torch.cat(outputs)


def _plain_gradients(upstream, query, key, value, offsets, causal):
    gradients, groups = query.new_empty(3, *query.shape), key.shape[1]
    key, value = _for_each_query(query, key, value)
    for start, end in itertools.pairwise(offsets.tolist()):
        q, k, v, g = (x[start:end].transpose(0, 1) for x in (query, key, value, upstream))
        scale = q.shape[-1] ** -0.5
        p, dp = _probabilities(q, k, causal), g @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * scale
        gradients[:, start:end] = torch.stack([ds @ k, ds.mT @ q, p.mT @ g]).transpose(1, 2)
    return gradients[0].clone(), *(shared.unflatten(1, (groups, -1)).sum(2) for shared in gradients[1:])


def stand_in_for_flash_attention_4():
    """With the arguments and results of flash-attn-4 4.0.0b43."""

    def forward(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, return_lse):
        assert cu_seqlens_q.diff().max() <= max_seqlen_q
        return plain_attention(q, k, v, cu_seqlens_q, causal), torch.ones(q.shape[1], len(q)), None, None, None

    def backward(q, k, v, out, dout, lse, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
        torch.testing.assert_close(out, plain_attention(q, k, v, cu_seqlens_q, causal))
        assert (lse == 1).all()
        return _plain_gradients(dout, q, k, v, cu_seqlens_q, causal)

    sys.modules["flash_attn.cute.interface"] = types.SimpleNamespace(_flash_attn_fwd=forward, _flash_attn_bwd=backward)


def stand_in_for_flash_attns_cuda_kernels():
    """flash-attn 2's real Python, with its operators and their autograd function, over kernels in plain torch."""

    def forward(q, k, v, _, offsets, *options):
        longest, causal = options[5], options[10]
        assert offsets.diff().max() <= longest
        lse, state = torch.zeros(q.shape[1], len(q)), torch.zeros(2, dtype=torch.int64)
        return plain_attention(q, k, v, offsets, causal).contiguous(), lse, q.new_empty(0), state

    def backward(upstream, q, k, v, output, lse, dq, dk, dv, offsets, *options):
        for target, gradient in zip(
            (dq, dk, dv), _plain_gradients(upstream, q, k, v, offsets, options[7]), strict=True
        ):
            target.copy_(gradient)
        return dq, dk, dv, torch.zeros(q.shape[1], len(q) + 128 * (len(offsets) - 1))

    sys.modules["flash_attn_2_cuda"] = types.SimpleNamespace(varlen_fwd=forward, varlen_bwd=backward)
    sys.path.append(str(FLASH_ATTN))
    from flash_attn import flash_attn_interface

    for operator in (flash_attn_interface._flash_attn_varlen_forward, flash_attn_interface._flash_attn_varlen_backward):
        operator.register_kernel("cpu", operator._init_fn)
    return sys.modules["flash_attn_2_cuda"]


def give_flash_attention_a_cpu_kernel():
    """So that PyTorch's real packed-attention wrapper, and a graph compiled through it, run without a GPU."""

    def forward(query, key, value, offsets, _, max_length, *options, **named):
        assert offsets.dtype == torch.int32
        assert offsets.diff().max() <= max_length
        unused = torch.zeros(2, dtype=torch.uint64)
        lse = torch.zeros(query.shape[1], len(query))
        return plain_attention(query, key, value, offsets, options[2]).contiguous(), lse, unused, unused, torch.empty(0)

    def backward(upstream, query, key, value, output, lse, offsets, *options, **named):
        return _plain_gradients(upstream, query, key, value, offsets, options[4])

    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", forward, "CPU")
    library.impl("_flash_attention_backward", backward, "CPU")
    return library
