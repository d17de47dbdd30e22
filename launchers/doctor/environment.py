"""`did doctor`: what is on this machine, what a run will use, and how to get the rest."""

import shutil
import subprocess

import torch

from did_megatron.data_pipeline.workers import usable_cores
from did_megatron.devices import choose_device, precision_for
from did_megatron.errors import InputError
from did_megatron.ops.kernels import Kernels
from did_megatron.ops.n_ratio import n_ratio
from did_megatron.ops.n_ratio_library import find_nvcc
from did_megatron.recipes.kernels import HOW_TO_GET, choose_kernels, import_problem
from did_megatron.recipes.schema import KernelSettings, ModelSettings
from did_megatron.versions import versions

_OPTIONAL = {"flash-attn": "On a GPU, PyTorch's own stands in", "Apex": "It is used only if a recipe asks for it"}


def examine() -> int:
    device = choose_device("auto")
    kernels = choose_kernels(KernelSettings(), device, precision_for(device), ModelSettings().head_size)
    rows = describe_machine(device, kernels)
    for name, role in _OPTIONAL.items():
        problem = import_problem(name.lower())
        rows[name] = f"{problem}. {role}.\n{'':14}To get it: {HOW_TO_GET[name.lower()]}" if problem else "installed"
    rows["Slurm"] = shutil.which("sbatch") or "no sbatch on PATH. It is found on a cluster's login node"
    problems = {"C++ N-ratio": _n_ratio_problem(torch.device("cpu"))}
    if kernels.n_ratio == "cuda":
        problems["CUDA N-ratio"] = _n_ratio_problem(device)
    for name, text in (rows | problems).items():
        print(f"{name:<14}{text or 'correct on a worked example'}")
    return int(any(problems.values()))


def describe_machine(device: torch.device, kernels: Kernels) -> dict[str, str]:
    return {
        "versions": ", ".join(map(" ".join, versions().items())),
        "CPU": f"{usable_cores()} cores, {torch.cpu.get_capabilities()['cpu_name']}",
        "GPU": _describe_gpus(),
        "nvcc": _describe_nvcc(),
        "a run uses": f"{device.type}, {precision_for(device)}, {kernels}",
    }


def _describe_gpus() -> str:
    if torch.cuda.is_available():
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return ", ".join(f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards)
    if torch.version.cuda is None:
        return "none: this torch is a CPU build. To use a GPU, install a CUDA build from pytorch.org"
    return f"none that this torch (CUDA {torch.version.cuda}) can see. Check nvidia-smi and CUDA_VISIBLE_DEVICES"


def _describe_nvcc() -> str:
    if not (nvcc := find_nvcc()):
        return f"not found. It builds the CUDA N-ratio. To get it: {HOW_TO_GET['nvcc']}"
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    return f"{nvcc}, release {banner.partition('release ')[2].partition(',')[0] or 'unknown'}"


def _n_ratio_problem(device: torch.device) -> str:
    """Tries an example: of four copies of a token two are kept, so each of three gaps holds two thirds of a copy."""
    inputs = ([0, 1, 1, 1, 1], [0, 5], [0, 1, 1], [0, 3])
    try:
        ratio = n_ratio(*(torch.tensor(values, device=device) for values in inputs))[2].tolist()
    except (InputError, RuntimeError) as error:
        return f"FAILED: {error}"
    return "" if [round(value, 5) for value in ratio] == [0.66667] * 3 else f"FAILED: it gave {ratio}"
