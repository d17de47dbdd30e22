"""`torch.compile` for work whose size differs from pack to pack."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_OPTIONS: dict[str, Any] = {
    # Otherwise a norm's two reductions are fused on a GPU only above a size, and compiled again on its other side.
    "triton.mix_order_reduction_non_strict_mode": True,
    # At 30, the default, one of adaLN's gradients is stored for each token before it is summed.
    "realize_opcount_threshold": 60,
}


@functools.cache
def compiled_for_any_size(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function into one graph for any first dimension, from 2 up, of its positional tensors."""
    compiled = torch.compile(function, dynamic=False, options=_OPTIONS)

    def run(*sized: Any, **constant: Any) -> Any:
        # A pack's attention is a partial. Its tensors are marked here, so that eager code never imports dynamo.
        bound = [leaf.args for leaf in tree_leaves(sized) if isinstance(leaf, functools.partial)]
        for tensor in tree_leaves((sized, bound)):
            if isinstance(tensor, Tensor):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*sized, **constant)

    return run
