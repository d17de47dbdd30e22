"""Reads a study's file: recipe keys for all runs, a `study` section, and the keys of each run under `runs`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from did_megatron.errors import InputError
from did_megatron.evaluation import DEFAULT_JUDGE
from did_megatron.launchers.slurm.sweeps import MAX_RUNS
from did_megatron.objectives import objective_class
from did_megatron.recipes.keys import explain, from_text, split_override
from did_megatron.recipes.loading import FileKeys, check_trust, cleared_origins, read_keys, read_recipe, recipe_key
from did_megatron.recipes.schema import DISTINCT, NULLS, Recipe, Section, key
from did_megatron.recipes.yaml_files import YamlValue, find_yaml, read_yaml, shipped_names
from did_megatron.training.origins import mirror_in, with_origins_shape

PREFIX = "study."
Size = Annotated[str, Field(pattern=r"^[1-9][0-9]{0,5}x[1-9][0-9]{0,2}$")]
_LADDER_KEYS = {"sizes", "budgets", "check", "check_factor", "predict"}


class StudySettings(Section):
    """The `study.` keys: the base recipe, the number of seeds, and how each run is evaluated."""

    recipe: str = key("tiny", "What each run starts from, unless it has a `recipe` of its own.", min_length=1)
    seeds: int = key(1, "How often each run is repeated, with `run.seed` and the numbers after it.", ge=1, le=MAX_RUNS)
    draws: int = key(8, "Corruptions of each sequence of `data.valid`, for a finished run's bound.", ge=1)
    samples: int = key(64, "Samples to measure at each number of steps.", ge=0)
    sample_steps: Annotated[tuple[PositiveInt, ...], DISTINCT] = key(
        (16, 64, 256), "Those numbers, as in `16,64`.", min_length=1, max_length=32
    )
    judge: str | None = key(DEFAULT_JUDGE, "A causal model that judges the samples, or `none`.")
    tasks: Annotated[tuple[str, ...], DISTINCT] = key(
        (), "As for `did eval --tasks`, with commas between them. Runs whose objective has no bound skip them."
    )
    target: str | None = key(
        None, "A run's name, with `*` for several. The study reports what each run needs to reach their best bound."
    )
    sizes: Annotated[tuple[Size, ...], DISTINCT] = key(
        (), "Makes the study a [ladder](scaling.md#predict-large) of these widths and depths, as in `256x4,512x8`."
    )
    budgets: int = key(4, "How many lengths a ladder takes from each size: the run's own, then halves.", ge=1, le=8)
    check: Size | None = key(None, "The size of a larger run that tests a ladder's fit, and is left out of it.")
    check_factor: float = key(10, "That run's FLOPs, as a multiple of the ladder's largest.", gt=0, le=10**6)
    predict: Annotated[tuple[PositiveFloat, ...], DISTINCT] = key(
        (), "The FLOPs for which a ladder gives the best size. If null, 1, 10 and 100 times its largest run's."
    )


STUDY_KEYS = {PREFIX + name: field for name, field in StudySettings.model_fields.items()}


class Entry(NamedTuple):
    """One of a study's runs, before it is repeated for each seed."""

    recipe: Recipe  # its `run.dir` is the study's folder
    equal_flops: str | None  # the entry whose FLOPs decide this one's length


class Study(NamedTuple):
    settings: StudySettings
    entries: dict[str, Entry]


