"""The parts of the acceptance test that call our code directly. Each is given the user's overrides and the device."""

import json
import os
import signal
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from did_megatron.bench.benchmark import run_benchmark
from did_megatron.console import status_after
from did_megatron.core.batch import PinnedSequences
from did_megatron.data_pipeline.sequences import Sequences
from did_megatron.devices import DTYPES, choose_device, memory_of, precision_for, supports_fp8
from did_megatron.diagnostics import kernels as errors
from did_megatron.diagnostics.parity import TOLERANCES, Reference, small_engine
from did_megatron.launchers.demo_text import sentences
from did_megatron.launchers.doctor.distributed import compare_layouts, reductions
from did_megatron.launchers.doctor.findings import MODULE, Finding, Findings, crashed, finding, skipped
from did_megatron.launchers.doctor.recipe import doctor_recipe
from did_megatron.launchers.local import Node, run_local_ranks
from did_megatron.objectives import in_blocks
from did_megatron.ops.kernels import Kernels
from did_megatron.parallel.mesh import Mesh
from did_megatron.parallel.world import Rendezvous, joined_world
from did_megatron.profiler import profiling
from did_megatron.recipes.kernels import NOT_INSTALLED, OPTIONAL, choose_kernels, import_problem
from did_megatron.recipes.schema import Recipe

MOST_RESERVED = 1.15  # times the memory in use at the peak
_LIMITS = {torch.float32: 1e-4, torch.bfloat16: 0.02}  # of one kernel's relative error
_TOY_SIZE = (
    "model.layers=2 model.width=64 model.heads=2 model.mlp_width=128 data.seq_len=128 data.assumed_vocab_size=1000 "
    "train.batch_size=8"
)


def _setting(overrides: list[str]) -> tuple[Recipe, torch.device, torch.dtype]:
    """The small run, in its device's fastest precision."""
    recipe = doctor_recipe(overrides)
    device = choose_device(recipe.run.device)
    precision = precision_for(device)
    return recipe.changed({"train.precision": precision}), device, DTYPES[precision]


def _kernels(recipe: Recipe, device: torch.device) -> Kernels:
    return choose_kernels(recipe.kernels, device, recipe.train.precision, recipe.model.head_size, in_blocks(recipe))


def _compare(what: str, limit: float, error_of: Callable[..., float], *arguments: Any) -> Finding:
    """Holds a kernel's error to a limit. A kernel that raises is reported too, so that the next can be tried."""
    try:
        error = error_of(*arguments)
    except Exception as problem:
        return crashed(problem, f"{what}: ")
    return finding(error <= limit, f"{what}: {error:.0e} from plain torch (limit {limit:.0e})")


def n_ratio(overrides: list[str]) -> Findings:
    recipe, device, _ = _setting(overrides)
    text = np.frombuffer(" ".join(sentences()).encode(), np.uint8)[: 14 * 512].reshape(14, 512).tolist()
    bodies = [*text[:7], [1] * 300, [1, 2] * 150, *text[7:]]  # repeats align in many more ways than text does
    clean = PinnedSequences.after_prompts(Sequences.of([256, *body] for body in bodies))
    yield _compare("the C++ N-ratio", 1e-4, errors.n_ratio_error, Kernels(), device, clean)
    if device.type == "cpu" or recipe.kernels.n_ratio == "cpp":
        yield skipped(f"the CUDA N-ratio: {'it needs a GPU' if device.type == 'cpu' else 'kernels.n_ratio=cpp'}")
    else:
        yield _compare("the CUDA N-ratio", 1e-4, errors.n_ratio_error, Kernels(n_ratio="cuda"), device, clean)


def attention(overrides: list[str], kernel: str) -> Findings:
    _, device, fastest = _setting(overrides)
    for dtype in dict.fromkeys([torch.float32, fastest] if kernel == "sdpa" else [fastest]):
        what = f"attention {kernel} in {str(dtype).removeprefix('torch.')}"
        if kernel != "flex":
            yield _compare(what, _LIMITS[dtype], errors.attention_error, Kernels(kernel), device, dtype)
        if kernel in ("sdpa", "flex"):
            yield _compare(
                f"{what}, in blocks", _LIMITS[dtype], errors.block_attention_error, Kernels(kernel), device, dtype
            )


