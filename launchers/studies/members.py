"""The runs of a study, each checked, with what is still to do for it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from did_megatron.checkpoints.store import checkpoint_folders
from did_megatron.console import say
from did_megatron.data_pipeline.locations import parse_mix
from did_megatron.errors import InputError
from did_megatron.evaluation.evaluation import EvalRequest
from did_megatron.evaluation.reports import FOLDER, read_report, report_path
from did_megatron.evaluation.task_names import parse_tasks
from did_megatron.launchers.studies.reading import Study, StudySettings, run_folder
from did_megatron.objectives import objective_class
from did_megatron.recipes.loading import load_resolved_recipe
from did_megatron.recipes.schema import Recipe
from did_megatron.training.inputs import Inputs
from did_megatron.training.run_folder import RECIPE_FILE
from did_megatron.training.start import Start, changed_keys, expected_start

_LEARNING_KEYS = (
    "model.",
    "objective.",
    "optimizer.",
    "train.batch_",
    "train.precision",
    "train.ema_decay",
    "data.skip_steps",
    "data.new_mix",
    "kernels.fp8",
)


@dataclass(frozen=True)
class Member:
    """One run of a study, with where it starts and the evaluations that it lacks."""

    start: Start
    requests: list[EvalRequest]  # the evaluations that it lacks

    @property
    def inputs(self) -> Inputs:
        return self.start.inputs

    @property
    def needs_training(self) -> bool:
        return not self.start.is_complete

    @property
    def folder(self) -> Path:
        return Path(self.inputs.recipe.run.dir)


def members_of(study: Study) -> Iterator[Member]:
    """Yields a study's runs seed by seed, so that a study that is cut short has every kind of run."""
    recipes = {name: entry.recipe for name, entry in study.entries.items()}
    for name, (recipe, rival) in study.entries.items():
        if rival:
            others = dict.fromkeys(("train.steps", "train.tokens", "train.epochs"))
            recipes[name] = recipe.changed(others | {"train.flops": _paper_flops(Inputs.open(recipes[rival]))})
    for repeat in range(study.settings.seeds):
        for name, recipe in recipes.items():
            seed = recipe.run.seed + repeat
            folder = run_folder(recipe.run.dir, name, seed)
            start = expected_start(Inputs.open(recipe.changed({"run.dir": str(folder), "run.seed": seed})))
            _refuse_changes(start, folder)
            requests = _requests(study.settings, start.inputs.recipe)
            yield Member(start, [one for one in requests if not (_has_report(one, start.inputs) and start.is_complete)])


def _refuse_changes(start: Start, folder: Path) -> None:
    """Refuses changes that `did train` would allow, as old results would pass for those of the new settings."""
    if checkpoint_folders(folder) and (folder / RECIPE_FILE).is_file():
        changes = changed_keys(load_resolved_recipe(folder / RECIPE_FILE), start.inputs.recipe)
        problems = [text for key, text in changes.items() if key.startswith(_LEARNING_KEYS)]
        if not problems and start.rate_jumps:
            problems.append("its learning rate followed the schedule of another length")
        if problems:
            raise InputError(
                f"{folder} was trained otherwise: {'; '.join(problems)}. Rename the run, or change run.dir"
            )


def _paper_flops(inputs: Inputs) -> float:
    return inputs.schedule.total.flops


def _requests(settings: StudySettings, recipe: Recipe) -> Iterator[EvalRequest]:
    """Yields a run's evaluations. They use its seed, so the spread between seeds includes the evaluation's error."""
    mix, seed, kind = (
        parse_mix(recipe.data.valid) if recipe.data.valid else [],
        recipe.run.seed,
        objective_class(recipe),
    )
    has_bound = kind.has_bound
    grids = [{}] if kind.is_autoregressive else [{"steps": steps} for steps in sorted(settings.sample_steps)]
    data = mix[0][1] if len(mix) == 1 else None  # a mix has only its validation
    if data and has_bound and not settings.samples:
        yield EvalRequest(data, draws=settings.draws, seed=seed)
    for number, sampling in enumerate(grids if settings.samples else []):
        # The bound, and the metrics of real text, are needed once.
        own, draws = (None, None) if number else (data, settings.draws)
        yield EvalRequest(
            own, samples=settings.samples, judge=settings.judge, draws=draws, seed=seed, sampling=sampling
        )
    if settings.tasks and has_bound:
        yield EvalRequest(tasks=parse_tasks(list(settings.tasks)), seed=seed)


def _has_report(request: EvalRequest, inputs: Inputs) -> bool:
    recipe = inputs.recipe
    try:
        examples = request.open_data(recipe, inputs.train.tokenizer, say)
    except InputError as error:
        raise InputError(f"data.valid: {error}") from None
    name = request.report_name("ema" if recipe.train.ema_decay else "raw", examples)
    path = report_path(Path(recipe.run.dir) / FOLDER, name, inputs.steps)
    return path.exists() and bool(read_report(path))
