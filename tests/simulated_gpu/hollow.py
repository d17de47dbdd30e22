"""Runs a large operator for its shapes alone. Memory that nothing touches takes no room, so a 7B model fits."""

import math

import torch
from torch.utils._pytree import tree_map

LARGE = 2**16
_FACTORIES = ("zeros", "new_zeros", "randn")


def is_large(value):
    return torch.is_tensor(value) and value.is_floating_point() and value.numel() >= LARGE


def can_skip(operator, arguments, leaves):
    # Even a small gradient comes from unwritten memory.
    if operator is torch.ops.aten.linalg_vector_norm.default and hasattr(leaves[0].untyped_storage(), "memory"):
        return True
    if operator.overloadpacket.__name__ in _FACTORIES:
        return math.prod(arguments[-1]) >= LARGE
    return not operator.is_view and operator.overloadpacket.__name__ != "set_" and any(map(is_large, leaves))


def run_for_shapes(operator, arguments, options):
    schema = operator._schema
    if schema.is_mutable and all(result.alias_info for result in schema.returns):
        return options.get("out", arguments[0]) if schema.returns else None
    if any(argument.name == "device" for argument in schema.arguments):
        options = options | {"device": "meta"}
    arguments, options = tree_map(_on_meta, (arguments, options))
    return tree_map(_untouched, operator(*arguments, **options))


def _on_meta(value):
    if isinstance(value, torch.Generator):
        return None
    if torch.is_tensor(value):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value


def _untouched(value):
    if not torch.is_tensor(value):
        return value
    result = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype)
    # A gradient's norm must come out finite, or the step would be skipped.
    return result if is_large(result) else result.fill_(0.01 if result.is_floating_point() else 0)