def other_kernels(overrides: list[str]) -> Findings:
    recipe, device, dtype = _setting(overrides)
    eager = replace(_kernels(recipe, device), compile=False)
    for package in OPTIONAL if device.type == "cuda" else ():
        if (problem := import_problem(package)) not in (None, NOT_INSTALLED):
            yield finding(False, f"{package} is {problem}, so it was not tested")
    yield _compare("the layers' products", _LIMITS[dtype], errors.product_error, eager, device, dtype)
    yield _compare("the sparse head", _LIMITS[dtype], errors.head_error, eager, device, dtype)
    yield _compare("adaLN's sums", _LIMITS[torch.float32], errors.segment_error, eager, device)
    for maker in ("torch", "apex") if device.type == "cuda" and not import_problem("apex") else ("torch",):
        yield _compare(f"{maker}'s norms", _LIMITS[dtype], errors.norm_error, Kernels(norm=maker), device, dtype)
        variant = recipe.changed({"kernels.optimizer": maker})
        yield _compare(f"{maker}'s fused AdamW", _LIMITS[torch.float32], errors.optimizer_error, variant, device)


def compiled_step(overrides: list[str]) -> Findings:
    """Checks two whole training steps, and compiles them even on a CPU."""
    recipe, device, _ = _setting(["kernels.compile=true", *overrides])
    yield _compare_steps(recipe, device, recipe.train.precision)


def fp8(overrides: list[str]) -> Findings:
    """Checks FP8's products, and then whole steps. A CPU emulates them."""
    recipe, device, _ = _setting(overrides)
    if obstacle := _fp8_obstacle(device):
        yield skipped(obstacle)
        return
    recipe = recipe.changed({"train.precision": "bf16", "kernels.fp8": True})
    limit = 0.1  # e5m2 keeps two bits of a gradient's mantissa
    kernels = _kernels(recipe, device)
    yield _compare("the layers' products in FP8", limit, errors.product_error, kernels, device, torch.bfloat16)
    yield _compare_steps(recipe, device, "fp8")


def _fp8_obstacle(device: torch.device) -> str | None:
    """Why FP8 cannot be tried here. A torchao that is installed and broken is a failure instead."""
    if device.type == "cuda" and not supports_fp8(device):
        return "FP8 needs an Ada or Hopper GPU, or a newer one"
    return "FP8 needs torchao" if import_problem("torchao") == NOT_INSTALLED else None


def _compare_steps(recipe: Recipe, device: torch.device, precision: str) -> Finding:
    recipe = recipe.changed({"train.micro_batch_tokens": 160})
    kernels = _kernels(recipe, device)
    with joined_world(Rendezvous.alone(), device.type, recipe.parallel.timeout) as world:
        what = f"two steps in {precision} with {kernels}"
        return _compare(what, TOLERANCES[precision], Reference(recipe).error_of, recipe, kernels, world)


def two_ranks(overrides: list[str]) -> Findings:
    """Starts two ranks, which record their own findings: on two GPUs, on one if NCCL allows, or on the CPU."""
    shares_a_gpu = "run.device=cuda" in overrides and torch.cuda.device_count() == 1
    status = run_local_ranks(2, [MODULE, ".", f"{__name__}:rank", json.dumps([overrides, shares_a_gpu])], Node.only())
    if shares_a_gpu and status == status_after(signal.SIGALRM):
        yield skipped("two NCCL ranks could not share the one GPU, so no layout was tried")
    elif status:
        yield finding(False, f"the ranks ended with status {status}")


