"""Checks each run of a study, and works out what is left to do for it."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from did_megatron.checkpoints.store import checkpoint_folders
from did_megatron.console import say
from did_megatron.data_pipeline.locations import parse_mix
from did_megatron.errors import InputError
from did_megatron.evaluation.evaluation import EvalRequest
from did_megatron.evaluation.reports import FOLDER, read_report, report_path
from did_megatron.evaluation.task_names import parse_tasks
from did_megatron.launchers.studies.reading import Study, StudySettings, run_name
from did_megatron.objectives import in_blocks, objective_class
from did_megatron.recipes.keys import LEARNING_KEYS, changed_keys
from did_megatron.recipes.loading import load_resolved_recipe
from did_megatron.recipes.schema import Recipe
from did_megatron.training.inputs import Inputs
from did_megatron.training.run_folder import RECIPE_FILE
from did_megatron.training.start import Start, expected_start


class Member(NamedTuple):
    """One run of a study, for one seed."""

    folder: Path
    inputs: Inputs
    start: Start
    requests: list[EvalRequest]  # the evaluations that the run still lacks


def members_of(study: Study) -> Iterator[Member]:
    """Yields a study's runs seed by seed, so that a study that is cut short has every kind of run."""
    recipes = {name: entry.recipe for name, entry in study.entries.items()}
    for name, (recipe, rival) in study.entries.items():
        if rival:
            flops = Inputs.open(recipes[rival]).schedule.total.flops
            others = dict.fromkeys(("train.steps", "train.tokens", "train.epochs"))
            recipes[name] = recipe.changed(others | {"train.flops": flops})
    for repeat in range(study.settings.seeds):
        for name, recipe in recipes.items():
            seed = recipe.run.seed + repeat
            start = expected_start(Inputs.open(recipe.in_subfolder(run_name(name, seed)).changed({"run.seed": seed})))
            folder = start.inputs.folder
            refuse_changes(start, folder)
            requests = _requests(study.settings, start.inputs.recipe)
            missing = [
                request for request in requests if not (_has_report(request, start.inputs) and start.is_complete)
            ]
            yield Member(folder, start.inputs, start, missing)


def refuse_changes(start: Start, folder: Path) -> None:
    """Refuses some changes that `did train` allows, since old results would pass for those of the new settings."""
    if not checkpoint_folders(folder) or not (folder / RECIPE_FILE).is_file():
        return
    changes = changed_keys(load_resolved_recipe(folder / RECIPE_FILE), start.inputs.recipe)
    problems = "; ".join(text for key, text in changes.items() if key.startswith(LEARNING_KEYS))
    if problems or start.rate_jumps:
        problems = problems or "its learning rate followed the schedule of another length"
        raise InputError(f"{folder} was trained with other settings: {problems}. Rename the run, or change run.dir")


def _requests(settings: StudySettings, recipe: Recipe) -> Iterator[EvalRequest]:
    """Yields a run's evaluations. They use its seed, so the spread between seeds includes the evaluation's error."""
    seed = recipe.run.seed
    objective = objective_class(recipe)
    mix = parse_mix(recipe.data.valid) if recipe.data.valid else []
    data = mix[0][1] if len(mix) == 1 else None  # `did eval` takes no mix, so a mix has only its validations
    if settings.samples:
        has_no_grid = objective.is_autoregressive or in_blocks(recipe)
        grids = [{}] if has_no_grid else [{"steps": steps} for steps in sorted(settings.sample_steps)]
        first, *others = grids  # only the first request also measures the bound and the real text
        samples = settings.samples
        yield EvalRequest(data, samples=samples, judge=settings.judge, draws=settings.draws, seed=seed, sampling=first)
        yield from (EvalRequest(samples=samples, judge=settings.judge, seed=seed, sampling=grid) for grid in others)
    elif data and objective.has_bound:
        yield EvalRequest(data, draws=settings.draws, seed=seed)
    if settings.tasks and objective.has_bound:
        yield EvalRequest(tasks=parse_tasks(list(settings.tasks)), seed=seed)


def _has_report(request: EvalRequest, inputs: Inputs) -> bool:
    """Whether the run's last step has this evaluation. Also checks that the run can be evaluated in this way."""
    try:
        examples = request.open_data(inputs.recipe, inputs.train.tokenizer, say)
    except InputError as error:
        raise InputError(f"data.valid: {error}") from None
    name = request.report_name("ema" if inputs.recipe.train.ema_decay else "raw", examples)
    path = report_path(inputs.folder / FOLDER, name, inputs.steps)
    return path.exists() and bool(read_report(path))
