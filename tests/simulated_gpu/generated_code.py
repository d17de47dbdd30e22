"""Runs the code that Inductor generates for an H100 on the simulated GPU, with its own allocations and kernels."""

import contextlib
import functools
import re

import torch

from fake_gpu import generate_code_for_an_h100
from simulated_gpu.device import GPU


def run_generated_code(machine, rewrite=str):
    """From now on a compiled function runs its H100 code, after `rewrite`. Returns the list of that code."""
    compile = torch.compile
    torch.compile = lambda function, **options: machine.paused()(compile(function, **options))
    torch._functorch.config.force_non_lazy_backward_lowering = True  # while the simulation is paused
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    torch.cuda._DeviceGuard = lambda _: contextlib.nullcontext()
    return generate_code_for_an_h100(lambda code: _load(machine, rewrite(code)))


def _load(machine, code):
    names = {"kernel": functools.partial(_Kernel, machine)}
    exec(code.replace("async_compile.triton(", "kernel(").replace("async_compile.wait(globals())", ""), names)
    names["empty_strided_cuda"] = lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype, device=GPU)

    def call(inputs):
        with machine.paused():
            machine.check_aligned("a compiled graph", filter(torch.is_tensor, inputs))
            with machine.running():
                return names["call"](inputs)

    call._boxed_call = True
    return call


class _Kernel:
    def __init__(self, machine, name, source, **_):
        self.machine = machine
        self.name = name
        self.source = source
        self.parameters = re.search(rf"def {name}\((.*)\):", source)[1].split(", ")

    def run(self, *arguments, **_):
        tensors = [pair for pair in zip(self.parameters, arguments, strict=False) if torch.is_tensor(pair[1])]
        read = [tensor for _, tensor in tensors]
        self.machine.launch(self.name, read, [tensor for name, tensor in tensors if not name.startswith("in_ptr")])
        if not self.machine.is_hollow:
            with self.machine.paused():
                self._interpreted(*arguments)

    @functools.cached_property
    def _interpreted(self):
        from simulated_gpu.interpreter import interpreted

        return interpreted(self.name, self.source)
