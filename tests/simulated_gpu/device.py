"""Tensors that say they are on a GPU. Their values are on the CPU, and a mark on their storage tells them apart."""

import contextlib
import itertools
import threading
import weakref

import torch
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from simulated_gpu import hollow
from simulated_gpu.streams import Memory, StreamOrder

GPU = torch.device("cuda", 0)
aten = torch.ops.aten
_INDEXING = (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)
_PRODUCTS = (aten.mm, aten.addmm, aten.addmm_, aten._scaled_mm)


def memory_of(value):
    """A tensor's allocation on the GPU, or None if it is on the host."""
    with torch._C.DisableTorchFunction():
        return getattr(value.untyped_storage(), "memory", None) if torch.is_tensor(value) else None


def _is_gpu(device):
    return isinstance(device, int) or (device is not None and torch.device(device).type == "cuda")


class Device:
    """What the simulation has seen. While it `is_hollow`, large operators leave their results unwritten."""

    def __init__(self):
        self.order = StreamOrder()
        self.is_hollow = False
        self.allocations = []  # as `allocator.replay` takes them
        self.slow_paths = []
        self._keys = itertools.count()
        self._local = threading.local()

    @contextlib.contextmanager
    def running(self):
        """Simulates this thread's calls."""
        with _Calls(self), _Operators(self):
            yield

    @contextlib.contextmanager
    def paused(self):
        with _disable_current_modes(), contextlib.ExitStack() as stack:
            while torch._C._len_torch_function_stack():
                stack.enter_context(torch.overrides._pop_mode_temporarily())
            yield

    @property
    def makes_on_gpu(self):
        return getattr(self._local, "on_gpu", False)

    @contextlib.contextmanager
    def making(self, on_gpu):
        """Says where the tensors are that a call makes. Below Python, nothing knows."""
        before = self.makes_on_gpu
        self._local.on_gpu = on_gpu
        try:
            yield
        finally:
            self._local.on_gpu = before

    def allocate(self, storage):
        key = next(self._keys)
        memory = Memory(self.order.current)
        storage.memory = memory
        self.allocations.append((key, id(memory.owner), storage.nbytes()))
        weakref.finalize(storage, self._free, key, memory).atexit = False

    def _free(self, key, memory):
        self.allocations.append((key, None, 0))
        self.order.free(memory)

    def launch(self, name, read, written):
        accesses = []
        with torch._C.DisableTorchFunction():
            for writes, tensors in ((False, read), (True, written)):
                for tensor in filter(memory_of, tensors):
                    first = tensor.storage_offset()
                    end = (
                        first
                        + 1
                        + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
                    )
                    accesses.append((memory_of(tensor), first * tensor.itemsize, end * tensor.itemsize, writes))
        self.order.launch(name, accesses)

    def wait(self, cause):
        self.order.wait_for(self.order.current, cause)

    def check_aligned(self, name, tensors):
        if any(tensor.storage_offset() * tensor.itemsize % 16 for tensor in tensors):
            self.slow_paths.append(f"{name} has an operand that is not aligned")


