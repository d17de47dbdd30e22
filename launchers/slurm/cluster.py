"""Cluster profiles: what a job asks Slurm for, and how its nodes are set up."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError, model_validator

from did_megatron.console import say
from did_megatron.errors import InputError
from did_megatron.recipes.keys import explain, from_text, known_key, split_override
from did_megatron.recipes.places import check_local
from did_megatron.recipes.schema import Section, key
from did_megatron.recipes.yaml_files import find_yaml, read_yaml

PREFIX = "cluster."
_TABLES = ("env", "sbatch")
_LISTS = ("setup", "srun")
# Another key sets each of these sbatch options, or requeueing and the log depend on it.
_RESERVED_OPTIONS = {
    *("array", "signal", "requeue", "no-requeue", "job-name", "output", "error", "open-mode", "wrap"),
    *("nodes", "ntasks", "ntasks-per-node", "cpus-per-task", "time"),
}
# The sbatch options that the shell's SBATCH_ variables may set, if the profile does not.
_MEMORY_OPTIONS = {"mem", "mem-per-cpu", "mem-per-gpu"}  # these exclude each other
_SHELL_OPTIONS = _MEMORY_OPTIONS | {
    *("account", "partition", "qos", "reservation", "constraint", "wckey", "clusters", "exclusive"),
    *("network", "gres-flags", "threads-per-core"),
}
_TIME = re.compile(r"(?P<minutes>\d{1,7})|(?:(?P<days>\d{1,4})-)?(?P<h>\d{1,5}):(?P<m>\d\d):(?P<s>\d\d)", re.ASCII)


class Cluster(Section):
    """A cluster profile: the `cluster.` keys, checked to fit in a batch script."""

    partition: str | None = key(None, "If null, the cluster's default.")
    account: str | None = key(None, "If null, your default.")
    qos: str | None = key(None, "If null, your default.")
    nodes: int = key(1, "Nodes in the job.", ge=1)
    gpus: int = key(8, "GPUs on each node, with a rank on each. With 0, a node has `parallel.processes` ranks.", ge=0)
    gpu_memory: float | None = key(
        None, "GiB on each GPU, as `nvidia-smi` shows it. If it is given, a run that is far past it is refused.", gt=0
    )
    cpus: int | None = key(None, "Cores on each node. If null, eight for each GPU, or one for each CPU rank.", ge=1)
    time: str = key("24:00:00", "The limit of one allocation: minutes, `HH:MM:SS` or `D-HH:MM:SS`.")
    save_seconds: int = key(300, "How long before that limit the run is told to save and stop.", ge=10, le=65_535)
    retries: int = key(3, "How many times in a row a job is requeued without saving anything new.", ge=1)
    setup: list[str] = key([], "Shell lines to run first, such as `module load cuda`. One that fails ends the job.")
    env: dict[str, str] = key({}, "Environment variables. Their values stay text: `$HOME` is not expanded.")
    python: str | None = key(None, "A shell command that starts Python on a node. If null, the one that submits.")
    sbatch: dict[str, str] = key({}, "Further options of `sbatch`, such as `constraint: h100` or `exclusive: true`.")
    srun: list[str] = key([], "Further arguments of `srun`, such as `--container-image=did.sqsh`.")

    @property
    def minutes(self) -> int:
        if not (match := _TIME.fullmatch(self.time)):
            raise InputError(f"cluster.time={self.time}: write minutes, HH:MM:SS or D-HH:MM:SS")
        minutes, days, hours, more_minutes, seconds = map(int, match.groups("0"))
        return minutes + (24 * days + hours) * 60 + more_minutes + math.ceil(seconds / 60)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.save_seconds >= 60 * self.minutes:
            raise InputError(f"cluster.save_seconds={self.save_seconds} leaves no time of cluster.time={self.time}")
        for name in self.env:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise InputError(f"cluster.env: {name!r} is not the name of a variable")
        for name in self.sbatch:
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise InputError(f"cluster.sbatch: {name!r} is not the long name of an option, such as mem-per-cpu")
            if name in _RESERVED_OPTIONS:
                raise InputError(f"cluster.sbatch.{name} is set by `did submit`, from the profile's other keys")
        check_local("cluster.sbatch.chdir", self.sbatch.get("chdir"))
        named = {"partition": self.partition, "account": self.account, "qos": self.qos}
        for name, value in (named | {f"sbatch.{name}": value for name, value in self.sbatch.items()}).items():
            if value and ("\\" in value or not value.isprintable()):
                raise InputError(f"cluster.{name}={value!r}: an #SBATCH line cannot hold a backslash or a line break")
        return self


CLUSTER_KEYS = {PREFIX + name: field for name, field in Cluster.model_fields.items()}


def take_cluster(name: str, overrides: Sequence[str]) -> tuple[Cluster, list[str]]:
    """Reads a profile and applies the `cluster.` overrides. Also returns the other overrides."""
    values = _read(find_yaml(name, "cluster profile", "clusters"))
    for full_key, text in (split_override(override) for override in overrides if override.startswith(PREFIX)):
        field, dot, entry = full_key.removeprefix(PREFIX).partition(".")
        if field not in _TABLES:
            known_key(full_key, CLUSTER_KEYS)
            values[field] = [text] if field in _LISTS else from_text(text, CLUSTER_KEYS[full_key])
        elif dot:
            values.setdefault(field, {})[entry] = text
        else:
            raise InputError(f"{full_key} is a table: write {full_key}.NAME=value")
    _add_shell_options(values)
    try:
        return Cluster.model_validate(values), [override for override in overrides if not override.startswith(PREFIX)]
    except ValidationError as error:
        raise InputError(explain(error, CLUSTER_KEYS, PREFIX)) from None


def _add_shell_options(values: dict[str, Any]) -> None:
    """Adds the shell's SBATCH_ variables to the sbatch options, where the profile does not set them."""
    options = values.setdefault("sbatch", {})
    ignored = []
    for variable in sorted(name for name in os.environ if name.startswith("SBATCH_")):
        option = variable.removeprefix("SBATCH_").removesuffix("_PER_NODE").lower().replace("_", "-")
        rivals = _MEMORY_OPTIONS if option in _MEMORY_OPTIONS else {option}
        if option not in _SHELL_OPTIONS or rivals & options.keys() or values.get(option):
            ignored.append(variable)
        elif os.environ[variable] or option == "exclusive":
            options[option] = os.environ[variable]
    if ignored:
        say(f"warning: the profile decides, so this shell's {', '.join(ignored)} will be ignored; see cluster.sbatch")


def _read(path: Path) -> dict[str, Any]:
    if not (root := read_yaml(path)).is_table:
        raise InputError(f"{path} is not a cluster profile: expected keys such as `nodes:`")
    values: dict[str, Any] = {}
    for name, value in root.table().items():
        key = known_key(PREFIX + name, CLUSTER_KEYS, value.place)
        if name in _TABLES:
            entries = {} if value.scalar == "" else value.table()
            values[name] = {entry: inner.text(f"{key}.{entry}") for entry, inner in entries.items()}
        elif name in _LISTS:
            values[name] = list(filter(None, value.texts(key)))
        else:
            values[name] = from_text(value.text(key), CLUSTER_KEYS[key])
    return values
