"""The versions that a result depends on."""

import contextlib
import functools
import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path

_PACKAGES = ("did-megatron", "torch", "megatron-core", "deepspeed", "flash-attn", "apex", "numpy")


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found | ({"commit": known} if (known := commit()) else {})


@functools.cache
def commit(root: Path = Path(__file__).parents[1]) -> str | None:
    """The commit of our checkout, with `-dirty` if it has changes, or else the commit that pip installed."""
    if (root / ".git").exists():  # not further up, where the repository would be the user's
        describe = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            return subprocess.run(describe, cwd=root, capture_output=True, text=True, timeout=30).stdout.strip() or None
    for distribution in importlib.metadata.distributions(name=_PACKAGES[0], path=[str(root)]):
        return json.loads(distribution.read_text("direct_url.json") or "{}").get("vcs_info", {}).get("commit_id")
    return None
