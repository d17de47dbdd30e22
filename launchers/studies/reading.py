"""A study's file: recipe keys for all its runs, a section `study`, and each run's own keys under `runs`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import yaml
from did_megatron.launchers.options import DEFAULT_JUDGE
from did_megatron.launchers.slurm.submit import MAX_SWEEP
from pydantic import PositiveInt, ValidationError, field_validator

from did_megatron.errors import InputError
from did_megatron.recipes.loading import (
    SHIPPED,
    compose_yaml,
    explain,
    find_recipe,
    known_key,
    read_keys,
    read_recipe,
    split_override,
)
from did_megatron.recipes.schema import FROM_COMMAS, KEYS, NULLS, Recipe, Section, key
from did_megatron.training.origins import resolve_recipe

PREFIX = "study."
_RUN_NAME = re.compile(r"\w[\w.+=-]{0,59}")


class StudySettings(Section):
    recipe: str = key("tiny", "What each run starts from, unless it has a `recipe` of its own.", min_length=1)
    seeds: int = key(1, "How often each run is repeated, with `run.seed` and the numbers after it.", ge=1, le=MAX_SWEEP)
    draws: int = key(8, "Corruptions of each sequence of `data.valid`, for a finished run's bound.", ge=1)
    samples: int = key(64, "Samples to measure at each number of steps.", ge=0)
    sample_steps: Annotated[tuple[PositiveInt, ...], FROM_COMMAS] = key(
        (16, 64, 256), "Those numbers, as in `16,64`.", min_length=1, max_length=32
    )
    judge: str | None = key(DEFAULT_JUDGE, "A causal model that judges the samples, or `none`.")
    tasks: Annotated[tuple[str, ...], FROM_COMMAS] = key(
        (), "As for `did eval --tasks`, with commas between them. ILM's runs skip them."
    )

    @field_validator("judge", mode="before")
    @classmethod
    def _read_null(cls, text: str) -> Any:
        return None if text.lower() in NULLS else text


STUDY_KEYS = {PREFIX + name: field for name, field in StudySettings.model_fields.items()}


class Entry(NamedTuple):
    """One of the runs, before it is repeated for each seed."""

    recipe: Recipe  # whose `run.dir` is the study's folder
    equal_flops: str | None  # the entry whose FLOPs decide its length


@dataclass(frozen=True)
class Study:
    settings: StudySettings
    entries: dict[str, Entry]


def shipped_studies() -> list[str]:
    return sorted(path.stem for path in (SHIPPED / "studies").glob("*.yaml"))


def load_study(name: str, overrides: Sequence[str]) -> Study:
    path = SHIPPED / "studies" / f"{name}.yaml" if name in shipped_studies() else Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"no study {name!r}: give a YAML file, or one of {', '.join(shipped_studies())}")
    shared, runs = _read(path)
    typed = [(known_key(key, KEYS | STUDY_KEYS), value) for key, value in map(split_override, overrides)]
    own = {key.removeprefix(PREFIX): value for key, value in [*shared.items(), *typed] if key in STUDY_KEYS}
    try:
        settings = StudySettings.model_validate(own)
    except ValidationError as error:
        raise InputError(explain(error, STUDY_KEYS, PREFIX)) from None
    if (count := settings.seeds * len(runs)) > MAX_SWEEP:
        raise InputError(f"the study has {count:,} runs, and the limit is {MAX_SWEEP:,}")

    # A file names other files from where it lies, and the command line from where it was typed.
    common = find_recipe(settings.recipe, Path() if "study.recipe" in dict(typed) else path.parent)
    entries = {}
    for run, values in runs.items():
        base = find_recipe(values["recipe"], path.parent) if "recipe" in values else common
        layers = [("run.dir", f"runs/{path.stem}"), *shared.items(), *values.items(), *typed]
        recipe = _recipe_of(run, base, [f"{key}={value}" for key, value in layers if key in KEYS])
        rival = values.get("equal_flops")
        if rival is not None and (rival not in runs or "equal_flops" in runs[rival]):
            raise InputError(f"{path}: {run} has equal_flops: {rival}, which must be a run with a length of its own")
        entries[run] = Entry(recipe, rival)
    return Study(settings, entries)


def run_folder(study_dir: str, run: str, seed: int | str) -> Path:
    return Path(study_dir).expanduser() / f"{run}-seed{seed}"


def _recipe_of(run: str, base: Path, overrides: list[str]) -> Recipe:
    """Its first seed's folder, once there is one, knows the shape that it took from `run.init_from`."""
    name = str(base.absolute())
    values = read_recipe(name, overrides).values
    first = values["run.dir"] and run_folder(values["run.dir"], run, values.get("run.seed", 0))
    return resolve_recipe(name, [*overrides, f"run.dir={first}"]).changed({"run.dir": values["run.dir"]})


def _read(path: Path) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
    root = compose_yaml(path)
    entries = root.value if isinstance(root, yaml.MappingNode) else []
    listed = [node for name, node in entries if name.value == "runs"]
    if len(listed) != 1 or not isinstance(listed[0], yaml.MappingNode) or not listed[0].value:
        raise InputError(f"{path} is not a study: expected one `runs:`, and under it a name for each run")
    runs: dict[str, dict[str, str]] = {}
    for name, node in listed[0].value:
        place = f"{path}, line {name.start_mark.line + 1}: "
        if not isinstance(name, yaml.ScalarNode) or not _RUN_NAME.fullmatch(name.value):
            raise InputError(f"{place}a run's name is also its folder's: use up to 60 letters, digits and _.+=-")
        if name.value.casefold() in map(str.casefold, runs):
            raise InputError(f"{place}two runs are called {name.value}")
        is_empty = isinstance(node, yaml.ScalarNode) and node.value.lower() in NULLS
        if not is_empty and not isinstance(node, yaml.MappingNode):
            raise InputError(f"{place}{name.value} takes recipe keys, such as `objective.name: masked`, or nothing")
        runs[name.value] = read_keys(path, [] if is_empty else node.value, KEYS, ("recipe", "equal_flops"))
        if "run.dir" in runs[name.value]:
            raise InputError(f"{place}run.dir is the whole study's folder, so {name.value} cannot have its own")
    return read_keys(path, [entry for entry in entries if entry[0].value != "runs"], KEYS | STUDY_KEYS), runs
