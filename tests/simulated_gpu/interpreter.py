"""Runs one of Inductor's Triton kernels under Triton's own interpreter, with what that lacks filled in."""

import functools
import math
import types

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor import codecache
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import GridExpr
from triton.runtime import interpreter

_TYPES = {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
_PATCHED = set()  # the modules whose helpers the running kernel has called
_MOST_ELEMENTS = 2**16  # of a block. The interpreter is slow for each block, and quick within one.


def interpreted(name, source):
    """The kernel as a function of its arguments, with Inductor's first configuration and more rows to a block."""
    triton_helpers.set_driver_to_gpu = lambda: None
    module = codecache.PyCodeCache.load(source)
    module.libdevice = triton_helpers.libdevice = _LIBDEVICE
    kernel = getattr(module, name)
    function = interpreter.InterpretedFunction(kernel.fn.fn)
    sizes = dict(kernel.configs[0].kwargs)
    if "RSPLIT_SIZE" in kernel.inductor_meta:
        sizes |= {"RSPLIT_SIZE": kernel.inductor_meta["RSPLIT_SIZE"], "NUM_STAGES": 1}

    def run(*arguments):
        _PATCHED.clear()
        named = dict(zip(function.arg_names, arguments, strict=False))
        if kernel.inductor_meta["grid_type"] == "Grid1D":
            row = sizes.get("R0_BLOCK", kernel.size_hints.get("r0_", 1))
            block = max(1, min(_MOST_ELEMENTS // row, triton.next_power_of_2(named["xnumel"])))
            sizes["XBLOCK"] = block if "xmask = xindex < xnumel" in source else math.gcd(block, named["xnumel"])
        if kernel.inductor_meta["grid_type"] == "FixedGrid":  # a template, such as FlexAttention's, is given its grid
            grid, arguments = arguments[-3:], arguments[:-3]
        else:
            grid = GridExpr.from_meta(kernel.inductor_meta, sizes).eval_slow(named)
        with np.errstate(all="ignore"):  # masked lanes compute on anything
            function[grid](*arguments, **{key: sizes[key] for key in sizes.keys() & function.arg_names})

    return run


def _elementwise(function):
    def run(x):
        values = function(torch.from_numpy(np.array(x.handle.data))).numpy()
        return tl.core.tensor(interpreter.TensorHandle(values, x.handle.dtype), x.type)

    return run


_LIBDEVICE = types.SimpleNamespace(
    **{name: _elementwise(getattr(torch, name)) for name in ("erf", "exp", "log", "rsqrt", "sqrt", "tanh")}
)


def _cast(builder, source, target, *_):
    """The interpreter's own truncates bf16, and reads it as an integer in most casts."""
    before = source.dtype.scalar
    after = target.scalar
    if before not in _TYPES and after not in _TYPES:
        return interpreter.TensorHandle(source.data.astype(interpreter._get_np_dtype(target)), after)
    values = torch.from_numpy(np.array(source.data))
    values = values.view(_TYPES[before]).float() if before in _TYPES else values
    if after in _TYPES:
        values = values.to(_TYPES[after]).view(torch.uint16 if after == tl.bfloat16 else torch.uint8)
    return interpreter.TensorHandle(values.numpy().astype(interpreter._get_np_dtype(target)), after)


def _dot(builder, first, second, *others, dot=interpreter.InterpreterBuilder.create_dot):
    """The interpreter's own multiplies the bits of bf16 as integers."""
    return dot(builder, _cast(builder, first, tl.float32), _cast(builder, second, tl.float32), *others)


def _reduce_by_halves(reduction, operands):
    """The interpreter's own calls the combining function for each element."""
    operands, axis = reduction.unravel(operands, reduction.axis)
    types_of = [operand.dtype for operand in operands]
    arrays = [operand.handle.data for operand in operands]
    while arrays[0].shape[axis] > 1:
        halves = zip(*(np.split(array, 2, axis) for array in arrays), strict=True)
        tensors = [
            reduction.to_tensor(part, dtype) for half in halves for part, dtype in zip(half, types_of, strict=True)
        ]
        results = reduction.combine_fn.fn(*tensors)
        arrays = [result.handle.data for result in (results if isinstance(results, tuple) else [results])]
    arrays = arrays if reduction.keep_dims else [array.squeeze(axis) for array in arrays]
    return [reduction.to_tensor(array, dtype) for array, dtype in zip(arrays, types_of, strict=True)]


def _call_helper(helper, *arguments, **options):
    """Triton's and Inductor's helpers were decorated for the compiler. Preparing a module for each call is slow."""
    if helper.fn.__module__ not in _PATCHED:
        _PATCHED.add(helper.fn.__module__)
        interpreter._patch_lang(helper.fn)
    return _rewritten(helper.fn)(*arguments, **options)


@functools.cache
def _rewritten(function):
    return interpreter.InterpretedFunction(function).rewrite()


def _patch_tensors(tensor, scope, patch=interpreter._patch_lang_tensor):
    """The interpreter's own `__index__` needs a NumPy older than 2.4."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


interpreter._patch_lang_tensor = _patch_tensors
interpreter.InterpreterBuilder.cast_impl = interpreter.InterpreterBuilder.create_fp_to_fp = _cast
interpreter.InterpreterBuilder.create_dot = _dot
interpreter.ReduceOps.generic_reduce = _reduce_by_halves
triton.JITFunction.__call__ = _call_helper
