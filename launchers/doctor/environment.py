"""`did doctor`: what is on this machine, what a run will use, and how to get the rest."""

import shutil
import subprocess

import torch

from did_megatron.devices import choose_device, precision_for
from did_megatron.errors import InputError
from did_megatron.ops.n_ratio import n_ratio
from did_megatron.ops.n_ratio_library import find_nvcc
from did_megatron.recipes.kernels import HOW_TO_GET, choose_kernels, import_problem
from did_megatron.recipes.schema import KernelSettings, ModelSettings
from did_megatron.versions import versions


def examine() -> int:
    device = choose_device("auto")
    precision = precision_for(device)
    kernels = choose_kernels(KernelSettings(), device, precision, ModelSettings().head_size)
    checks = {"C++ N-ratio": _n_ratio_problem(torch.device("cpu"))}
    if kernels.n_ratio == "cuda":
        checks["CUDA N-ratio"] = _n_ratio_problem(device)

    found = {
        "GPU": describe_gpus(),
        "nvcc": describe_nvcc(),
        "flash-attn": _optional("flash-attn", "On a GPU, PyTorch's own FlashAttention stands in"),
        "Apex": _optional("apex", "It is used only if a recipe asks for it"),
        "Slurm": shutil.which("sbatch") or "no sbatch on PATH. It is found on a cluster's login node",
    }
    _print("Versions", versions())
    _print("Found", found)
    _print(
        f"A run in {precision} on the {'GPU' if device.type == 'cuda' else 'CPU'} will use", {"kernels": str(kernels)}
    )
    _print("Checks", {name: problem or "correct on a worked example" for name, problem in checks.items()})
    return 1 if any(checks.values()) else 0


def _print(title: str, rows: dict[str, str]) -> None:
    print(title, *(f"  {name:<14} {text}" for name, text in rows.items()), sep="\n")


def describe_gpus() -> str:
    if torch.cuda.is_available():
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return ", ".join(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards)
    if torch.version.cuda is None:
        return "none: this torch is a CPU build. To use a GPU, install a CUDA build from pytorch.org"
    return f"none that this torch (CUDA {torch.version.cuda}) can see. Check nvidia-smi and CUDA_VISIBLE_DEVICES"


def describe_nvcc() -> str:
    nvcc = find_nvcc()
    if nvcc is None:
        return f"not found. It builds the CUDA N-ratio. To get it: {HOW_TO_GET['nvcc']}"
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    return f"{nvcc}, release {banner.partition('release ')[2].partition(',')[0] or 'unknown'}"


def _optional(package: str, role: str) -> str:
    problem = import_problem(package)
    return f"{problem}. {role}.\n{'':17}To get it: {HOW_TO_GET[package]}" if problem else "installed"


def _n_ratio_problem(device: torch.device) -> str | None:
    """What is wrong with the N-ratio on a worked example, or None.

    Of four copies of a token two are kept, so each of the three gaps holds two thirds of a copy.
    """
    inputs = ([0, 1, 1, 1, 1], [0, 5], [0, 1, 1], [0, 3])
    try:
        ratio = n_ratio(*(torch.tensor(values, device=device) for values in inputs))[2].tolist()
    except (InputError, RuntimeError) as error:
        return f"FAILED: {error}"
    return None if [round(value, 5) for value in ratio] == [0.66667] * 3 else f"FAILED: it gave {ratio}"
