"""Sets up PyTorch's allocator of GPU memory for tensors whose sizes change from pack to pack."""

import os

import torch


def use_expandable_segments(device: torch.device) -> None:
    """Lets freed blocks merge into larger ones. Otherwise each new size of pack may reserve memory of its own.

    The user's own settings stay, and win if they name this one or another allocator.
    """
    given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    if device.type == "cuda" and "expandable_segments" not in given and "cudaMallocAsync" not in given:
        # The variable itself may have been read already, if the process is a notebook's or a script's.
        torch._C._accelerator_setAllocatorSettings(",".join(filter(None, [given, "expandable_segments:True"])))