def load_study(name: str, overrides: Sequence[str], trust: bool = False) -> Study:
    path = find_yaml(name, "study", "studies")
    shared, runs = _read(path, ())
    typed = [(recipe_key(key, STUDY_KEYS), value) for key, value in map(split_override, overrides)]
    typed += cleared_origins(dict(typed)).items()
    given = {
        key: from_text(text, STUDY_KEYS[key]) for key, text in [*shared.values.items(), *typed] if key in STUDY_KEYS
    }
    try:
        settings = StudySettings.model_validate({key.removeprefix(PREFIX): value for key, value in given.items()})
    except ValidationError as error:
        raise InputError(explain(error, STUDY_KEYS, PREFIX)) from None
    given_keys = settings.model_fields_set - {"recipe", "seeds"}
    for leaf in sorted(given_keys - _LADDER_KEYS if settings.sizes else given_keys & _LADDER_KEYS - {"sizes"}):
        reason = "is not for a ladder, which measures only its validations" if settings.sizes else "needs study.sizes"
        raise InputError(f"{PREFIX}{leaf} {reason}")
    if (count := settings.seeds * len(runs) * (len(settings.sizes) * settings.budgets or 1)) > MAX_RUNS:
        raise InputError(f"the study has {count:,} runs, and the limit is {MAX_RUNS:,}")

    entries = {}
    for run, (values, places) in runs.items():
        layers = [("run.dir", f"runs/{path.stem}"), *shared.values.items(), *values.items(), *typed]
        keys = [f"{key}={value}" for key, value in layers if key.partition(".")[0] in Recipe.model_fields]
        text = read_recipe(values.get("recipe", settings.recipe), keys)
        text.user_keys.update({key: place for key, place in (shared.places | places).items() if key not in dict(typed)})
        check_trust(text, overrides, trust)
        # Resolve the recipe in its first seed's folder, where a checkpoint has any shape from `run.init_from`.
        member = run_name(run, text.values.get("run.seed", 0))
        if folder := text.values["run.dir"]:
            text.values["run.dir"] = str(Path(folder).expanduser() / member)
        if mirror := mirror_in(text.values):
            text.values["checkpoint.mirror"] = f"{mirror.rstrip('/')}/{member}"
        rival = values.get("equal_flops")
        if rival is not None and settings.sizes:
            raise InputError(
                f"{places['equal_flops']}equal_flops is not for a ladder: set train.flops for all its runs"
            )
        if rival is not None and (rival not in runs or "equal_flops" in runs[rival].values):
            raise InputError(
                f"{places['equal_flops']}equal_flops must name a run with a length of its own, not {rival}"
            )
        entries[run] = Entry(with_origins_shape(text).changed({"run.dir": folder, "checkpoint.mirror": mirror}), rival)
    if settings.target is not None:
        named = [entry.recipe for run, entry in entries.items() if fnmatchcase(run, settings.target)]
        if not any(recipe.data.valid and objective_class(recipe).has_bound for recipe in named):
            raise InputError(f"study.target={settings.target} names no run that has data.valid and a bound")
    return Study(settings, entries)


def run_name(run: str, seed: int | str) -> str:
    return f"{run}-seed{seed}"


def _read(path: Path, extended_by: tuple[Path, ...]) -> tuple[FileKeys, dict[str, FileKeys]]:
    """The shared keys and the runs of a file. Its keys override those that it extends, and its runs replace theirs."""
    if path.resolve() in extended_by:
        raise InputError(f"{path} extends itself")
    entries = root.entries() if (root := read_yaml(path)).is_table else []
    shared = read_keys(path, [entry for entry in entries if entry[0] != "runs"], STUDY_KEYS, others=("extends",))
    _locate_recipe(shared, "study.recipe", path)
    runs: dict[str, FileKeys] = {}
    if "extends" in shared.values:
        base_path = find_yaml(shared.values.pop("extends"), "study", "studies", beside=path.parent)
        base, runs = _read(base_path, (*extended_by, path.resolve()))
        shared = FileKeys(base.values | shared.values, base.places | shared.places)
    if listed := [value for name, value in entries if name == "runs"]:
        runs = _read_runs(listed[0]) if len(listed) == 1 and listed[0].is_table else {}
    if not runs:
        raise InputError(f"{path} is not a study: expected one `runs:`, and under it a name for each run")
    return shared, runs


def _read_runs(table: YamlValue) -> dict[str, FileKeys]:
    runs: dict[str, FileKeys] = {}
    for name, value in table.entries():
        if not re.fullmatch(r"\w[\w.+=-]{0,59}", name):
            raise InputError(f"{value.place}a run's name is also its folder's: use up to 60 letters, digits and _.+=-")
        if name.casefold() in map(str.casefold, runs):
            raise InputError(f"{value.place}two runs are called {name}")
        if not value.is_table and (value.scalar is None or value.scalar.lower() not in NULLS):
            raise InputError(f"{value.place}{name} takes recipe keys, such as `objective.name: masked`, or nothing")
        runs[name] = read_keys(table.path, value.entries() if value.is_table else [], others=("recipe", "equal_flops"))
        if "run.dir" in runs[name].values:
            raise InputError(f"{value.place}run.dir is the whole study's folder, so {name} cannot have its own")
        _locate_recipe(runs[name], "recipe", table.path)
    return runs


def _locate_recipe(keys: FileKeys, key: str, file: Path) -> None:
    """Makes a recipe's path absolute. In a file, it is relative to that file."""
    if (name := keys.values.get(key)) and name not in shipped_names():
        keys.values[key] = str(file.absolute().parent / Path(name).expanduser())
