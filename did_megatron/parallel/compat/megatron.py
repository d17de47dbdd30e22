"""Imports megatron-core quietly, and lets it run on a CPU. Importing this needs no GPU and no process group."""

import warnings
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # it warns at length about optional packages that we do not use
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.enums import ModelType
    from megatron.core.pipeline_parallel import p2p_communication, schedules
    from megatron.core.transformer import multi_token_prediction  # noqa: F401  (or the first step imports it, loudly)
    from megatron.core.transformer.transformer_config import TransformerConfig

__all__ = ["ModelType", "TransformerConfig", "parallel_state", "schedules", "tensor_parallel"]


def _zeros_on_cpu(*size: Any, **options: Any) -> Tensor:
    return torch.zeros(*size, **{**options, "device": "cpu"})


def run_megatron_on(device: torch.device) -> None:
    """Keeps the buffers of Megatron's schedules off CUDA in a CPU run, by giving two of its modules another `torch`."""
    changes = {"zeros": _zeros_on_cpu, "cuda": SimpleNamespace(current_device=lambda: "cpu")}
    for module in (schedules, p2p_communication):
        module.torch = SimpleNamespace(**vars(torch) | changes) if device.type == "cpu" else torch
    warnings.filterwarnings("ignore", ".*(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated")
