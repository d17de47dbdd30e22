"""Copies from the host to a device that do not make the host wait."""

import numpy as np
import torch
from torch import Tensor


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Queues a copy of the host's values. A plain copy to a GPU would first wait for all of its queued kernels."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
