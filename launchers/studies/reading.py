"""A study's file: recipe keys for all its runs, a section `study`, and each run's own keys under `runs`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import PositiveInt, ValidationError, field_validator

from did_megatron.errors import InputError
from did_megatron.evaluation import DEFAULT_JUDGE
from did_megatron.launchers.slurm.submit import MAX_SWEEP
from did_megatron.objectives import objective_class
from did_megatron.recipes.keys import explain, split_override
from did_megatron.recipes.loading import (
    FileKeys,
    RecipeText,
    check_trust,
    cleared_origins,
    read_keys,
    read_recipe,
    recipe_key,
)
from did_megatron.recipes.schema import FROM_COMMAS, NULLS, Recipe, Section, key
from did_megatron.recipes.yaml_files import find_yaml, read_yaml
from did_megatron.training.origins import with_origins_shape

PREFIX = "study."
_RUN_NAME = re.compile(r"\w[\w.+=-]{0,59}")


class StudySettings(Section):
    """The `study.` keys: the base recipe, the number of seeds, and how each run is evaluated."""

    recipe: str = key("tiny", "What each run starts from, unless it has a `recipe` of its own.", min_length=1)
    seeds: int = key(1, "How often each run is repeated, with `run.seed` and the numbers after it.", ge=1, le=MAX_SWEEP)
    draws: int = key(8, "Corruptions of each sequence of `data.valid`, for a finished run's bound.", ge=1)
    samples: int = key(64, "Samples to measure at each number of steps.", ge=0)
    sample_steps: Annotated[tuple[PositiveInt, ...], FROM_COMMAS] = key(
        (16, 64, 256), "Those numbers, as in `16,64`.", min_length=1, max_length=32
    )
    judge: str | None = key(DEFAULT_JUDGE, "A causal model that judges the samples, or `none`.")
    tasks: Annotated[tuple[str, ...], FROM_COMMAS] = key(
        (), "As for `did eval --tasks`, with commas between them. Runs whose objective has no bound skip them."
    )
    target: str | None = key(
        None, "A run's name, with `*` for several. The study reports what each run needs to reach their best bound."
    )

    @field_validator("judge", "target", mode="before")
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
    """A study's settings, and its runs by name."""

    settings: StudySettings
    entries: dict[str, Entry]


def load_study(name: str, overrides: Sequence[str], trust: bool = False) -> Study:
    path = find_yaml(name, "study", "studies")
    shared, runs = _read(path)
    typed = [(recipe_key(key, STUDY_KEYS), value) for key, value in map(split_override, overrides)]
    typed += cleared_origins(dict(typed)).items()
    own = {key.removeprefix(PREFIX): value for key, value in [*shared.values.items(), *typed] if key in STUDY_KEYS}
    try:
        settings = StudySettings.model_validate(own)
    except ValidationError as error:
        raise InputError(explain(error, STUDY_KEYS, PREFIX)) from None
    if (count := settings.seeds * len(runs)) > MAX_SWEEP:
        raise InputError(f"the study has {count:,} runs, and the limit is {MAX_SWEEP:,}")

    # A file names other files from where it lies, and the command line from where it was typed.
    common = find_yaml(settings.recipe, "recipe", beside=Path() if "study.recipe" in dict(typed) else path.parent)
    entries = {}
    for run, (values, places) in runs.items():
        base = find_yaml(values["recipe"], "recipe", beside=path.parent) if "recipe" in values else common
        layers = [("run.dir", f"runs/{path.stem}"), *shared.values.items(), *values.items(), *typed]
        keys = [f"{key}={value}" for key, value in layers if key.partition(".")[0] in Recipe.model_fields]
        text = read_recipe(str(base.absolute()), keys)
        text.own.update({key: place for key, place in (shared.places | places).items() if key not in dict(typed)})
        check_trust(text, overrides, trust)
        recipe = _recipe_of(run, text)
        rival = values.get("equal_flops")
        if rival is not None and (rival not in runs or "equal_flops" in runs[rival].values):
            raise InputError(f"{path}: {run} has equal_flops: {rival}, which must be a run with a length of its own")
        entries[run] = Entry(recipe, rival)
    if settings.target is not None:
        named = [entry.recipe for run, entry in entries.items() if fnmatchcase(run, settings.target)]
        if not any(recipe.data.valid and objective_class(recipe).has_bound for recipe in named):
            raise InputError(f"study.target={settings.target} names no run that has data.valid and a bound")
    return Study(settings, entries)


def run_folder(study_dir: str, run: str, seed: int | str) -> Path:
    return Path(study_dir).expanduser() / f"{run}-seed{seed}"


def _recipe_of(run: str, text: RecipeText) -> Recipe:
    """Resolves a run's recipe in its first seed's folder, which knows any shape taken from `run.init_from`."""
    values = text.values
    first = values["run.dir"] and run_folder(values["run.dir"], run, values.get("run.seed", 0))
    return with_origins_shape(text._replace(values=values | {"run.dir": str(first)})).changed(
        {"run.dir": values["run.dir"]}
    )


def _read(path: Path) -> tuple[FileKeys, dict[str, FileKeys]]:
    entries = root.entries() if (root := read_yaml(path)).is_table else []
    listed = [value for name, value in entries if name == "runs"]
    if len(listed) != 1 or not listed[0].is_table or not listed[0].entries():
        raise InputError(f"{path} is not a study: expected one `runs:`, and under it a name for each run")
    runs: dict[str, FileKeys] = {}
    for name, value in listed[0].entries():
        if not _RUN_NAME.fullmatch(name):
            raise InputError(f"{value.place}a run's name is also its folder's: use up to 60 letters, digits and _.+=-")
        if name.casefold() in map(str.casefold, runs):
            raise InputError(f"{value.place}two runs are called {name}")
        if not value.is_table and (value.scalar is None or value.scalar.lower() not in NULLS):
            raise InputError(f"{value.place}{name} takes recipe keys, such as `objective.name: masked`, or nothing")
        runs[name] = read_keys(path, value.entries() if value.is_table else [], others=("recipe", "equal_flops"))
        if "run.dir" in runs[name].values:
            raise InputError(f"{value.place}run.dir is the whole study's folder, so {name} cannot have its own")
    return read_keys(path, [entry for entry in entries if entry[0] != "runs"], STUDY_KEYS), runs
