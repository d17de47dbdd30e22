"""Finds a run's device, and says what it can do."""

import torch

from did_megatron.errors import OutageError
from did_megatron.recipes.constraints import host_bytes

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}  # by `train.precision`


def choose_device(name: str, index: int = 0) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if index >= gpus:
        raise OutageError(f"GPU {index} is needed but torch sees {gpus}; `did doctor` shows what was found")
    return torch.device("cuda", index)


def memory_of(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else host_bytes()


def supports_bf16(device: torch.device) -> bool:
    """Whether the device is an Ampere GPU or newer, as native bf16 and FlashAttention both need."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def supports_fp8(device: torch.device) -> bool:
    """Whether the device is an Ada or Hopper GPU, or newer."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def precision_for(device: torch.device) -> str:
    """The device's fastest precision."""
    return "bf16" if supports_bf16(device) else "fp32"
