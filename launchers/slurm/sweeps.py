"""Expands `--sweep` options into runs."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

from did_megatron.errors import InputError
from did_megatron.recipes.keys import split_override
from did_megatron.recipes.loading import recipe_key

MAX_RUNS = 1000  # Slurm's default limit for an array


def sweep_overrides(sweeps: Sequence[str], folder: Path, mirror: str | None) -> list[list[str]]:
    """The overrides of each run. They give it a subfolder of `folder` and of the mirror, named after its values."""
    axes: dict[str, list[str]] = {}
    for key, values in map(split_override, sweeps):
        if key.startswith("cluster.") or recipe_key(key) in ("run.dir", "checkpoint.mirror", "parallel.processes"):
            raise InputError(f"{key} cannot be swept: the runs of a sweep share one folder and one size of job")
        if key in axes:
            raise InputError(f"{key} is swept twice")
        axes[key] = [f"{key}={value.strip()}" for value in values.split(",")]
    if (count := math.prod(map(len, axes.values()))) > MAX_RUNS:
        raise InputError(f"the sweep has {count:,} runs, and the limit is {MAX_RUNS:,}")
    runs = {}
    for point in itertools.product(*axes.values()):
        name = ",".join(re.sub(r"[^\w.=+-]", "_", override) for override in point)
        if name in runs:
            raise InputError(f"two runs of the sweep would share the folder {name}")
        runs[name] = [*point, f"run.dir={folder / name}"]
        if mirror:
            runs[name].append(f"checkpoint.mirror={mirror.rstrip('/')}/{name}")
    return list(runs.values())
