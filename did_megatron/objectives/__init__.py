"""The core's objectives as a recipe names them, and what is estimated from any objective."""

from typing import TYPE_CHECKING

from did_megatron.recipes.plugins import OBJECTIVE, imported_class, plugin_classes
from did_megatron.recipes.schema import Recipe

if TYPE_CHECKING:
    from did_megatron.objectives.base import Objective

BASE = "did_megatron.objectives.base:Objective"
BUILT_IN = {
    "did": "did_megatron.objectives.built_in:DID",
    "masked": "did_megatron.objectives.built_in:Masked",
    "ilm": "did_megatron.objectives.built_in:ILM",
    "causal": "did_megatron.objectives.built_in:Causal",
}


def objective_class(recipe: Recipe) -> "type[Objective]":
    return plugin_classes(recipe, OBJECTIVE)[0]


def objective_for(recipe: Recipe, vocab_size: int, separator: int) -> "Objective":
    return objective_class(recipe).of(recipe, vocab_size, separator)


def in_blocks(recipe: Recipe) -> bool:
    return bool(dict(recipe.objective).get("block"))


def family_of(recipe: Recipe) -> str:
    """Objectives of one family can take each other's weights as they are.

    A subclass of a built-in objective is in that one's family, unless it asks for another network.
    """
    kind = objective_class(recipe)
    for name, path in BUILT_IN.items():
        built_in = imported_class(path, name)
        if issubclass(kind, built_in) and kind.backbone is built_in.backbone:
            return name
    return recipe.objective.name
