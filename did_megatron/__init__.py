"""Deletion-Insertion Diffusion language models. The public names are these three, and those in `extend`."""

import importlib
from pathlib import Path
from typing import Any

# A wheel puts `configs`, `data_pipeline` and `launchers` inside this package. In a checkout they lie beside it.
if not Path(__file__).with_name("configs").is_dir():
    __path__.append(str(Path(__file__).parents[1]))

__all__ = ["fit", "load", "n_ratio"]

# Imported on first use: torch and Megatron take seconds, and `did --help` needs neither.
_HOMES = {
    "fit": "did_megatron.launchers.fit",
    "load": "did_megatron.generation.pretrained",
    "n_ratio": "did_megatron.ops.n_ratio",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