class _Calls(TorchFunctionMode):
    """Answers Python's questions about devices, and turns each device that it names into the CPU."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, _types, arguments=(), options=None):
        options = dict(options or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
            asked = getattr(function.__self__, "__name__", "")
            return answers[asked] if asked in answers and memory_of(arguments[0]) else function(*arguments)
        if name in ("to", "cpu"):
            return self._move(arguments[0], *(arguments[1:] if name == "to" else ["cpu"]), **options)
        if name in ("tensor", "as_tensor") and _is_gpu(options.get("device")):
            return self._move(function(*arguments, **options | {"device": None}), GPU)
        if name == "pin_memory" or options.pop("pin_memory", False):
            result = arguments[0].clone() if name == "pin_memory" else function(*arguments, **options)
            result.untyped_storage().is_pinned_memory = True
            return result
        if name == "backward":
            return self._backward(*arguments, **options)
        on_gpu = any(map(memory_of, tree_leaves((arguments, options))))
        if options.get("device") is not None and torch.device(options["device"] or 0).type != "meta":
            on_gpu = _is_gpu(options["device"])
            options["device"] = "cpu"
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if on_gpu and name == "tolist":
            self.device.wait(name)
        if on_gpu and name == "scaled_dot_product_attention" and torch.backends.cuda.cudnn_sdp_enabled():
            self.device.slow_paths.append("SDPA may choose cuDNN")
        if (qualified := getattr(function, "_name", "")) in ("did::product", "did::linear_backward"):
            with self:  # so that the kernels inside it are seen
                return OPDEFS[qualified]._init_fn(*arguments, **options)
        with self.device.making(on_gpu):
            return function(*arguments, **options)

    def _move(self, tensor, *arguments, copy=False, **options):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
        on_gpu = bool(memory_of(tensor)) if device is None else _is_gpu(device)
        if arguments and torch.is_tensor(arguments[0]):
            on_gpu = bool(memory_of(arguments[0]))
        copy = copy or on_gpu != bool(memory_of(tensor))
        with self.device.making(on_gpu):
            return tensor.to(dtype or tensor.dtype, non_blocking, copy, memory_format=layout or torch.preserve_format)

    def _backward(self, outputs, gradient=None, grad_tensors=None, **_):
        """Runs autograd's engine directly, since its wrapper would leave this mode off for the whole pass."""
        (output,) = tree_leaves(outputs)
        (upstream,) = tree_leaves([grad_tensors if gradient is None else gradient])
        with self.device.making(bool(memory_of(output))), self:
            upstream = torch.ones_like(output) if upstream is None else upstream
            torch.autograd.graph._engine_run_backward(
                (output,), (upstream,), False, False, (), allow_unreachable=True, accumulate_grad=True
            )


class _Operators(TorchDispatchMode):
    """Treats each operator on the GPU's tensors as a kernel on the current stream."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        with torch._C.DisableTorchFunction():
            return self._run(operator, arguments, options or {})

    def _run(self, operator, arguments, options):
        device = self.device
        given = [item for item in tree_leaves((arguments, options)) if torch.is_tensor(item)]
        if device.is_hollow and hollow.can_skip(operator, arguments, given):
            result = hollow.run_for_shapes(operator, arguments, options)
        elif operator is aten.addmm.dtype_out:  # a CPU has no such kernel
            total, left, right, dtype = arguments
            result = torch.addmm(total, left.to(dtype), right.to(dtype), **options)
        else:
            result = operator(*arguments, **options)
        if operator.is_view or not (device.makes_on_gpu or any(map(memory_of, given))):
            return result

        known = {id(tensor.untyped_storage()) for tensor in given}
        made = [
            item for item in tree_leaves(result) if torch.is_tensor(item) and id(item.untyped_storage()) not in known
        ]
        for tensor in made if device.makes_on_gpu else ():
            if not memory_of(tensor):
                device.allocate(tensor.untyped_storage())
        values = dict(zip((one.name for one in operator._schema.arguments), arguments, strict=False)) | options
        changed = [
            values.get(one.name) for one in operator._schema.arguments if one.alias_info and one.alias_info.is_write
        ]
        is_factory = operator.overloadpacket.__name__.startswith("new_") or str(operator).endswith("_like.default")
        device.launch(str(operator), [] if is_factory else given, made + tree_leaves(changed))
        if operator.overloadpacket in _PRODUCTS:
            device.check_aligned(str(operator), [tensor for tensor in given if min(tensor.shape, default=0) >= 8])
        if not is_factory and _makes_the_host_wait(operator, values, given, result):
            device.wait(str(operator))
        return result


def _makes_the_host_wait(operator, values, given, result):
    on_host = [tensor for tensor in given if not memory_of(tensor)]
    if operator.overloadpacket in (aten.copy_, aten._to_copy):
        hosts = [tensor for tensor in (given[-1], result) if not memory_of(tensor)]
        is_pinned = any(hasattr(tensor.untyped_storage(), "is_pinned_memory") for tensor in hosts)
        return bool(hosts) and not (is_pinned and values.get("non_blocking"))
    if operator.overloadpacket in _INDEXING and memory_of(values["self"]):
        # Indices or a number from the host are copied over, and a mask is counted.
        return bool(on_host) or any(index is not None and index.dtype == torch.bool for index in values["indices"])
    if operator.namespace == "aten" and any(tensor.dim() for tensor in on_host):
        raise RuntimeError(f"{operator} expected all tensors to be on the same device, but found cuda:0 and cpu")
    is_sized_by_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
    return bool(is_sized_by_values) and values.get("output_size") is None
