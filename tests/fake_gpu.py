"""Inductor's code for an H100, and Triton's binaries of it, with no driver.

All of this sets private switches of torch 2.11, for good. So it belongs in a forked process.
"""

import copy
import functools
import re
import types

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import codecache, compile_fx, config, scheduler
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.virtualized import V
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

GPU = torch.device("cuda", 0)
H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block_optin=232448,
)


def replace_tensors(network, replace):
    for module in network.modules():
        for held in (module._parameters, module._buffers):
            held |= {name: replace(tensor) for name, tensor in held.items() if tensor is not None}
    return network


def generate_code_for_an_h100(load=None):
    """From now on, graphs traced on a CPU are lowered for the GPU, guards and all. Returns the list of their code.

    The traced graph is what runs, unless `load` makes a function of the code.
    """
    config.force_disable_caches = True
    config.compile_threads = 1
    config.use_static_triton_launcher = False
    torch.cuda.get_device_properties = lambda *_, **__: H100
    torch.cuda.get_device_capability = lambda *_, **__: (H100.major, H100.minor)
    CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = lambda *_, **__: H100
    CudaInterface.get_compute_capability = lambda *_, **__: 10 * H100.major + H100.minor
    scheduler.has_triton = lambda: True
    torch.utils._triton.triton_hash_with_backend = lambda: "no driver"
    generated = []

    def lower(traced, inputs, **kind):
        generated.append(_cuda_code(traced, inputs, kind.get("is_backward", False), kind.get("is_inference", False)))
        return load(generated[-1]) if load else make_boxed_func(traced.forward)

    compile_fx.compile_fx = functools.partial(compile_fx.compile_fx, inner_compile=lower)
    return generated


def trace_flex_attention_as_on_a_gpu():
    """On a CPU it refuses gradients, and leaves out the log-sum-exp that the backward pass needs."""
    from torch.nn.attention import flex_attention

    for_its_device = flex_attention._apply_kernel_options

    def for_a_gpu(*arguments):
        options = for_its_device(*arguments)
        options["OUTPUT_LOGSUMEXP"] = torch.is_grad_enabled()
        return options

    flex_attention._validate_device = lambda *_: None
    flex_attention._apply_kernel_options = for_a_gpu


def _cuda_code(traced, inputs, is_backward, is_inference):
    mode = torch._guards.detect_fake_mode(inputs)
    moved = torch.fx.GraphModule(traced, copy.deepcopy(traced.graph))
    for node in moved.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda item: GPU if isinstance(item, torch.device) else item
        )
    moved.recompile()
    with mode, torch.no_grad():
        inputs = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=GPU) if torch.is_tensor(x) else x
            for x in (node.meta["val"] for node in traced.graph.find_nodes(op="placeholder"))
        ]
        FakeTensorProp(moved, mode=mode).propagate_dont_convert_inputs(*inputs)
    compile_fx.record_original_output_strides(moved)
    with V.set_fake_mode(mode), DebugContext(), torch._dispatch.python.enable_python_dispatcher():
        compile_fx.view_to_reshape(moved)
        compile_fx._recursive_post_grad_passes(moved, is_inference=is_inference)
        lowering = GraphLowering(moved, inputs, mode.shape_env, is_backward=is_backward, is_inference=is_inference)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            return lowering.codegen()[0].value


def compiled_kernels(code):
    """Triton's binary of each kernel, with the first block sizes that Inductor would try."""
    triton_helpers.set_driver_to_gpu = lambda: None
    for name, source in re.findall(r"async_compile.triton\('(\w+)', '''(.*?)''', device_str", code, re.DOTALL):
        kernel = getattr(codecache.PyCodeCache.load(source), name)
        yield kernel._precompile_config(kernel.configs[0]).kernel
