"""Chooses a run's kernels from its `kernels` keys. A kernel that was asked for and is missing is an error."""

import importlib

import torch

from did_megatron.devices import supports_bf16, supports_fp8
from did_megatron.errors import InputError
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.n_ratio_library import find_nvcc
from did_megatron.recipes.schema import KernelSettings

HOW_TO_GET = {
    "nvcc": "install the CUDA toolkit, or point CUDA_HOME at it",
    "flash-attn": "pip install flash-attn --no-build-isolation",
    "flash-attn-3": "build the folder `hopper` of github.com/Dao-AILab/flash-attention",
    "flash-attn-4": "pip install --pre flash-attn-4",
    "apex": "build github.com/NVIDIA/apex with its CUDA extensions (the `apex` on PyPI is an unrelated package)",
    "torchao": "pip install '.[fp8]' in did-megatron's folder",
}
_MODULES = {
    "flash-attn": ["flash_attn.flash_attn_interface"],  # version 4 installs into the same package
    "flash-attn-3": ["flash_attn_interface"],
    "flash-attn-4": ["flash_attn.cute.interface"],
    "apex": ["apex.optimizers", "amp_C", "fused_layer_norm_cuda"],
    "torchao": ["did_megatron.ops.fp8"],
}
OPTIONAL = tuple(_MODULES)
NOT_INSTALLED = "not installed"
_GENERATIONS = {"flash-attn-3": {9: "Hopper"}, "flash-attn-4": {9: "Hopper", 10: "Blackwell"}}


def import_problem(package: str) -> str | None:
    """Why an optional package cannot be used, or None if it can."""
    try:
        for module in _MODULES[package]:
            importlib.import_module(module)
    except ModuleNotFoundError:
        return NOT_INSTALLED
    except Exception as error:  # a library that was built for another torch raises all kinds
        return f"installed, but fails to import ({error})"
    return None


def _suits(kernel: str, device: torch.device) -> bool:
    return kernel not in _GENERATIONS or torch.cuda.get_device_capability(device)[0] in _GENERATIONS[kernel]


def attention_kernels(device: torch.device) -> list[str]:
    """The attention kernels that are installed and run on the device."""
    if not supports_bf16(device):
        return ["sdpa"]
    packages = (name for name in _MODULES if name.startswith("flash-attn") and _suits(name, device))
    return ["sdpa", "torch-flash", "flex", *(name for name in packages if not import_problem(name))]


def choose_kernels(
    wanted: KernelSettings, device: torch.device, precision: str, head_size: int, in_blocks: bool = False
) -> Kernels:
    on_gpu = device.type == "cuda"
    if on_gpu and precision == "bf16" and not supports_bf16(device):
        raise InputError("train.precision=bf16 needs an Ampere GPU or newer: set train.precision=fp32")
    for key, value in wanted:
        if value in ("cuda", "torch-flash", "flex", *_MODULES) and not on_gpu:
            raise InputError(f"kernels.{key}={value} needs a GPU, and this run is on the CPU")
        if not _suits(value, device):
            raise InputError(f"kernels.{key}={value} needs a {' or '.join(_GENERATIONS[value].values())} GPU")
        if value in _MODULES and (problem := import_problem(value)):
            raise InputError(f"kernels.{key}={value}, but {value} is {problem}. To get it: {HOW_TO_GET[value]}")
    if wanted.n_ratio == "cuda" and not find_nvcc():
        raise InputError(f"kernels.n_ratio=cuda needs nvcc: {HOW_TO_GET['nvcc']}")

    is_fast = on_gpu and precision == "bf16"
    attention = (_choose_block_attention if in_blocks else _choose_attention)(wanted.attention, is_fast, head_size)
    n_ratio = wanted.n_ratio if wanted.n_ratio != "auto" else "cuda" if on_gpu and find_nvcc() else "cpp"
    compiled = on_gpu if wanted.compile is None else wanted.compile
    products = _choose_products(wanted.products, device)
    fp8 = _choose_fp8(device) if wanted.fp8 else "off"
    return Kernels(attention, n_ratio, wanted.norm, wanted.optimizer, compiled, products=products, fp8=fp8)


def _choose_attention(wanted: str, is_bf16_gpu: bool, head_size: int) -> str:
    flash_fits = is_bf16_gpu and head_size % 8 == 0 and head_size <= 256
    if wanted == "auto":
        return "sdpa" if not flash_fits else "torch-flash" if import_problem("flash-attn") else "flash-attn"
    if wanted == "flex":
        raise InputError("kernels.attention=flex is only for objective.block")
    if wanted != "sdpa" and not flash_fits:
        raise InputError(
            f"kernels.attention={wanted} needs train.precision=bf16 and a head size that is a multiple of 8, "
            f"up to 256; this run has {head_size if is_bf16_gpu else 'fp32'}"
        )
    return wanted


def _choose_block_attention(wanted: str, is_bf16_gpu: bool, head_size: int) -> str:
    flex_fits = 16 <= head_size <= 256
    if wanted == "auto":
        return "flex" if is_bf16_gpu and flex_fits else "sdpa"
    if wanted not in ("flex", "sdpa"):
        raise InputError(f"kernels.attention={wanted} has no pattern for objective.block: set it to auto, flex or sdpa")
    if wanted == "flex" and not flex_fits:
        raise InputError(f"kernels.attention=flex needs a head size from 16 to 256; this run has {head_size}")
    return wanted


def _choose_products(wanted: str, device: torch.device) -> str:
    has_onednn = device.type == "cpu" and torch.backends.mkldnn.is_available()
    if wanted == "onednn" and not has_onednn:
        raise InputError("kernels.products=onednn needs a run on the CPU, and a torch that was built with oneDNN")
    if wanted != "auto":
        return wanted
    # MKL keeps its best code for Intel's CPUs. A timed choice could change at a resume, and the rounding with it.
    return "onednn" if has_onednn and "AMD" in torch.cpu.get_capabilities()["cpu_name"] else "fused"


def _choose_fp8(device: torch.device) -> str:
    if device.type == "cuda" and not supports_fp8(device):
        raise InputError("kernels.fp8=true needs an Ada or Hopper GPU, or a newer one")
    if problem := import_problem("torchao"):
        raise InputError(f"kernels.fp8=true, but torchao is {problem}. To get it: {HOW_TO_GET['torchao']}")
    return "on" if device.type == "cuda" else "emulated"
