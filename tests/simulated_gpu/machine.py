"""Puts the simulated GPU where torch, DeepSpeed and the product look for a real one."""

import contextlib
import threading
import types
from functools import partial

import torch
import torch.distributed as dist

from did_megatron import devices
from did_megatron.diagnostics import kernel_check
from did_megatron.parallel.compat import deepspeed as compat
from did_megatron.recipes import kernels
from did_megatron.training import peak_speed
from fake_flash import give_flash_attention_a_cpu_kernel
from simulated_gpu import allocator, hollow
from simulated_gpu.device import Device
from simulated_gpu.streams import Event, Stream

# For each collective, the places of the arguments that it reads, and of those that it writes.
_COLLECTIVES = {
    "all_reduce": ([0], [0]),
    "reduce": ([0], [0]),
    "all_gather": ([1], [0]),
    "all_gather_into_tensor": ([1], [0]),
    "all_to_all_single": ([1], [0]),
}


class Machine(Device):
    """A simulated H100, in use from the moment that it is made.

    Its collectives run on gloo. Given a `rank` and a `world_size`, it is instead the only real rank of that many.
    """

    def __init__(self, rank=None, world_size=None):
        super().__init__()
        self.collectives = []  # each one's name, its group's ranks, the elements and type that it sends, its stream
        self.allocator_settings = ""
        self._library = give_flash_attention_a_cpu_kernel()
        self._replace_cuda()
        self._replace_nccl(rank, world_size)
        self._replace_deepspeeds_accelerator()
        self._in_use = contextlib.ExitStack()
        self._in_use.enter_context(self.running())
        run = threading.Thread.run
        threading.Thread.run = lambda thread: self.running()(run)(thread)

    def peaks(self):
        return allocator.replay(self.allocations, "expandable_segments:True" in self.allocator_settings)

    def waits(self):
        """The causes of the main thread's waits since this was last called."""
        waits = self.order.waits
        self.order.waits = []
        return [cause for thread, cause in waits if thread == "MainThread"]

    def _replace_cuda(self):
        order = self.order
        generator = torch.Generator
        vars(torch.cuda).update(
            Stream=lambda *_, **__: Stream(order),
            Event=partial(Event, order),
            stream=order.using,
            current_stream=lambda *_: order.current,
            set_device=lambda _: None,
            current_device=lambda: 0,
            default_generators=[torch.default_generator] * 8,
            get_device_name=lambda *_: "NVIDIA H100",
            get_device_capability=lambda *_, **__: (9, 0),
            max_memory_allocated=lambda _: self.peaks().live,
            max_memory_reserved=lambda _: self.peaks().reserved,
        )
        torch._C._accelerator_setAllocatorSettings = partial(setattr, self, "allocator_settings")
        # These would send torch's own code looking for a driver, so only ours is given them.
        answers = {
            "is_available": lambda: True,
            "device_count": lambda: 8,
            "get_device_properties": lambda _: types.SimpleNamespace(total_memory=79 << 30),
        }
        devices.torch = kernels.torch = _with(torch, cuda=_with(torch.cuda, **answers))
        kernels.find_nvcc = lambda: None
        peak_speed.timed_flops = lambda *_: 1e15
        kernel_check.torch = _with(torch, Generator=lambda _: generator())

    def _replace_nccl(self, rank, world_size):
        start = dist.init_process_group
        if rank is None:
            dist.init_process_group = lambda _, **options: start("gloo", **options)
        else:
            from torch.testing._internal.distributed.fake_pg import FakeStore

            dist.init_process_group = lambda *_, **__: start(
                "fake", rank=rank, world_size=world_size, store=FakeStore()
            )
        for name in _COLLECTIVES:
            setattr(dist, name, partial(self._collective, name, getattr(dist, name)))

    def _collective(self, name, run, *arguments, **options):
        """NCCL orders a collective as a kernel of the current stream."""
        groups = [item for item in (*arguments, *options.values()) if isinstance(item, dist.ProcessGroup)]
        ranks = dist.get_process_group_ranks(groups[0] if groups else dist.group.WORLD)
        read, written = (
            torch.utils._pytree.tree_leaves([arguments[at] for at in places]) for places in _COLLECTIVES[name]
        )
        is_main_stream = self.order.current is self.order.default
        self.collectives.append((name, ranks, read[0].numel(), str(read[0].dtype), is_main_stream))
        self.launch(name, read, written)
        with self.paused():
            if dist.get_backend() != "fake":
                run(*arguments, **options)
            elif name == "all_gather":
                torch._foreach_copy_(written, read * len(written))
            elif name == "all_reduce" and not hollow.is_large(read[0]) and read[0].shape[:1] == (len(ranks),):
                read[0].copy_(read[0].sum(0))  # the table of notes, in which all ranks agree with this one

    def _replace_deepspeeds_accelerator(self):
        deepspeed = compat.import_deepspeed(torch.device("cpu"))
        accelerator = deepspeed.get_accelerator()
        accelerator.device_name = lambda index=None: "cpu" if index is None else "cuda:0"
        compat.import_deepspeed = lambda _: deepspeed


def _with(module, **changes):
    return types.SimpleNamespace(**vars(module) | changes)
