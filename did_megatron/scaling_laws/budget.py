"""What some GPU-hours buy: a run's length and, with a ladder's fit, the size that makes the most of them."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from did_megatron.errors import InputError
from did_megatron.estimates.layout_search import suggest_layout
from did_megatron.estimates.scaling import Hardware
from did_megatron.objectives import in_blocks
from did_megatron.recipes.keys import LEARNING_KEYS, changed_keys
from did_megatron.recipes.schema import Recipe
from did_megatron.scaling_laws.ladder import Ladder, LadderArm
from did_megatron.scaling_laws.law import Fit, Interval, Undetermined
from did_megatron.scaling_laws.shapes import SIZE_KEYS, layer_weights, resized, width_step
from did_megatron.training.forecast import model_of
from did_megatron.training.inputs import Inputs
from did_megatron.training.origins import NO_DATA

_WIDTH_RATIO = 1.12  # between the shapes that are tried, or about 1.4 in parameters
_FAR = 100  # times the FLOPs of a ladder's largest run
# A ladder sets these itself, so they say nothing of whether it suits a recipe.
_LADDERS_OWN = (*SIZE_KEYS, "optimizer.warmup_steps", "optimizer.warmup_fraction")


class Proposal(NamedTuple):
    """The model that gets the lowest bound from a budget."""

    keys: dict[str, Any]  # to add to the recipe
    parameters: int  # the layers' weights
    tokens: int
    bound: Interval


def lasting(recipe: Recipe, hardware: Hardware, hours: float) -> Recipe:
    """The recipe with the length that fills these hours."""
    model, _ = model_of(recipe, hardware)
    seconds = sum(model.step_time(recipe))
    if not (steps := math.floor(3600 * hours / seconds)):
        raise InputError(f"--hours {hours:g} is less than one step, of {seconds:.3g} s")
    length = dict.fromkeys(("train.steps", "train.epochs", "train.flops"))
    return recipe.changed(length | {"train.tokens": math.floor(steps * model.step_tokens)})


def arm_for(recipe: Recipe, folder: Path, name: str | None) -> LadderArm:
    """A ladder's arm by its name, or else the one with the recipe's objective."""
    folder = folder.parent if folder.name == Ladder.FILE else folder
    if not (folder / Ladder.FILE).is_file():
        raise InputError(f"--ladder {folder} has no {Ladder.FILE}, which `did study ladder` writes")
    arms = Ladder.read(folder).arms
    kind = (recipe.objective.name, in_blocks(recipe))
    suited = [own for own, arm in arms.items() if (arm.recipe.objective.name, in_blocks(arm.recipe)) == kind]
    if not suited:
        raise InputError(f"the ladder has no arm with this recipe's objective, {kind[0]}; it has {', '.join(arms)}")
    if name not in suited and (name or len(suited) > 1):
        raise InputError(f"--arm must name an arm with this recipe's objective: {' or '.join(suited)}")
    arm = arms[name or suited[0]]
    if arm.facts and recipe.data.train != NO_DATA:
        ours = Inputs.open(recipe).train.tokenizer.info
        if (ours.vocab_size, ours.file) != (arm.facts.tokenizer.vocab_size, arm.facts.tokenizer.file):
            raise InputError(
                f"the ladder's tokens are {arm.facts.tokenizer.name}'s, and data.train's are {ours.name}'s"
            )
    return arm


def doubts(arm: LadderArm, recipe: Recipe, flops: float) -> Iterator[str]:
    """Reasons to trust the ladder less for this run."""
    changes = changed_keys(arm.recipe, recipe)
    keys = [key for key in changes if key.startswith((*LEARNING_KEYS, "data.mode", "data.seq_len"))]
    if keys := [key for key in keys if key not in _LADDERS_OWN]:
        yield f"the ladder's runs had other values of {', '.join(keys)}, whose effect the fit does not know"
    has_data = recipe.data.train != NO_DATA
    if has_data and arm.facts and arm.facts.train_fingerprint != Inputs.open(recipe).train.fingerprint:
        yield f"the ladder was trained on other data, {arm.recipe.data.train}"
    if (ratio := flops / max(point.flops for point in arm.points)) > _FAR:
        yield f"the run has {ratio:.2g} times the FLOPs of the ladder's largest, so the law may bend before it"


def fit_of(arm: LadderArm) -> Fit:
    if not arm.fit:
        raise Undetermined(arm.refusal)
    return arm.fit


def propose(recipe: Recipe, hardware: Hardware, hours: float, fit: Fit) -> Proposal:
    """Tries shapes with the recipe's proportions, each in its fastest layout, until the bound stops falling."""
    step = width_step(recipe.model)
    model, schedule = model_of(lasting(recipe, hardware, hours), hardware)
    guess = fit.optimum(schedule.total.flops).parameters.value  # this refuses a budget that is too far out
    width = recipe.model.width * (guess / layer_weights(model.objective.architecture)) ** (1 / 3)

    @functools.cache
    def candidate(multiple: int) -> tuple[float, Recipe, int]:
        layers = max(1, round(recipe.model.layers * multiple * step / recipe.model.width))
        shape = resized(recipe, multiple * step, layers).changed({"parallel.tp": 1, "parallel.pp": 1})
        model, _ = model_of(shape, hardware)
        if (layout := suggest_layout(shape, model)) is None:
            return math.inf, shape, 0
        run = lasting(shape.changed(layout), hardware, hours)
        parameters = layer_weights(model.objective.architecture)
        return fit.law.bound(parameters, run.train.tokens), run, parameters

    here = max(1, round(width / step))
    while here > 1 and math.isinf(candidate(here)[0]):
        here = math.floor(here / _WIDTH_RATIO)
    while (best := min(here, *_neighbours(here), key=lambda multiple: candidate(multiple)[0])) != here:
        here = best
    bound, run, parameters = candidate(here)
    if math.isinf(bound):
        raise Undetermined("no model fits these GPUs")
    tokens = round(run.train.tokens or 0)
    keys = {key: run.flat()[key] for key in changed_keys(recipe, run) if run.flat()[key] is not None}
    return Proposal(keys | {"train.tokens": tokens}, parameters, tokens, fit.bound(parameters, tokens))


def _neighbours(multiple: int) -> list[int]:
    """Two on each side, since whole layers make the bound uneven from one width to the next."""
    ratios = (_WIDTH_RATIO, _WIDTH_RATIO**2)
    smaller = (max(1, min(multiple - gap, round(multiple / ratio))) for gap, ratio in enumerate(ratios, 1))
    return [*smaller, *(max(multiple + gap, round(multiple * ratio)) for gap, ratio in enumerate(ratios, 1))]


def advice(recipe: Recipe, hardware: Hardware, hours: float | None, arm: LadderArm) -> dict[str, Any]:
    """What a ladder adds to a plan's figures. `recipe` has its final length."""
    model, schedule = model_of(recipe, hardware)
    warnings = list(doubts(arm, recipe, schedule.total.flops))
    figures: dict[str, Any] = {"predicted_bound": None, "proposal": None, "warnings": warnings}
    try:
        bound = fit_of(arm).bound(layer_weights(model.objective.architecture), schedule.total.tokens)
        figures["predicted_bound"] = bound
    except Undetermined as refusal:
        warnings.append(f"the ladder predicts no bound for this model, since {refusal}")
    try:
        if hours and arm.fit:
            figures["proposal"] = propose(recipe, hardware, hours, arm.fit)._asdict()
    except Undetermined as refusal:
        warnings.append(f"the ladder proposes no size, since {refusal}")
    return figures