def rank(overrides: list[str], shares_a_gpu: bool) -> Findings:
    """One of the two ranks. It ends by SIGALRM if NCCL refuses the first collective, or hangs in it."""
    if shares_a_gpu:
        # NCCL refuses two ranks on one GPU of a host, so each claims a host of its own, reached over the loopback.
        os.environ |= {"NCCL_HOSTID": f"did-{os.environ['RANK']}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        os.environ |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    recipe = doctor_recipe(overrides, ranks=2)
    with joined_world(Rendezvous.from_launcher(), recipe.run.device, recipe.parallel.timeout) as world:
        signal.alarm(60)
        try:
            is_connected = world.largest(world.rank) == 1
        except dist.DistBackendError:
            traceback.print_exc()
            signal.raise_signal(signal.SIGALRM)
        signal.alarm(0)
        layouts: Any = [{}, {"tp": 2, "sequence": True}, {"zero": 3}, {"pp": 2}, {"optimizer.name": "muon"}]
        connection = finding(is_connected, f"connected over {dist.get_backend()}{', on one GPU' * shares_a_gpu}")
        for findings in ([connection], reductions(recipe, world), compare_layouts(recipe, world, layouts)):
            yield from (one for one in findings if world.is_main)


def slow_paths(overrides: list[str]) -> Findings:
    """Looks for what would slow a GPU down or fill its memory, while every result stayed right."""
    recipe, device, dtype = _setting(overrides)
    with joined_world(Rendezvous.alone(), device.type, recipe.parallel.timeout) as world:
        if device.type == "cuda":
            ratio = _reserved_over_live(device)
            yield finding(ratio <= MOST_RESERVED, f"growing tensors reserve {ratio:.2f} times their memory")
        else:
            yield skipped("the allocator: it needs a GPU")
        used = _sdpa_operators(device, dtype)
        yield finding(bool(used) and "cudnn" not in used, f"SDPA on changing shapes, which must not use cuDNN: {used}")
        for zero in (1, 2):
            odd = recipe.changed({"parallel.zero": zero, "model.style": "gpt", "model.mlp_width": 171})
            (network,) = small_engine(odd, Kernels(), Mesh.start(odd.parallel, world), world).networks
            count = sum(weight.data_ptr() % 16 > 0 for weight in network.parameters())  # as cuBLAS and Inductor need
            yield finding(not count, f"weights of odd sizes under ZeRO-{zero}: {count} are not aligned")


def _reserved_over_live(device: torch.device) -> float:
    """Each round's tensors are a little larger than the last's, so no freed block fits them unless blocks merge."""
    for mebibytes in range(100, 140, 4):
        tensors = [torch.empty(mebibytes << 20, dtype=torch.uint8, device=device) for _ in range(4)]
        tensors.clear()
    return torch.cuda.max_memory_reserved(device) / torch.cuda.max_memory_allocated(device)


def _sdpa_operators(device: torch.device, dtype: torch.dtype) -> str:
    """The operators that SDPA chooses with a mask and without one."""
    x = torch.ones(2, 4, 20, 64, device=device, dtype=dtype)
    mask = torch.ones(2, 1, 1, 20, device=device, dtype=torch.bool)
    with profiling(device) as profile:
        Kernels().sdpa(x, x, x, None, causal=True)
        Kernels().sdpa(x, x, x, mask)
    names = {event.name for event in profile.trace.events() if event.name.startswith("aten::_scaled_dot_product")}
    return ", ".join(sorted(names))


def time_row(overrides: list[str], gib: int, command: str, sides: list[str], trace: str | None) -> Findings:
    """Times and profiles a row of the GPU table. `command` has the benchmark, recipe, batch size and other keys."""
    what, recipe, batch_size, *keys = command.split()
    _, device, _ = _setting(overrides)
    on_gpu = device.type == "cuda"
    if on_gpu and memory_of(device) < gib * 2**30:
        yield skipped(f"it needs a GPU with {gib} GiB")
        return
    if "kernels.fp8=true" in keys and (obstacle := _fp8_obstacle(device)):
        yield skipped(obstacle)
        return
    keys = [*overrides, f"train.batch_size={batch_size}", *keys, *([] if on_gpu else _TOY_SIZE.split())]
    metrics = run_benchmark(what, recipe, keys, sides, 3, 64 if on_gpu else 8, profiles=True, trace=trace)
    milliseconds = 1000 * metrics["sides"]["ours"]["seconds"]
    yield finding(True, f"{milliseconds:,.1f} ms{'' if on_gpu else ', at a small size'}", metrics)
    if on_gpu and what == "train" and sides == ["ours"]:  # another side's memory would count too
        live = torch.cuda.max_memory_allocated(device) / 2**30
        reserved = torch.cuda.max_memory_reserved(device) / 2**30
        yield finding(reserved <= MOST_RESERVED * live, f"{reserved:.1f} GiB are reserved for {live:.1f} in use")
