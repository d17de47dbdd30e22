"""Objectives: each file has one's settings, what it needs of the network, and its noise, loss, sampler and cost."""

from typing import TYPE_CHECKING

from did_megatron.recipes.plugins import OBJECTIVE, plugin_classes
from did_megatron.recipes.schema import Recipe

if TYPE_CHECKING:
    from did_megatron.objectives.base import Objective

BASE = "did_megatron.objectives.base:Objective"
BUILT_IN = {
    "did": "did_megatron.objectives.did:DeletionInsertion",
    "masked": "did_megatron.objectives.masked:MaskedDiffusion",
    "ilm": "did_megatron.objectives.ilm:InsertionLM",
    "causal": "did_megatron.objectives.causal:Causal",
}


def objective_class(recipe: Recipe) -> "type[Objective]":
    return plugin_classes(recipe, OBJECTIVE)[0]


def objective_for(recipe: Recipe, vocab_size: int, separator: int) -> "Objective":
    return objective_class(recipe).of(recipe, vocab_size, separator)
