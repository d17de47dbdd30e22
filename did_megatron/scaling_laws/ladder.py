"""A ladder's results: the finished runs of each arm, and their fit. docs/formats.md describes the file."""

from pathlib import Path

from pydantic import BaseModel

from did_megatron.data_pipeline.files import Index
from did_megatron.recipes.loading import load_resolved_recipe
from did_megatron.recipes.schema import Recipe
from did_megatron.scaling_laws.law import Fit, Point, Undetermined, fit_law
from did_megatron.training.run_folder import RECIPE_FILE, Facts, read_facts, read_metrics

PAGE_FILE = "ladder.html"


class Planned(BaseModel):
    """One of a ladder's runs, finished or not."""

    arm: str
    name: str  # of its folder
    steps: int
    parameters: int
    flops: float
    is_check: bool  # whether it tests the fit, and is left out of it


class LadderPlan(BaseModel):
    runs: list[Planned]
    budgets: tuple[float, ...]  # the FLOPs to predict for


class LadderArm(BaseModel):
    """The runs of one recipe, such as DID or a baseline, at all sizes and lengths."""

    recipe: Recipe  # this and the facts are of its largest fitted run
    facts: Facts | None
    metric: str  # `bound`, or `loss` for an objective that has none
    points: list[Point]
    checks: list[Point]
    fit: Fit | None = None
    refusal: str | None = None  # why there is no fit


class Ladder(Index):
    """The contents of ladder.json."""

    FILE = "ladder.json"
    FORMAT = "did-megatron ladder"
    VERSION = 1

    arms: dict[str, LadderArm]
    unfinished: list[str]
    budgets: tuple[float, ...]


def point_of(folder: Path, run: Planned) -> Point | None:
    """A run's result, if it has ended with a finite validation."""
    for line in read_metrics(folder / run.name)[-1:]:
        if line["step"] == run.steps and (bound := line.get("valid_bound") or line.get("valid_loss")):
            tokens = line["clean_tokens"]
            return Point(run=run.name, parameters=run.parameters, tokens=tokens, flops=run.flops, bound=bound)
    return None


def fit_ladder(folder: Path, plan: LadderPlan) -> Ladder:
    results = [(run, point) for run in plan.runs if (point := point_of(folder, run))]
    arms = {}
    for name in dict.fromkeys(run.arm for run, _ in results if not run.is_check):
        points = [point for run, point in results if run.arm == name and not run.is_check]
        largest = folder / max(points, key=lambda point: point.flops).run
        arms[name] = arm = LadderArm(
            recipe=load_resolved_recipe(largest / RECIPE_FILE),
            facts=read_facts(largest),
            metric="bound" if "valid_bound" in read_metrics(largest)[-1] else "loss",
            points=points,
            checks=[point for run, point in results if run.arm == name and run.is_check],
        )
        try:
            arm.fit = fit_law(points)
        except Undetermined as refusal:
            arm.refusal = str(refusal)
    finished = {run.name for run, _ in results}
    largest_flops = max((run.flops for run in plan.runs if not run.is_check), default=0)
    return Ladder(
        arms=arms,
        unfinished=[run.name for run in plan.runs if run.name not in finished],
        budgets=plan.budgets or tuple(float(f"{factor * largest_flops:.1g}") for factor in (1, 10, 100)),
    )
