"""The versions that a result depends on."""

import importlib.metadata
import platform

_PACKAGES = ("did-megatron", "torch", "megatron-core", "deepspeed", "flash-attn", "apex", "numpy")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found
